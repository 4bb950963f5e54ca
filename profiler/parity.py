"""A fusion that changes the result is not timed."""

from collections.abc import Mapping
from typing import Any

import torch

from profile_run.analysis.errors import InputError
from profile_run.profiler.workloads import Step, Switches


def check_parity(steps: Mapping[str, Step], before: Switches, after: Switches, tolerance: float) -> dict[str, Any]:
    """Run every step both ways. Integers must be equal, and floats within a relative L2 error of `tolerance`.

    Returns how many results were compared, and the worst cosine similarity and relative L2 error among them.
    """
    results, cosine, relative_l2 = 0, 1.0, 0.0
    for phase, step in steps.items():
        step.reset()
        expected = {name: tensor.clone() for name, tensor in step.run(before).items()}
        step.reset()
        for name, actual in step.run(after).items():
            results += 1
            if not actual.is_floating_point():
                if not torch.equal(actual, expected[name]):
                    raise InputError(f"before and after differ in {phase}: {name} is not equal")
                continue
            new, old = actual.double().flatten(), expected[name].double().flatten()
            if torch.equal(new, old):
                continue
            error = float((new - old).norm() / old.norm())
            if not error <= tolerance:
                raise InputError(f"before and after differ in {phase}: {name} has a relative L2 error of {error:.2g}")
            relative_l2 = max(relative_l2, error)
            cosine = min(cosine, float(new @ old / (new.norm() * old.norm())))
    return {"results": results, "cosine": cosine, "relative_l2": relative_l2}
