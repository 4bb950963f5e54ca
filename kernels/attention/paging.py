"""Where a paged attention program's queries and keys are, and which keys its rows can see."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.constants import LOG2_E
from profile_run.kernels.ragged import locate_tile

VARYING = ("num_requests", "num_splits", "stride_table")


class Queries(NamedTuple):
    q: torch.Tensor
    stride_token: int
    stride_head: int
    cu_seqlens: torch.Tensor
    scale: float
    q_descale: torch.Tensor | None
    k_descale: torch.Tensor | None


class Pages(NamedTuple):
    """Keys or values."""

    data: torch.Tensor
    stride_page: int
    stride_token: int
    stride_head: int
    stride_channel: int


@triton.jit
def score_scale(queries):
    """What turns a product of stored values into a base-2 logit."""
    scale = queries.scale * LOG2_E
    if queries.q_descale is not None:
        scale *= tl.load(queries.q_descale)
    if queries.k_descale is not None:
        scale *= tl.load(queries.k_descale)
    return scale


@triton.jit
def first_visible(position, WINDOW: tl.constexpr):
    return tl.maximum(position - WINDOW + 1, 0) if WINDOW else position * 0


@triton.jit
def split_tiles(first_key, end_key, split, num_splits, TILE: tl.constexpr):
    """One split's even share of the tiles that hold those keys."""
    first = first_key // TILE
    count = tl.maximum((end_key + TILE - 1) // TILE - first, 0)
    return first + count * split // num_splits, first + count * (split + 1) // num_splits


@triton.jit
def locate_rows(
    cu_seqlens_ptr,
    seq_lens_ptr,
    num_requests,
    lanes,
    num_kv_heads,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
):
    """This program's KV head, request and tile of (token, head in the group) rows; `context` precedes token 0."""
    # Late queries see the most keys. Starting them first leaves the short programs to level the load at the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    request, first_token, num_tokens, first_row = locate_tile(
        cu_seqlens_ptr, num_requests, program // num_kv_heads, lanes, ROWS, GROUP
    )
    context = tl.load(seq_lens_ptr + request) - num_tokens
    return program % num_kv_heads, request, first_token, first_row, num_tokens * GROUP, context


@triton.jit
def locate_keys(
    first_row,
    num_rows,
    context,
    num_splits,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    UNMASKED_TILES: tl.constexpr,
):
    """The keys that some row sees, and four tile bounds: every row sees all of the tiles between the middle two."""
    first_position = context + first_row // GROUP
    last_position = context + (tl.minimum(first_row + ROWS, num_rows) - 1) // GROUP
    first_key = first_visible(first_position, WINDOW)
    end_key = last_position + 1 if CAUSAL else context + num_rows // GROUP
    start, end = split_tiles(first_key, end_key, tl.program_id(1), num_splits, TILE)
    full_start, full_end = start, start
    if UNMASKED_TILES:
        full_start = tl.minimum(tl.maximum((first_visible(last_position, WINDOW) + TILE - 1) // TILE, start), end)
        full_end = tl.minimum(tl.maximum((first_position + 1 if CAUSAL else end_key) // TILE, full_start), end)
    return (first_key, end_key), (start, full_start, full_end, end)


@triton.jit
def hide_keys(scores, key, position, end_key, WINDOW: tl.constexpr, CAUSAL: tl.constexpr):
    visible = key <= position if CAUSAL else key < end_key
    if WINDOW:
        visible &= key > position - WINDOW
    return tl.where(visible, scores, -float("inf"))
