"""What this card can do, measured with PyTorch's copy and its matrix products on random data."""

import torch

from profile_run.analysis.evidence import Ceilings
from profile_run.kernels.constants import FP8
from profile_run.profiler.benchmarks.case import Call, Trial, time_us

_SIDE = 8192


def floor_us(trial: Trial, ceilings: Ceilings) -> float:
    arithmetic = trial.bf16_flops / ceilings.bf16_tflop_s + trial.fp8_flops / ceilings.fp8_tflop_s
    return max(trial.bytes / ceilings.bandwidth_tb_s, arithmetic) / 1e6


def measure_ceilings() -> Ceilings:
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    matrix = torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device="cuda")
    narrow, one = matrix.to(FP8), torch.ones((), device="cuda")

    def tera_per_second(amount: int, call: Call) -> float:
        return amount / time_us(call, flush_cache=True) / 1e6

    return Ceilings(
        tera_per_second(2 * source.nbytes, lambda: target.copy_(source)),
        tera_per_second(2 * _SIDE**3, lambda: matrix @ matrix.T),
        tera_per_second(
            2 * _SIDE**3,
            lambda: torch._scaled_mm(narrow, narrow.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
        ),
    )
