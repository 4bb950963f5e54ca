import copy

import torch
from kernel_checks import relative_error

from profile_run.kernels.kda import Pools

# Prefill rounds its operands to BF16, a few times over. A step rounds only its result.
PREFILL_ERROR, STEP_ERROR, STATE_ERROR = 8e-3, 3e-3, 1e-5


def cloned(pools: Pools) -> Pools:
    return copy.deepcopy(pools)


def assert_close(actual, expected, bound):
    """Finiteness is asserted of each side: a reference that is NaN too would otherwise look like agreement."""
    assert expected.isfinite().all()
    assert actual.isfinite().all()
    error = 0 if torch.equal(actual.float(), expected.float()) else relative_error(actual, expected)
    assert error <= bound, f"relative error {error:.2g}"


def assert_same_pools(actual, expected, bound):
    assert torch.equal(actual.conv, expected.conv)
    for ours, theirs in zip(actual.recurrent, expected.recurrent, strict=True):
        assert_close(ours, theirs, bound)
