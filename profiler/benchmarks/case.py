"""What a benchmark case is, and how it is timed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import triton

Call = Callable[[], object]
_REST_S = 0.15


@dataclass(frozen=True)
class Trial:
    """A case's inputs, bound. The least bytes and arithmetic that the work needs give its floor on a card."""

    run: Call
    bytes: int
    bf16_flops: int = 0
    fp8_flops: int = 0
    peers: Mapping[str, Call] = field(default_factory=dict)  # timed in the same run, on the same inputs


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Trial]
    flush_cache: bool = False  # time single launches after an L2 flush, not replays of a graph


def time_us(call: Call, flush_cache: bool = False) -> float:
    """The median time of a call, in a short burst on a rested card.

    A card at its power limit slows by a tenth or more, and would charge one case for the heat of the one before.
    """
    call()
    torch.cuda.synchronize()
    time.sleep(_REST_S)
    if flush_cache:
        return 1e3 * triton.testing.do_bench(call, warmup=5, rep=30, return_mode="median")
    return 1e3 * triton.testing.do_bench_cudagraph(call, rep=3, return_mode="median")
