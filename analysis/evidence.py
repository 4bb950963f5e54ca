"""What `fusion` saves beside a trace: parity, the step time without a profiler, and our kernels' least costs."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .conditions import Metadata, fact
from .rules import StagePath


@dataclass(frozen=True)
class Parity:
    """The worst agreement among the results of two variants. Integer results are equal, or there is no review."""

    against: list[str]  # the fusions of the other variant
    results: int
    cosine: float
    relative_l2: float

    def __str__(self) -> str:
        if not self.relative_l2:
            return "results identical (cosine 1, relative L2 error 0)"
        return f"cosine {self.cosine:.6f}, relative L2 error {self.relative_l2:.1e}"


@dataclass(frozen=True)
class _Cost:
    bytes: float
    bf16_flops: float = 0
    fp8_flops: float = 0


@dataclass(frozen=True)
class Ceilings:
    bandwidth_tb_s: float
    bf16_tflop_s: float
    fp8_tflop_s: float


@dataclass(frozen=True)
class Utilisation:
    """A stage's least bytes and FLOPs over its time, and those rates as shares of the card's measured ceilings."""

    stage: str
    ms_per_step: float
    tb_s: float
    tflop_s: float
    bandwidth_percent: float
    arithmetic_percent: float


def fusions_of(metadata: Metadata) -> list[str]:
    return fact(metadata, "fusions", list[str]) or []


def parity_between(before: Metadata, after: Metadata) -> Parity | None:
    if before.get("workload") != after.get("workload"):
        return None
    return next(
        (each for each in fact(after, "parity", list[Parity]) or () if each.against == fusions_of(before)), None
    )


def untraced_ms(captures: Sequence[Metadata], phase: str) -> float | None:
    times = [(fact(metadata, "untraced_ms", dict[str, float]) or {}).get(phase) for metadata in captures]
    return statistics.fmean(known) if (known := [ms for ms in times if ms]) else None


def ceilings_of(metadata: Metadata) -> Ceilings | None:
    ceilings = fact(metadata, "ceilings", Ceilings)
    return ceilings if ceilings and min(vars(ceilings).values()) > 0 else None


def utilisation(metadata: Metadata, phase: str, stage_ms: Mapping[StagePath, float]) -> list[Utilisation]:
    """For each stage that has a cost. A cost covers all the stages of its name, wherever they are in the tree."""
    if (ceilings := ceilings_of(metadata)) is None:
        return []
    rows = []
    for name, cost in (fact(metadata, "costs", dict[str, dict[str, _Cost]]) or {}).get(phase, {}).items():
        if ms := sum(ms for path, ms in stage_ms.items() if path[-1] == name and name not in path[:-1]):
            tb_s, bf16, fp8 = (amount / ms / 1e9 for amount in (cost.bytes, cost.bf16_flops, cost.fp8_flops))
            arithmetic = bf16 / ceilings.bf16_tflop_s + fp8 / ceilings.fp8_tflop_s
            rows.append(Utilisation(name, ms, tb_s, bf16 + fp8, 100 * tb_s / ceilings.bandwidth_tb_s, 100 * arithmetic))
    return rows
