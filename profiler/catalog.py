"""The workloads and their fusions. Nothing here imports torch, so listing them needs only a plain install."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from profile_run.analysis.errors import InputError


@dataclass(frozen=True)
class Shape:
    """How much of a workload runs."""

    tokens: int  # in the prefill step
    batch: int  # requests in the decode step
    context: int  # tokens that each of those requests has, the new one included
    layers: int
    tp: int  # the layers take the shapes of one of this many tensor-parallel ranks
    steps: int | None = None  # recorded in each phase; by default, by the length of its step
    checkpoint: str | None = None  # a folder of weights to use instead of random ones


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    module: str  # in `workloads`, with a `build` function as described there
    default: Shape
    tp_sizes: tuple[int, ...]
    max_tokens: int
    takes_checkpoint: bool = False

    @property
    def import_path(self) -> str:
        return f"profile_run.profiler.workloads.{self.module}"

    def shape(self, checkpoint: str | None = None, **options: int | None) -> Shape:
        """The default shape with the given fields changed."""
        if checkpoint is not None and not self.takes_checkpoint:
            raise InputError(f"the {self.name} workload takes no checkpoint")
        sizes: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        shape = replace(self.default, checkpoint=checkpoint, **sizes)
        for name, value in sizes.items():
            limit = self.max_tokens if name in ("tokens", "context") else MAX_COUNT
            if not 1 <= value <= limit:
                raise InputError(f"{name} must be from 1 to {limit}, not {value}")
        if shape.tp not in self.tp_sizes:
            raise InputError(f"tp must be one of {', '.join(map(str, self.tp_sizes))}, not {shape.tp}")
        return shape


@dataclass(frozen=True)
class Fusion:
    name: str
    workload: str
    summary: str
    switch: str  # the keyword that turns it on in the workload's layers
    tolerance: float = 1e-2  # the relative L2 error allowed between before and after: a few BF16 roundings


MAX_COUNT = 4096

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload(
            "m3",
            "MiniMax-M3's sparse attention layers",
            "m3",
            Shape(tokens=8192, batch=64, context=8192, layers=57, tp=1),
            tp_sizes=(1, 2, 4, 8),
            max_tokens=2**20,
        ),
        Workload(
            "qwen3-vl",
            "Qwen3-VL-235B's attention layers in FP8",
            "qwen3_vl",
            Shape(tokens=8192, batch=32, context=8192, layers=94, tp=1),
            tp_sizes=(1, 2, 4, 8),
            max_tokens=2**18,
        ),
        Workload(
            "k3",
            "Kimi K3's first layers: KDA, MLA, attention residuals and MoE",
            "k3",
            Shape(tokens=8192, batch=64, context=1024, layers=8, tp=8),
            tp_sizes=(1, 2, 4, 8),
            max_tokens=2**17,
            takes_checkpoint=True,
        ),
    ]
}

FUSIONS = {
    fusion.name: fusion
    for fusion in [
        Fusion("m3-selector", "m3", "select in registers when a row has at most 128 blocks", "specialised_selector", 0),
        Fusion("m3-zero-copy", "m3", "write a prefill's selection head-major, so nothing is copied", "zero_copy", 0),
        # Another GEMM may round another way, and one changed bit can swap a selected block.
        Fusion("m3-packed-producer", "m3", "one GEMM and one producer in a pure prefill", "packed_producer", 0.05),
        Fusion("m3-producer-all-batches", "m3", "the same in mixed and decode batches", "producer_all_batches", 0.05),
        Fusion("attn-unmasked-tiles", "qwen3-vl", "skip the mask on tiles that every row sees", "unmasked_tiles"),
        Fusion("attn-fp8-config", "qwen3-vl", "launch an FP8 prefill with tiles tuned for FP8", "fp8_config"),
        Fusion(
            "attn-single-launch-decode",
            "qwen3-vl",
            "one launch, not split keys and a merge, where that is faster",
            "single_launch_decode",
        ),
        # Roundings that differ in one layer grow through those after it: to 0.023 over eight, and 0.16 in FP8.
        Fusion("kda-fused-verify", "k3", "one GEMM for six projections in decode and verify", "fused_verify", 0.03),
        Fusion("kda-fused-prefill", "k3", "the same in prefill", "fused_prefill", 0.05),
        Fusion("k3-attn-res", "k3", "add, mix the snapshots and normalise in one kernel", "fused_attn_res", 0.05),
        Fusion("k3-situ-moe", "k3", "apply SiTU inside the experts' first GEMM", "fused_activation", 0.05),
        Fusion("k3-fp8-weight-read", "k3", "large linear layers in FP8 (lossy)", "fp8_weights", 0.3),
    ]
}


def find_fusions(names: Sequence[str]) -> tuple[Workload, list[Fusion]]:
    """The named fusions and the one workload that they belong to."""
    if not names:
        raise InputError(f"name a fusion: {', '.join(FUSIONS)}")
    for name in names:
        if name not in FUSIONS:
            raise InputError(f"there is no fusion {name!r}; choose from {', '.join(FUSIONS)}")
    fusions = [FUSIONS[name] for name in dict.fromkeys(names)]
    workloads = sorted({fusion.workload for fusion in fusions})
    if len(workloads) > 1:
        raise InputError(f"one review runs one workload, and these fusions belong to {' and '.join(workloads)}")
    return WORKLOADS[workloads[0]], fusions
