"""K2Q: turn "which blocks does this query read" into "which queries read this block", a CSR matrix for each head.

Rows are ordered by block, then request, and a row's queries ascend. Requests lie in token order, so this is a stable
counting sort of the entries by block id alone, over tiles of 32 queries:

    position = entries of lower blocks + this block's entries in earlier tiles + its entries earlier in the tile

The last term is a bit count, from a 32-bit mask of the tile's queries that name the block. No atomic is involved, so
the result is the same on every run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.bits import popcount, transpose_bits
from profile_run.kernels.checks import INT32, check_range, check_tensor
from profile_run.kernels.m3.config import BLOCK_SIZE
from profile_run.kernels.operator import defer, launch, operator, tracing
from profile_run.kernels.ragged import cdiv, count_tiles, first_tile, locate_tile

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_TILE = tl.constexpr(32)
_SCAN_TILES, _SCAN_BLOCKS = tl.constexpr(512), tl.constexpr(4)
_VARYING = ("num_requests", "num_tiles", "num_rows", "num_tokens")


class K2Q(NamedTuple):
    row_ptr: torch.Tensor
    q_indices: torch.Tensor


@triton.jit
def _count_blocks(cu_seqlens_k_ptr, request, exists):
    end = tl.load(cu_seqlens_k_ptr + request + 1, mask=exists, other=0)
    return tl.cdiv(end - tl.load(cu_seqlens_k_ptr + request, mask=exists, other=0), _BLOCK_SIZE)


@triton.jit
def row_numbers(cu_seqlens_k_ptr, num_requests, request, block):
    """The CSR rows of one request's blocks: all rows of lower blocks come first, then earlier requests'."""
    row = tl.zeros_like(block)
    for start in range(0, num_requests, 16):
        other = start + tl.arange(0, 16)[None, :]
        num_blocks = _count_blocks(cu_seqlens_k_ptr, other, other < num_requests)
        row += tl.sum(tl.minimum(num_blocks, block[:, None] + (other < request)), 1)
    return row


@triton.jit
def _load_tile(q2k_ptr, cu_seqlens_q_ptr, cu_seqlens_k_ptr, num_requests, tile, width, strides, TOPK: tl.constexpr):
    """A tile's ids, negative where there is none, and its first query's index in the request."""
    query = tl.arange(0, _TILE)
    request, first_token, num_tokens, first = locate_tile(cu_seqlens_q_ptr, num_requests, tile, query, _TILE)
    num_blocks = tl.minimum(_count_blocks(cu_seqlens_k_ptr, request, True), width)
    q2k_ptr += tl.program_id(1).to(tl.int64) * strides[0] + (first_token + first).to(tl.int64) * strides[1]
    offsets = query[:, None] * strides[1] + tl.arange(0, TOPK)[None, :]
    ids = tl.load(q2k_ptr + offsets, mask=(first + query < num_tokens)[:, None], other=-1)
    return tl.where(ids < num_blocks, ids, -1), first


@triton.jit
def _tables(scratch_ptr, num_tiles, width, tile):
    """One head's `lower[block]`, which ends in the total, and a tile's `sums[block]` and `members[block]`."""
    lower_ptr = scratch_ptr + tl.program_id(1).to(tl.int64) * (2 * num_tiles + 2) * width
    sums_ptr = lower_ptr + tl.cast(2 + tile, tl.int64) * width
    return lower_ptr, sums_ptr, sums_ptr + num_tiles.to(tl.int64) * width


@triton.jit(do_not_specialize=_VARYING)
def m3_k2q_count(
    q2k_ptr,
    cu_seqlens_q_ptr,
    cu_seqlens_k_ptr,
    scratch_ptr,
    q_indices_ptr,
    num_requests,
    num_tiles,
    num_tokens,
    width,
    strides,
    TOPK: tl.constexpr,
):
    """For a tile and each block: its members, and in `sums` its entries (low half) and lower blocks' (high half)."""
    tile = tl.program_id(0)
    ids, _ = _load_tile(q2k_ptr, cu_seqlens_q_ptr, cu_seqlens_k_ptr, num_requests, tile, width, strides, TOPK)
    entry = tile * (_TILE * TOPK) + tl.arange(0, _TILE * TOPK)
    tl.store(
        q_indices_ptr + tl.program_id(1).to(tl.int64) * num_tokens * TOPK + entry, -1, mask=entry < num_tokens * TOPK
    )

    _, sums_ptr, members_ptr = _tables(scratch_ptr, num_tiles, width, tile)
    remaining = tl.sum((ids >= 0).to(tl.int32))
    lower = 0
    for first in range(0, width, 32):
        block = first + tl.arange(0, 32)
        counts = tl.zeros_like(block)
        if remaining > 0:
            inside = (ids & -32) == first
            members = transpose_bits(tl.sum(tl.where(inside, 1 << (ids & 31), 0), 1))
            counts = popcount(members)
            # Adding a bit twice carries, which leaves fewer bits than entries. No members marks that case.
            if tl.sum(counts) != tl.sum(inside.to(tl.int32)):
                members = tl.zeros_like(members)
                for bit in range(32):
                    counts = tl.where(block == first + bit, tl.sum((ids == first + bit).to(tl.int32)), counts)
            tl.store(members_ptr + block, members)
        tl.store(sums_ptr + block, (lower + tl.cumsum(counts) - counts) << 16 | counts)
        lower += tl.sum(counts)
        remaining -= tl.sum(counts)


@triton.jit(do_not_specialize=_VARYING)
def m3_k2q_scan(scratch_ptr, num_tiles, width):
    """For a few blocks: replace `sums` by the entries in earlier tiles, and total `lower`."""
    block = tl.program_id(0) * _SCAN_BLOCKS + tl.arange(0, _SCAN_BLOCKS)[None, :]
    lower_ptr, sums_ptr, _ = _tables(scratch_ptr, num_tiles, width, 0)
    lower, earlier = tl.zeros_like(block), tl.zeros_like(block)
    for start in range(0, num_tiles, _SCAN_TILES):
        tile = start + tl.arange(0, _SCAN_TILES)[:, None]
        column_ptr = sums_ptr + tile.to(tl.int64) * width + block
        sums = tl.load(column_ptr, mask=tile < num_tiles, other=0)
        counts = sums & 0xFFFF
        tl.store(column_ptr, earlier + tl.cumsum(counts, 0) - counts, mask=tile < num_tiles)
        earlier += tl.sum(counts, 0, keep_dims=True)
        lower += tl.sum(sums >> 16, 0, keep_dims=True)
    tl.store(lower_ptr + block, lower)
    tl.store(lower_ptr + block + 1, lower + earlier, mask=block == width - 1)


@triton.jit
def _write_row_starts(
    row_ptr_ptr, cu_seqlens_q_ptr, cu_seqlens_k_ptr, scratch_ptr, num_requests, num_tiles, num_rows, width
):
    """A request's rows start where its first tile's entries do. The first request also ends the matrix."""
    request = tl.program_id(0)
    num_blocks = tl.minimum(_count_blocks(cu_seqlens_k_ptr, request, True), width)
    tile = first_tile(tl.load(cu_seqlens_q_ptr + request), request, _TILE)
    lower_ptr, sums_ptr, _ = _tables(scratch_ptr, num_tiles, width, tile)
    lanes = tl.arange(0, 128)
    row_ptr_ptr += tl.program_id(1).to(tl.int64) * (num_rows + 1)
    for start in range(0, num_blocks, 128):
        block = tl.minimum(start + lanes, num_blocks - 1)
        row = row_numbers(cu_seqlens_k_ptr, num_requests, request, block)
        tl.store(row_ptr_ptr + row, tl.load(lower_ptr + block) + tl.load(sums_ptr + block), mask=row < num_rows)
    if request == 0:
        used_rows = tl.sum(row_numbers(cu_seqlens_k_ptr, num_requests, 0, tl.full((1,), width, tl.int32)))
        for start in range(tl.minimum(used_rows, num_rows), num_rows + 1, 128):
            tl.store(row_ptr_ptr + start + lanes, tl.load(lower_ptr + width), mask=start + lanes <= num_rows)


@triton.jit(do_not_specialize=_VARYING)
def m3_k2q_scatter(
    q2k_ptr,
    cu_seqlens_q_ptr,
    cu_seqlens_k_ptr,
    scratch_ptr,
    q_indices_ptr,
    num_requests,
    num_tiles,
    num_tokens,
    width,
    strides,
    TOPK: tl.constexpr,
    row_ptr_ptr,
    num_rows,
):
    """The first programs write one request's row starts each, and the others place one tile's entries."""
    tile = tl.program_id(0) - num_requests
    if tile < 0:
        _write_row_starts(
            row_ptr_ptr, cu_seqlens_q_ptr, cu_seqlens_k_ptr, scratch_ptr, num_requests, num_tiles, num_rows, width
        )
        return
    ids, first = _load_tile(q2k_ptr, cu_seqlens_q_ptr, cu_seqlens_k_ptr, num_requests, tile, width, strides, TOPK)
    lower_ptr, sums_ptr, members_ptr = _tables(scratch_ptr, num_tiles, width, tile)
    block = tl.maximum(ids, 0)
    query = tl.arange(0, _TILE)[:, None]
    start = tl.load(lower_ptr + block) + tl.load(sums_ptr + block)
    members = tl.load(members_ptr + block)
    rank = popcount(members & ((1 << query) - 1))
    if tl.max(((ids >= 0) & (members == 0)).to(tl.int32)) > 0:
        # Some query repeats an id, which a selector's never does: rank each entry against all the others.
        entry = query * TOPK + tl.arange(0, TOPK)[None, :]
        rank = tl.zeros_like(rank)
        for other in range(_TILE * TOPK):
            rank += ((ids == tl.sum(tl.where(entry == other, ids, 0))) & (other < entry)).to(tl.int32)
    q_indices_ptr += tl.program_id(1).to(tl.int64) * num_tokens * TOPK
    tl.store(q_indices_ptr + (start + rank), first + query, mask=ids >= 0)


@operator("k2q")
def build_k2q(
    q2k: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    num_rows: int,
    max_blocks: int,
) -> K2Q:
    """Invert int32 `q2k[heads, tokens, topk]`, which holds request-local block ids; `topk` is 4, 8, 16 or 32.

    Request `s` has `R_s = ceil(keys / 128)` rows. The host gives `num_rows`, at least their sum, and `max_blocks`, at
    least the largest, so nothing is read back from the device. Returns `row_ptr[heads, num_rows + 1]`, whose spare
    rows are empty, and `q_indices[heads, tokens * topk]`: each row's request-local queries, ascending, then −1.
    Ids that are negative or at least `R_s` are skipped; repeated ids are kept.
    """
    check_tensor("q2k", q2k, ("heads", "tokens", "topk"), INT32, dense_axes=1)
    check_tensor("cu_seqlens_q", cu_seqlens_q, ("requests + 1",), INT32, dense_axes=1)
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INT32, dense_axes=1)
    num_heads, num_tokens, topk = q2k.shape
    num_requests = cu_seqlens_q.shape[0] - 1
    if topk not in (4, 8, 16, 32):
        raise ValueError(f"q2k: expected a last axis of 4, 8, 16 or 32, got {topk}")
    check_range("num_rows", num_rows, 0)
    check_range("max_blocks", max_blocks, 0)

    row_ptr = torch.empty((num_heads, num_rows + 1), dtype=torch.int32, device=q2k.device)
    q_indices = torch.empty((num_heads, num_tokens * topk), dtype=torch.int32, device=q2k.device)
    k2q = K2Q(row_ptr, q_indices)
    if tracing():
        return k2q
    if q_indices.numel() == 0 or num_requests <= 0 or max_blocks == 0:
        defer(torch.fill_, row_ptr, 0)
        defer(torch.fill_, q_indices, -1)
        return k2q
    num_tiles = count_tiles(num_tokens, num_requests, _TILE.value)
    width = cdiv(max_blocks, 32) * 32
    scratch = torch.empty((num_heads, 2 * num_tiles + 2, width), dtype=torch.int32, device=q2k.device)
    batch = (cu_seqlens_q, cu_seqlens_k, scratch)
    tiles = (q2k, *batch, q_indices, num_requests, num_tiles, num_tokens, width, q2k.stride()[:2], topk)
    launch(m3_k2q_count, (num_tiles, num_heads), *tiles, num_warps=1)
    launch(m3_k2q_scan, (width // _SCAN_BLOCKS.value, num_heads), scratch, num_tiles, width)
    launch(m3_k2q_scatter, (num_tiles + num_requests, num_heads), *tiles, row_ptr, num_rows)
    return k2q
