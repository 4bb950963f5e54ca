"""Sparse attention in plain Triton, for any GPU and for float32."""

import triton
import triton.language as tl

from profile_run.kernels.attention.portable import weigh_values
from profile_run.kernels.attention.softmax import softmax_step, store_partials, store_rows
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM, TOPK
from profile_run.kernels.m3.work_items import find_slots, load_selections, read_item

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_HEAD_DIM = tl.constexpr(HEAD_DIM)
_TOPK = tl.constexpr(TOPK)


@triton.jit
def _load_page(cache, page, kv_head, num_keys):
    """Keys past `num_keys` come as zeros: unused cache may hold NaN, which a weight of zero would not cancel."""
    cache_ptr, stride_page, stride_plane = cache
    key = tl.arange(0, _BLOCK_SIZE)[:, None]
    # Widen before multiplying: page * stride passes 2**31 on a large cache.
    cache_ptr += page.to(tl.int64) * stride_page + kv_head * (_BLOCK_SIZE * _HEAD_DIM)
    k_ptr = cache_ptr + key * _HEAD_DIM + tl.arange(0, _HEAD_DIM)[None, :]
    return tl.load(k_ptr, mask=key < num_keys, other=0.0), tl.load(k_ptr + stride_plane, mask=key < num_keys, other=0.0)


@triton.jit(do_not_specialize=("chunk_start", "stride_entries"))
def m3_attention_by_block(
    q_ptr,
    cache,
    selected,
    q_indices_ptr,
    items_ptr,
    counters_ptr,
    partials,
    scale,
    chunk_start,
    stride_entries,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Take work items until none is left: hold the page, and run the item's queries past it."""
    channel = tl.arange(0, _HEAD_DIM)[None, :]
    slots = tl.arange(0, _TOPK)[None, :]
    item = tl.atomic_add(counters_ptr + 1, 1, sem="relaxed")
    while item < tl.load(counters_ptr):
        kv_head, block, page, low, high, first_token, first_position, num_keys = read_item(items_ptr, item)
        k, v = _load_page(cache, page, kv_head, num_keys)
        for start in range(0, (high - low) * GROUP, ROWS):
            row = start + tl.arange(0, ROWS)
            entry = low + row // GROUP
            query = tl.load(q_indices_ptr + kv_head.to(tl.int64) * stride_entries + tl.minimum(entry, high - 1))
            token, head = first_token + query, kv_head * GROUP + row % GROUP
            q = tl.load(q_ptr + (token.to(tl.int64) * HEADS + head)[:, None] * _HEAD_DIM + channel)
            scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
            visible = tl.arange(0, _BLOCK_SIZE)[None, :] <= (first_position + query)[:, None]
            weights, _, row_max, row_sum = softmax_step(
                tl.where(visible, scores, -float("inf")), scale, -float("inf"), 0.0
            )
            acc = weigh_values(weights, v, None)
            slot = find_slots(load_selections(selected, token, kv_head, slots), block, slots)
            rows = acc, row_max, row_sum
            store_partials(partials, rows, token - chunk_start, head, entry < high, channel, slot, _TOPK, _HEAD_DIM)
        item = tl.atomic_add(counters_ptr + 1, 1, sem="relaxed")


@triton.jit
def locate_token(selected, table_ptr, requests_ptr, positions_ptr, stride_table, KV_HEADS: tl.constexpr):
    """This program's token and KV head, with its selection, its request's pages and its position."""
    token, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    selected_ptr, stride_token, stride_head = selected
    selected_ptr += token.to(tl.int64) * stride_token + kv_head.to(tl.int64) * stride_head
    table_ptr += tl.load(requests_ptr + token).to(tl.int64) * stride_table
    return token, kv_head, (selected_ptr, table_ptr, tl.load(positions_ptr + token))


@triton.jit
def find_page(where, slot, wanted):
    """The page of one selected block, and how many of its keys the token sees."""
    selected_ptr, table_ptr, position = where
    block = tl.load(selected_ptr + slot, mask=wanted, other=-1)
    num_keys = tl.where(block >= 0, position + 1 - block * _BLOCK_SIZE, 0)
    return tl.load(table_ptr + block, mask=num_keys > 0, other=0), num_keys


@triton.jit(do_not_specialize=("stride_table",))
def m3_attention_by_token(
    q_ptr,
    cache,
    selected,
    table_ptr,
    requests_ptr,
    positions_ptr,
    to,
    partials,
    scale,
    stride_table,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
):
    """One token's heads walk their share of its selected blocks."""
    token, kv_head, where = locate_token(selected, table_ptr, requests_ptr, positions_ptr, stride_table, HEADS // GROUP)
    row = tl.arange(0, 16)
    head = kv_head * GROUP + tl.minimum(row, GROUP - 1)
    channel = tl.arange(0, _HEAD_DIM)[None, :]
    q = tl.load(q_ptr + (token.to(tl.int64) * HEADS + head)[:, None] * _HEAD_DIM + channel)
    row_max = tl.full((16,), -float("inf"), tl.float32)
    row_sum = tl.zeros((16,), tl.float32)
    acc = tl.zeros((16, _HEAD_DIM), tl.float32)
    split, share = tl.program_id(1), _TOPK // tl.num_programs(1)
    for slot in range(split * share, (split + 1) * share):
        page, num_keys = find_page(where, slot, True)
        k, v = _load_page(cache, page, kv_head, num_keys)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        scores = tl.where(tl.arange(0, _BLOCK_SIZE)[None, :] < num_keys, scores, -float("inf"))
        weights, decay, row_max, row_sum = softmax_step(scores, scale, row_max, row_sum)
        acc = weigh_values(weights, v, acc * decay[:, None])
    store_rows(to, partials, (acc, row_max, row_sum), token, head, row < GROUP, channel, _HEAD_DIM)
