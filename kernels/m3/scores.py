"""Block scores: for each query and index head, the best dot product with a visible key of each block.

    scores[h, b, t] = max over keys j of t's request with j // 128 == b and j <= position(t) of <q[t, h], k[j]>

The index cache has one head, so the (token, head) pairs of a request are rows of one matrix. A program keeps a tile of
those rows in registers and streams its share of the request's pages past them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import INT32, check_range, check_tensor, launch_device
from profile_run.kernels.m3.config import BLOCK_SIZE, CACHE_DTYPES, HEAD_DIM
from profile_run.kernels.ragged import cdiv, count_tiles
from profile_run.kernels.m3.score_shares import VARYING, locate_share
from profile_run.kernels.m3.scores_hopper import m3_block_scores_hopper
from profile_run.kernels.stage import stage

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_HEAD_DIM = tl.constexpr(HEAD_DIM)


@triton.jit(do_not_specialize=VARYING)
def m3_block_scores(
    q_ptr,
    cache_ptr,
    table_ptr,
    cu_seqlens_q_ptr,
    seq_lens_ptr,
    scores_ptr,
    num_requests,
    num_blocks,
    num_splits,
    num_tokens,
    stride_page,
    stride_table,
    HEADS: tl.constexpr,
    OWN_BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    MIN_SHARE: tl.constexpr,
):
    ROWS: tl.constexpr = 64 * TILES
    request, first_token, first_row, num_rows, context, start, diagonal, end = locate_share(
        cu_seqlens_q_ptr, seq_lens_ptr, num_requests, num_blocks, num_splits, tl.arange(0, 128), HEADS, OWN_BLOCK, ROWS, MIN_SHARE
    )
    if start >= end:
        return
    row = first_row + tl.arange(0, ROWS)
    channel = tl.arange(0, _HEAD_DIM)
    key = tl.arange(0, _BLOCK_SIZE)[None, :]
    q_row = first_token.to(tl.int64) * HEADS + tl.minimum(row, num_rows - 1)
    queries = tl.load(q_ptr + q_row[:, None] * _HEAD_DIM + channel[None, :])
    table_ptr += request.to(tl.int64) * stride_table
    scores_ptr += ((row % HEADS) * num_blocks).to(tl.int64) * num_tokens + first_token + row // HEADS
    for block in range(start, end):
        # Widen before multiplying: page * stride passes 2**31 on a large cache.
        page_ptr = cache_ptr + tl.load(table_ptr + block).to(tl.int64) * stride_page
        products = tl.dot(queries, tl.load(page_ptr + key * _HEAD_DIM + channel[:, None]), input_precision="ieee")
        if block >= diagonal:
            last_key = context + row // HEADS - block * _BLOCK_SIZE
            products = tl.where(key <= last_key[:, None], products, -float("inf"))
        tl.store(scores_ptr + block * num_tokens.to(tl.int64), tl.max(products, 1), mask=row < num_rows)


@dataclass(frozen=True)
class ScoreTiles:
    tiles: int
    programs: int  # about this many, by splitting each tile's blocks
    min_share: int
    num_stages: int
    hopper: bool = True
    overlap: bool = False
    tma: bool = False
    qs: bool = False
    fence: bool = False
    maxnreg: int | None = None


def choose_tiles(rows_per_request: int, element_size: int) -> ScoreTiles:
    if rows_per_request <= 64:
        return ScoreTiles(1, 1024, 2, 3, False)
    return ScoreTiles(2, 768, 4, 3, False)


@stage("block_scores")
def block_scores(
    index_q: torch.Tensor,
    index_cache: torch.Tensor,
    block_table: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    num_blocks: int | None = None,
    own_block: bool = True,
    tiles: ScoreTiles | None = None,
) -> torch.Tensor:
    """Score each query's blocks; returns float32 `[heads, num_blocks, tokens]`.

    `index_q[tokens, heads, 128]` and `index_cache[pages, 1, 128, 128]` are both BF16 or both unscaled E4M3, and the
    cache already holds this step's keys. Request `s` has the tokens `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, which
    are the last of its `seq_lens[s]`, and the pages `block_table[s]`. `num_blocks` defaults to the table's width.

    Entries past a query's own block hold arbitrary values. So does the own block with `own_block=False`, which
    spares the causal mask when the selector forces that block anyway.
    """
    device = launch_device("index_q", index_q)
    check_tensor("index_q", index_q, ("tokens", "heads", HEAD_DIM), CACHE_DTYPES, device, dense_axes=3)
    check_tensor("index_cache", index_cache, ("pages", 1, BLOCK_SIZE, HEAD_DIM), (index_q.dtype,), device, dense_axes=2)
    check_tensor("block_table", block_table, ("requests", "blocks"), INT32, device, dense_axes=1)
    num_tokens, num_heads, _ = index_q.shape
    num_requests, table_width = block_table.shape
    check_tensor("cu_seqlens_q", cu_seqlens_q, (num_requests + 1,), INT32, device, dense_axes=1)
    check_tensor("seq_lens", seq_lens, (num_requests,), INT32, device, dense_axes=1)
    num_blocks = table_width if num_blocks is None else num_blocks
    check_range("num_blocks", num_blocks, 0, table_width)

    scores = torch.empty((num_heads, num_blocks, num_tokens), dtype=torch.float32, device=device)
    if scores.numel() == 0 or num_requests == 0:
        return scores
    tiles = tiles or choose_tiles(num_tokens * num_heads // num_requests, index_q.element_size())
    num_tiles = count_tiles(num_tokens * num_heads, num_requests, 64 * tiles.tiles)
    num_splits = min(cdiv(tiles.programs, num_tiles), cdiv(num_blocks, tiles.min_share))
    cache = index_cache
    if tiles.tma:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
        from triton.experimental.gluon import language as gl
        cache = TensorDescriptor.from_tensor(cache.view(-1, 128), [128, 128], gl.NVMMASharedLayout(128, 8 * cache.element_size()))
    tensors = (index_q, cache, block_table, cu_seqlens_q, seq_lens, scores)
    sizes = (num_requests, num_blocks, num_splits, num_tokens, index_cache.stride(0), block_table.stride(0))
    shape = (num_heads, own_block, tiles.tiles, tiles.min_share)
    grid = (num_tiles * num_splits,)
    if tiles.hopper:
        m3_block_scores_hopper[grid](*tensors, *sizes, *shape, tiles.num_stages, tiles.overlap, tiles.tma, tiles.qs, tiles.fence, maxnreg=tiles.maxnreg)
    else:
        m3_block_scores[grid](*tensors, *sizes, *shape, num_stages=tiles.num_stages)
    return scores
