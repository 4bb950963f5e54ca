"""What an eager call of each kernel costs the host, beside its bare Triton launches. Needs a GPU.

    python benchmarks/host_cost.py [CASE...]

The bare launches are `kernel[grid](...)` with every argument and buffer made beforehand. The first call of a shape
writes its recipe; that time is without compilation.
"""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from profile_run.analysis.tables import Column, Table, format_table
from profile_run.kernels.operator import recipe_for
from profile_run.kernels.steps import Deferred, Launch, Memory
from profile_run.profiler.benchmarks import find_cases

CASES = [
    "scores-8k",
    "select-8k",
    "k2q-8k",
    "producer-256",
    "sparse-prefill-8k-fp8-tp8",
    "sparse-decode-1x128k-fp8",
    "attn-prefill-8k-bf16-window1k",
    "attn-decode-8x2k-bf16",
    "kda-conv-8k-h12",
    "kda-prefill-ragged-h12",
    "kda-decode-1-h12",
    "k3-attn-res-64-n8",
    "k3-moe-64-mxfp4",
    "k3-fp8-1",
    "k3-fp8-192",
]
ROUNDS = 20
CALLS = 10  # few enough that the GPU's queue never fills


def host_us(*calls: Callable[[], object]) -> list[float]:
    """The least time of each, from rounds in which they take turns."""
    least = [math.inf] * len(calls)
    for _ in range(ROUNDS):
        for index, call in enumerate(calls):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            least[index] = min(least[index], 1e6 * (time.perf_counter() - start) / CALLS)
    return least


def bare_launches(call: Callable[[], object]) -> list[Callable[[], object]]:
    launches: list[Callable[[], object]] = []

    def note(step: Launch, memory: Memory) -> None:
        if step.arguments:
            tensors = step.arguments.with_tensors(memory.buffers)
            launches.append(partial(step.kernel[step.grid], *tensors, **step.options))

    def note_deferred(step: Deferred, memory: Memory) -> None:
        launches.append(partial(step.function, *step.arguments.with_tensors(memory.buffers)))

    with mock.patch.object(Launch, "__call__", note), mock.patch.object(Deferred, "__call__", note_deferred):
        call()
    return launches


def measure(name: str, call: Callable[[], object]) -> dict[str, Any]:
    call()
    launches = bare_launches(call)
    eager, bare = host_us(call, lambda: [launch() for launch in launches])
    (first,) = host_us(lambda: (recipe_for.cache_clear(), call()))
    return {
        "case": name,
        "launches": len(launches),
        "bare": bare,
        "eager": eager,
        "added": eager - bare,
        "first": first,
    }


@torch.inference_mode()
def main() -> None:
    rows = [measure(case.name, case.build().run) for case in find_cases(sys.argv[1:] or CASES)]
    times = [Column(name, f"{name} µs", "{:.0f}") for name in ("bare", "eager", "added", "first")]
    print(format_table(Table([Column("case"), Column("launches", number_format=str), *times], rows), "markdown"))


if __name__ == "__main__":
    main()
