"""Sparse attention: each query attends to the visible keys of the blocks selected for its KV head.

There are two schedules. *By token*, a program reads one token's 16 pages; that is all a decode step can do, and it
runs at memory bandwidth. A prefill would read every page hundreds of times that way, so it goes *by block*: a program
holds one page and runs the queries that K2Q lists past it, filling whole tensor-core tiles. Each (query, block) pair
leaves a partial result, and a second kernel merges them.
"""

import torch

from profile_run.kernels.attention.launch import Call, launch, precision_of
from profile_run.kernels.attention.paging import Pages, Queries
from profile_run.kernels.attention.tiles import choose_tiles
from profile_run.kernels.attention.merge import allocate_partials, merge_partials
from profile_run.kernels.attention.softmax import LOG2_E, Destination
from profile_run.kernels.card import Card, card_of
from profile_run.kernels.checks import INT32, check_range, check_tensor, launch_device
from profile_run.kernels.m3.attention_hopper import m3_attention_by_block_hopper, m3_attention_by_token_hopper
from profile_run.kernels.m3.attention_portable import m3_attention_by_block, m3_attention_by_token
from profile_run.kernels.m3.batch import Batch
from profile_run.kernels.m3.config import BLOCK_SIZE, CACHE_DTYPES, HEAD_DIM, TOPK
from profile_run.kernels.m3.planning import Plan
from profile_run.kernels.m3.work_items import FIELDS, m3_list_work
from profile_run.kernels.ragged import cdiv, count_tiles
from profile_run.kernels.stage import stage

SCRATCH_BYTES = 2**30
_SCALE = HEAD_DIM**-0.5 * LOG2_E.value
TUNE = dict(hopper=True, window=4, per_sm=3, rows=64, warps=4, stages=3, keys=32, splits=1, merge=True, maxnreg=168, dense=36)


@stage("sparse_attention")
def sparse_attention(
    q: torch.Tensor, kv_cache: torch.Tensor, plan: Plan, batch: Batch, *, scratch_bytes: int = SCRATCH_BYTES
) -> torch.Tensor:
    """Attention of `q[tokens, heads, 128]` over `kv_cache[pages, 2, kv_heads, 128, 128]`, which holds this step's keys.

    The cache is unscaled E4M3, BF16 or float32, and `q` has its dtype or is BF16 with an E4M3 cache. The result is
    shaped like `q`, in BF16 (float32 for float32). A token with no visible selected key gets zeros. Cache entries
    past a request's length are never used, so they may hold NaN.

    A plan with K2Q goes by block, in as many chunks of tokens as keep the partial results within `scratch_bytes`.
    """
    device = launch_device("q", q)
    check_tensor("kv_cache", kv_cache, ("pages", 2, "kv_heads", BLOCK_SIZE, HEAD_DIM), CACHE_DTYPES, device, dense_axes=3)
    q_dtypes = (kv_cache.dtype, torch.bfloat16) if kv_cache.element_size() == 1 else (kv_cache.dtype,)
    check_tensor("q", q, (batch.positions.shape[0], "heads", HEAD_DIM), q_dtypes, device, dense_axes=3)
    num_tokens, num_heads, _ = q.shape
    num_kv_heads = kv_cache.shape[2]
    if num_heads not in [num_kv_heads * group for group in (1, 2, 4, 8, 16)]:
        raise ValueError(f"q: expected 1, 2, 4, 8 or 16 heads for each of {num_kv_heads} KV heads, got {num_heads} in all")
    check_tensor("plan.selected", plan.selected, (num_tokens, num_kv_heads, TOPK), INT32, device, dense_axes=1)
    check_tensor("batch.block_table", batch.block_table, ("requests", "blocks"), INT32, device, dense_axes=1)
    check_range("scratch_bytes", scratch_bytes, 2**20, 2**40)

    out = torch.empty(q.shape, dtype=torch.float32 if q.dtype == torch.float32 else torch.bfloat16, device=device)
    if num_tokens:
        inputs = (q, (kv_cache, *kv_cache.stride()[:2]), (plan.selected, *plan.selected.stride()[:2]))
        card = card_of(device)
        aligned = (q.data_ptr() | kv_cache.data_ptr() | kv_cache.stride(0) | kv_cache.stride(1)) % 16 == 0
        hopper = card.hopper and aligned and q.dtype != torch.float32
        if plan.k2q is None:
            _by_token(inputs, batch, out, card, hopper)
        else:
            dense_blocks = TUNE["dense"] if hopper else 0
            if batch.max_blocks > dense_blocks:
                _by_block(inputs, plan, batch, out, card, hopper, scratch_bytes, dense_blocks)
            if dense_blocks:
                _densely(inputs, batch, out, card, dense_blocks)
    return out


def _densely(inputs: tuple, batch: Batch, out: torch.Tensor, card: Card, dense_blocks: int) -> None:
    """It runs after the merge, which leaves zeros for these tokens."""
    q, (kv_cache, *_), selected = inputs
    keys, values = (Pages(plane, *plane.stride()) for plane in kv_cache.transpose(2, 3).unbind(1))
    queries = Queries(q, *q.stride()[:2], batch.cu_seqlens_q, HEAD_DIM**-0.5, None, None)
    call = Call(queries, keys, values, Destination(out, *out.stride()[:2]), batch.block_table, batch.seq_lens)
    tiles = choose_tiles(card, "prefill", precision_of(call), HEAD_DIM, gluon=True)
    launch(call, tiles, 1, selection=(*selected, dense_blocks * BLOCK_SIZE))


def _by_token(inputs: tuple, batch: Batch, out: torch.Tensor, card: Card, hopper: bool) -> None:
    num_tokens, num_heads, _ = out.shape
    num_kv_heads = inputs[1][0].shape[2]
    num_splits = TUNE["splits"]
    to = final = Destination(out, *out.stride()[:2])
    if num_splits > 1:
        to = allocate_partials(num_tokens, num_splits, num_heads, HEAD_DIM, torch.float32, out.device)
    tokens = (batch.block_table, batch.requests, batch.positions)
    arguments = (*inputs, *tokens, to, _SCALE, batch.block_table.stride(0), num_heads, num_heads // num_kv_heads)
    grid = (num_tokens * num_kv_heads, num_splits)
    if hopper:
        m3_attention_by_token_hopper[grid](*arguments, TUNE["keys"], TUNE["stages"], num_warps=TUNE["warps"])
    else:
        m3_attention_by_token[grid](*arguments, num_warps=TUNE["warps"], num_stages=TUNE["stages"])
    if num_splits > 1:
        merge_partials(to, final)


def _by_block(
    inputs: tuple, plan: Plan, batch: Batch, out: torch.Tensor, card: Card, hopper: bool, scratch_bytes: int, dense_blocks: int
) -> None:
    num_tokens, num_heads, _ = out.shape
    num_kv_heads = plan.selected.shape[1]
    num_requests = batch.block_table.shape[0]
    row_ptr, q_indices = plan.k2q
    check_tensor("row_ptr", row_ptr, (num_kv_heads, batch.total_blocks + 1), INT32, out.device, dense_axes=1)
    check_tensor("q_indices", q_indices, (num_kv_heads, num_tokens * TOPK), INT32, out.device, dense_axes=1)

    bytes_per_token = TOPK * num_heads * HEAD_DIM * out.element_size()
    num_chunks = cdiv(num_tokens, max(scratch_bytes // bytes_per_token, 1))
    chunk = cdiv(num_tokens, num_chunks)
    # A window this long gives the average item 64 queries, enough to pay for loading its page.
    window = max(int(TUNE["window"] * batch.max_blocks), 64)
    num_windows = count_tiles(num_tokens, num_requests, window)
    capacity = num_kv_heads * min(num_windows * batch.max_blocks, chunk * TOPK)
    items = torch.empty((capacity, FIELDS.value), dtype=torch.int32, device=out.device)
    counters = torch.zeros((num_chunks, 4), dtype=torch.int32, device=out.device)
    partials = allocate_partials(chunk, TOPK, num_heads, HEAD_DIM, out.dtype, out.device)
    tables = (row_ptr, q_indices, batch.block_table, batch.cu_seqlens_q, batch.cu_seqlens_k)
    strides = (batch.block_table.stride(0), row_ptr.stride(0), q_indices.stride(0))
    for start, counter in zip(range(0, num_tokens, chunk), counters, strict=False):
        end = min(start + chunk, num_tokens)
        partials.lse.fill_(-torch.inf)
        m3_list_work[num_kv_heads, num_windows](*tables, items, counter, num_requests, window, start, end, dense_blocks * BLOCK_SIZE, *strides)
        arguments = (*inputs, q_indices, items, counter, partials, _SCALE, start, strides[2], num_heads, num_heads // num_kv_heads)
        grid = (TUNE["per_sm"] * card.multiprocessors,)
        if hopper:
            m3_attention_by_block_hopper[grid](*arguments, maxnreg=TUNE["maxnreg"])
        else:
            m3_attention_by_block[grid](*arguments, TUNE["rows"], num_warps=TUNE["warps"], num_stages=TUNE["stages"])
        filled = partials._replace(out=partials.out[: end - start])
        if TUNE["merge"]:
            merge_partials(filled, Destination(out[start:], *out.stride()[:2]), has_gaps=True)
