"""Before and after block-major attention: clearing a chunk's partial results, and merging them.

A program takes one token, and leaves it alone if it stands before `min_position`.
"""

import triton
import triton.language as tl

from profile_run.kernels.attention.merge import merge_rows
from profile_run.kernels.m3.config import TOPK

_TOPK = tl.constexpr(TOPK)
_VARYING = ("chunk_start", "min_position")


@triton.jit(do_not_specialize=_VARYING)
def m3_attention_clear(maxima_ptr, counters_ptr, positions_ptr, chunk_start, min_position, HEADS: tl.constexpr):
    """Also zeroes the counts of the work items listed and taken."""
    entry = tl.program_id(0)
    if entry == 0:
        tl.store(counters_ptr + tl.arange(0, 2), 0)
    if tl.load(positions_ptr + chunk_start + entry) >= min_position:
        for first in tl.static_range(0, _TOPK * HEADS, 256):
            index = first + tl.arange(0, 256)
            tl.store(maxima_ptr + entry.to(tl.int64) * (_TOPK * HEADS) + index, -float("inf"), index < _TOPK * HEADS)


@triton.jit(do_not_specialize=_VARYING)
def m3_attention_merge(partials, to, positions_ptr, chunk_start, min_position, SHAPE: tl.constexpr, ROWS: tl.constexpr):
    entry = tl.program_id(0)
    if tl.load(positions_ptr + chunk_start + entry) >= min_position:
        for first in range(0, SHAPE[0], ROWS):
            head = first + tl.arange(0, ROWS)
            merge_rows(partials, to, entry, chunk_start + entry, head, head < SHAPE[0], _TOPK, SHAPE, True)
