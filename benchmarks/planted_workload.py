"""The `m3` workload with three more stages of about 100 µs, which take 3% longer when the switch `planted` is on.

One GEMM is in every layer. Another and a copy run once, at the end of the step, where the clock has fallen furthest.
"""

from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from profile_run.kernels.stage import stage
from profile_run.profiler.catalog import Shape
from profile_run.profiler.workloads import Device, Results, Step, Switches, m3

COPY_ELEMENTS = {False: 52_000_000, True: 53_600_000}
GEMM_ROWS = 4096
GEMM_DEPTH = {False: 2176, True: 2240}


def build(shape: Shape, device: Device) -> dict[str, Step]:
    source, target = (torch.randn(COPY_ELEMENTS[True], device=device) for _ in range(2))
    matrices = {
        planted: torch.randn(GEMM_ROWS, depth, dtype=torch.bfloat16, device=device)
        for planted, depth in GEMM_DEPTH.items()
    }

    def gemm(name: str, planted: bool) -> None:
        with stage(name):
            torch.mm(matrices[planted], matrices[planted].T)

    class Layer(m3.M3SparseAttention):
        def run(self, *arguments: Any, planted: bool = False, **switches: bool) -> Any:
            activations = super().run(*arguments, **switches)
            gemm("gemm_in_every_layer", planted)
            return activations

    def run(step: Step, switches: Switches) -> Results:
        results, count = step.run(switches), COPY_ELEMENTS[switches["planted"]]
        with stage("copy_once"):
            torch.mul(source[:count], 2, out=target[:count])
        gemm("gemm_once", switches["planted"])
        return results

    with mock.patch.object(m3, "M3SparseAttention", Layer):
        return {phase: replace(step, run=partial(run, step)) for phase, step in m3.build(shape, device).items()}
