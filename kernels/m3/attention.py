"""Sparse attention: each query attends to the visible keys of the blocks selected for its KV head.

There are three schedules. *By token*, a program reads one token's 16 pages; that is all a decode step can do, and it
runs at memory bandwidth. A prefill would read every page hundreds of times that way, so it goes *by block*: a program
holds one page and runs the queries that K2Q lists past it, filling whole tensor-core tiles. Each (query, block) pair
leaves a partial result, and a second kernel merges them. Those partial results are what it pays for skipping
blocks, and early in a prompt there are few to skip, so on Hopper those tokens go *densely*: through the paged
attention kernel, each row ignoring the blocks that it did not select.
"""

from typing import NamedTuple

import torch

from profile_run.kernels.attention.launch import Call, launch_tiles
from profile_run.kernels.attention.merge import allocate_partials, merge_partials, merge_tile
from profile_run.kernels.attention.paging import Pages, Queries
from profile_run.kernels.attention.softmax import Destination
from profile_run.kernels.attention.tiles import choose_tiles
from profile_run.kernels.card import Card
from profile_run.kernels.checks import INT32, check_range, check_tensor, is_aligned
from profile_run.kernels.constants import FP8, LOG2_E
from profile_run.kernels.m3.attention_hopper import m3_attention_by_block_hopper, m3_attention_by_token_hopper
from profile_run.kernels.m3.attention_portable import m3_attention_by_block, m3_attention_by_token
from profile_run.kernels.m3.batch import Batch
from profile_run.kernels.m3.config import BLOCK_SIZE, CACHE_DTYPES, HEAD_DIM, TOPK
from profile_run.kernels.m3.k2q import K2Q
from profile_run.kernels.m3.partials import m3_attention_clear, m3_attention_merge
from profile_run.kernels.m3.planning import Plan
from profile_run.kernels.m3.work_items import BLOCKS_PER_PROGRAM, FIELDS, m3_list_work
from profile_run.kernels.operator import launch, operator, target_card, tracing
from profile_run.kernels.ragged import cdiv, count_tiles, next_power_of_2

SCRATCH_BYTES = 2**31
_SCALE = HEAD_DIM**-0.5 * LOG2_E.value
# On an H200 a selected block costs about 2.2 times a dense one, so the two schedules cross near this many blocks.
_DENSE_BLOCKS = 36


class _Work(NamedTuple):
    q: torch.Tensor
    kv_cache: torch.Tensor
    selected: torch.Tensor
    batch: Batch
    out: torch.Tensor
    card: Card
    gluon: bool

    @property
    def operands(self) -> tuple[object, ...]:
        """The first three arguments of the sparse kernels."""
        return self.q, (self.kv_cache, *self.kv_cache.stride()[:2]), self.selection

    @property
    def destination(self) -> Destination:
        return Destination(self.out, self.out.stride(0), self.out.stride(1))

    @property
    def selection(self) -> tuple[object, ...]:
        return self.selected, *self.selected.stride()[:2]


@operator("sparse_attention")
def sparse_attention(
    q: torch.Tensor, kv_cache: torch.Tensor, plan: Plan, batch: Batch, *, scratch_bytes: int = SCRATCH_BYTES
) -> torch.Tensor:
    """Attention of `q[tokens, heads, 128]` over `kv_cache[pages, 2, kv_heads, 128, 128]`, which holds this step's keys.

    The cache is unscaled E4M3, BF16 or float32, and `q` has its dtype or is BF16 with an E4M3 cache. The result is
    shaped like `q`, in BF16 (float32 for float32). A token with no visible selected key gets zeros. Cache entries
    past a request's length are never used, so they may hold NaN.

    A plan with K2Q goes by block, in as many chunks of tokens as keep the partial results within `scratch_bytes`.
    """
    check_tensor("kv_cache", kv_cache, ("pages", 2, "kv_heads", BLOCK_SIZE, HEAD_DIM), CACHE_DTYPES, dense_axes=3)
    q_dtypes = (kv_cache.dtype, torch.bfloat16) if kv_cache.element_size() == 1 else (kv_cache.dtype,)
    check_tensor("q", q, (batch.positions.shape[0], "heads", HEAD_DIM), q_dtypes, dense_axes=3)
    num_tokens, num_heads, _ = q.shape
    num_kv_heads = kv_cache.shape[2]
    if num_heads not in [num_kv_heads * group for group in (1, 2, 4, 8, 16)]:
        raise ValueError(
            f"q: expected 1, 2, 4, 8 or 16 heads for each of {num_kv_heads} KV heads, got {num_heads} in all"
        )
    check_tensor("plan.selected", plan.selected, (num_tokens, num_kv_heads, TOPK), INT32, dense_axes=1)
    check_tensor("batch.block_table", batch.block_table, ("requests", "blocks"), INT32, dense_axes=1)
    check_range("scratch_bytes", scratch_bytes, 2**20, 2**40)

    out = torch.empty(q.shape, dtype=torch.float32 if q.dtype == torch.float32 else torch.bfloat16, device=q.device)
    if tracing() or num_tokens == 0:
        return out
    card = target_card()
    aligned = is_aligned(q, outer_axes=0) and is_aligned(kv_cache, outer_axes=2)
    work = _Work(q, kv_cache, plan.selected, batch, out, card, card.gluon and aligned and q.dtype != torch.float32)
    if plan.k2q is None:
        _by_token(work)
        return out
    dense_end = _DENSE_BLOCKS * BLOCK_SIZE if work.gluon else 0
    _by_block(work, plan.k2q, dense_end, scratch_bytes)
    if dense_end:
        _densely(work, dense_end)
    return out


def _by_token(work: _Work) -> None:
    batch, out = work.batch, work.out
    num_tokens, num_heads, _ = out.shape
    num_kv_heads = work.selected.shape[1]
    # Split until there are two programs for each multiprocessor, unless there is about one already: merging costs 3 µs.
    share = work.card.multiprocessors / (num_tokens * num_kv_heads)
    num_splits = 1 if share < 1.1 else min(next_power_of_2(int(share) + 1), TOPK)
    to, partials = work.destination, allocate_partials(out, num_tokens, num_splits)
    tensors = (*work.operands, batch.block_table, batch.requests, batch.positions, to, partials)
    arguments = (*tensors, _SCALE, batch.block_table.stride(0), num_heads, num_heads // num_kv_heads)
    grid = (num_tokens * num_kv_heads, num_splits)
    if work.gluon:
        tiles = choose_tiles(work.card, "decode", HEAD_DIM, fp8=work.kv_cache.dtype == FP8, gluon=True)
        ring = (tiles.keys // tiles.warps, tiles.stages)
        launch(m3_attention_by_token_hopper, grid, *arguments, *ring, num_warps=tiles.warps)
    else:
        launch(m3_attention_by_token, grid, *arguments, num_stages=1 if out.dtype == torch.float32 else 2)
    merge_partials(partials, to)


def _by_block(work: _Work, k2q: K2Q, min_position: int, scratch_bytes: int) -> None:
    batch, out = work.batch, work.out
    num_tokens, num_heads, _ = out.shape
    num_kv_heads, num_requests = work.selected.shape[1], batch.block_table.shape[0]
    check_tensor("row_ptr", k2q.row_ptr, (num_kv_heads, batch.total_blocks + 1), INT32, dense_axes=1)
    check_tensor("q_indices", k2q.q_indices, (num_kv_heads, num_tokens * TOPK), INT32, dense_axes=1)

    # A batch with no token from `min_position` on has one empty chunk, whose launches only compile.
    wanted = batch.max_blocks * BLOCK_SIZE > min_position
    bytes_per_token = TOPK * num_heads * HEAD_DIM * out.element_size()
    num_chunks = cdiv(num_tokens, max(scratch_bytes // bytes_per_token, 1)) if wanted else 1
    chunk = cdiv(num_tokens, num_chunks) if wanted else 0
    partials = allocate_partials(out, chunk, TOPK, out.dtype)
    # A window this long gives the average item 64 queries, enough to pay for loading its page.
    window = max(4 * batch.max_blocks, 64)
    num_windows = count_tiles(num_tokens, num_requests, window) if wanted else 0
    capacity = num_kv_heads * min(num_windows * batch.max_blocks, chunk * TOPK)
    items, counters = k2q.row_ptr.new_empty(capacity, FIELDS.value), k2q.row_ptr.new_empty(2)

    tables = (*k2q, batch.block_table, batch.cu_seqlens_q, batch.cu_seqlens_k, items, counters, num_requests, window)
    strides = (batch.block_table.stride(0), k2q.row_ptr.stride(0), k2q.q_indices.stride(0))
    shape = (k2q.q_indices.stride(0), num_heads, num_heads // num_kv_heads)
    list_grid = (cdiv(batch.max_blocks, BLOCKS_PER_PROGRAM.value), num_kv_heads, num_windows)
    grid = (3 * work.card.multiprocessors if wanted else 0,)
    for index in range(num_chunks):
        start, end = index * chunk, min((index + 1) * chunk, num_tokens)
        tokens = (batch.positions, start, min_position)
        launch(m3_attention_clear, (end - start,), partials.maxima, counters, *tokens, num_heads, num_warps=1)
        launch(m3_list_work, list_grid, *tables, start, end, min_position, *strides, num_warps=1)
        arguments = (*work.operands, k2q.q_indices, items, counters, partials, _SCALE, start, *shape)
        if work.gluon:
            launch(m3_attention_by_block_hopper, grid, *arguments, maxnreg=168)  # three programs fit a multiprocessor
        else:
            launch(m3_attention_by_block, grid, *arguments, 16 if out.dtype == torch.float32 else 64, num_stages=1)
        launch(m3_attention_merge, (end - start,), partials, work.destination, *tokens, *merge_tile(partials))


def _densely(work: _Work, end_position: int) -> None:
    q, batch = work.q, work.batch
    keys, values = (Pages(plane, *plane.stride()) for plane in work.kv_cache.transpose(2, 3).unbind(1))
    queries = Queries(q, q.stride(0), q.stride(1), batch.cu_seqlens_q, HEAD_DIM**-0.5, None, None)
    call = Call(queries, keys, values, work.destination, batch.block_table, batch.seq_lens)
    tiles = choose_tiles(work.card, "prefill", HEAD_DIM, fp8=q.dtype == FP8, gluon=True)
    whole_prompt = len(batch.seq_lens) == 1 and batch.max_blocks == cdiv(len(q), BLOCK_SIZE)
    prompt_tokens = min(len(q), end_position) if whole_prompt else 0
    launch_tiles(call, tiles, 1, prompt_tokens=prompt_tokens, selection=(*work.selection, end_position))
