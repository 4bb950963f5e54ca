"""Block scores: for each query and index head, the best dot product with a visible key of each block.

    scores[h, b, t] = max over keys j of t's request with j // 128 == b and j <= position(t) of <q[t, h], k[j]>

The index cache has one head, so the (token, head) pairs of a request are rows of one matrix. A program keeps a tile of
those rows in registers and streams its share of the request's pages past them.

The scores do go to memory. Selecting in the same kernel would need whole rows in one program, and without shares the
causal triangle loads the card so unevenly that scoring alone takes longer than scoring and selecting do now.
"""

import math

import torch
import triton
import triton.language as tl

from profile_run.kernels.card import Card
from profile_run.kernels.checks import INT32, check_range, check_tensor, is_aligned
from profile_run.kernels.m3.config import BLOCK_SIZE, CACHE_DTYPES, HEAD_DIM
from profile_run.kernels.m3.score_shares import MIN_SHARE, VARYING, locate_share
from profile_run.kernels.m3.scores_hopper import m3_block_scores_hopper
from profile_run.kernels.operator import launch, operator, target_card, tracing
from profile_run.kernels.ragged import cdiv, count_tiles

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_HEAD_DIM = tl.constexpr(HEAD_DIM)
_MAX_SHARE = 128  # blocks: a long request in a batch of short ones must not be left to one program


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
    SHORT_ROWS: tl.constexpr,
    TILES: tl.constexpr,
):
    ROWS: tl.constexpr = 64 * TILES
    request, first_token, first_row, num_rows, context, start, diagonal, end = locate_share(
        cu_seqlens_q_ptr,
        seq_lens_ptr,
        num_requests,
        num_blocks,
        num_splits,
        tl.arange(0, 128),
        HEADS,
        OWN_BLOCK,
        SHORT_ROWS,
        ROWS,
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


def choose_shares(card: Card, num_rows: int, num_requests: int, num_blocks: int) -> tuple[int, int, int]:
    """The 64-row tiles in a program, the number of such groups, and the shares that a group's blocks go in."""
    # Decode is bound by memory and wants many loads in flight; prefill pays for each program's start.
    tiles, programs = (1, 8) if num_rows <= 64 * num_requests else (2, 2.5)
    groups = count_tiles(num_rows, num_requests, 64 * tiles)
    shares = max(math.ceil(programs * card.multiprocessors / groups), cdiv(num_blocks, _MAX_SHARE))
    return tiles, groups, min(shares, cdiv(num_blocks, MIN_SHARE.value))


@operator("block_scores")
def block_scores(
    index_q: torch.Tensor,
    index_cache: torch.Tensor,
    block_table: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    num_blocks: int | None = None,
    own_block: bool = True,
    short_rows: bool = True,
) -> torch.Tensor:
    """Score each query's blocks; returns float32 `[heads, num_blocks, tokens]`.

    `index_q[tokens, heads, 128]` and `index_cache[pages, 1, 128, 128]` have one dtype (E4M3 is unscaled), and the
    cache already holds this step's keys. Request `s` has the tokens `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, which
    are the last of its `seq_lens[s]`, and the pages `block_table[s]`. `num_blocks` defaults to the table's width.

    Entries past a query's own block hold arbitrary values. So does the own block with `own_block=False`, which
    spares the causal mask when the selector forces that block anyway; and so, with `short_rows=False`, does every
    entry of a query that has at most 16 blocks.
    """
    check_tensor("index_q", index_q, ("tokens", "heads", HEAD_DIM), CACHE_DTYPES, dense_axes=3)
    check_tensor("index_cache", index_cache, ("pages", 1, BLOCK_SIZE, HEAD_DIM), (index_q.dtype,), dense_axes=2)
    check_tensor("block_table", block_table, ("requests", "blocks"), INT32, dense_axes=1)
    num_tokens, num_heads, _ = index_q.shape
    num_requests, table_width = block_table.shape
    check_tensor("cu_seqlens_q", cu_seqlens_q, (num_requests + 1,), INT32, dense_axes=1)
    check_tensor("seq_lens", seq_lens, (num_requests,), INT32, dense_axes=1)
    num_blocks = table_width if num_blocks is None else num_blocks
    check_range("num_blocks", num_blocks, 0, table_width)

    scores = torch.empty((num_heads, num_blocks, num_tokens), dtype=torch.float32, device=index_q.device)
    if tracing() or scores.numel() == 0 or num_requests == 0:
        return scores
    card = target_card()
    chosen, groups, num_splits = choose_shares(card, num_tokens * num_heads, num_requests, num_blocks)
    tensors = (index_q, index_cache, block_table, cu_seqlens_q, seq_lens, scores)
    sizes = (num_requests, num_blocks, num_splits, num_tokens, index_cache.stride(0), block_table.stride(0))
    wide = index_q.dtype == torch.float32
    if card.gluon and is_aligned(index_cache) and 64 % num_heads == 0 and not wide:
        kernel, options = m3_block_scores_hopper, {}
    else:
        kernel, options = m3_block_scores, {"num_warps": 16, "num_stages": 1} if wide else {"num_stages": 3}
    for tiles in (1, 2):
        grid = (groups * num_splits if tiles == chosen else 0,)
        launch(kernel, grid, *tensors, *sizes, num_heads, own_block, short_rows, tiles, **options)
    return scores
