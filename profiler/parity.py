"""A fusion that changes the result is not timed."""

import torch

from profile_run.analysis.errors import InputError
from profile_run.profiler.workloads import Step, Switches

MAX_RELATIVE_ERROR = 1e-2  # a few BF16 roundings; integers must be equal


def check_parity(steps: dict[str, Step], before: Switches) -> str:
    """Run every step with and without the fusions, and say how closely the results agree."""
    worst = 0.0
    for phase, step in steps.items():
        expected = {name: tensor.clone() for name, tensor in step.run(before).items()}
        for name, actual in step.run({}).items():
            if not actual.is_floating_point():
                if not torch.equal(actual, expected[name]):
                    raise InputError(f"before and after differ in {phase}: {name} is not equal")
                continue
            error = float((actual.float() - expected[name].float()).norm() / expected[name].float().norm())
            if not error <= MAX_RELATIVE_ERROR:
                raise InputError(f"before and after differ in {phase}: {name} has a relative L2 error of {error:.2g}")
            worst = max(worst, error)
    return f"indices equal, relative L2 error at most {worst:.1e}" if worst else "results equal"
