"""The work of block-major attention: pieces of K2Q's rows, each the queries of one window that read one page.

Items are listed roughly window by window, so that programs that run together read the same queries and find them in
the L2 cache. Their order varies from run to run and does not affect the result.
"""

import triton
import triton.language as tl

from profile_run.kernels.m3.config import BLOCK_SIZE
from profile_run.kernels.m3.k2q import row_numbers
from profile_run.kernels.ragged import locate_tile

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
BLOCKS_PER_PROGRAM = tl.constexpr(32)
FIELDS = tl.constexpr(8)


@triton.jit
def _bisect(values_ptr, low, high, value):
    """One step towards the first index, between `low` and `high`, that holds at least `value`."""
    middle = low + (high - low) // 2
    below = tl.load(values_ptr + middle, mask=low < high, other=2**31 - 1) < value
    return tl.where(below, middle + 1, low), tl.where(below, high, middle)


@triton.jit(
    do_not_specialize=(
        "num_requests",
        "window",
        "chunk_start",
        "chunk_end",
        "min_position",
        "stride_table",
        "stride_rows",
        "stride_entries",
    )
)
def m3_list_work(
    row_ptr_ptr,
    q_indices_ptr,
    table_ptr,
    cu_seqlens_q_ptr,
    cu_seqlens_k_ptr,
    items_ptr,
    counters_ptr,
    num_requests,
    window,
    chunk_start,
    chunk_end,
    min_position,
    stride_table,
    stride_rows,
    stride_entries,
):
    """Append the items of one window, KV head and run of blocks, for the chunk's tokens from `min_position` on.

    `counters[0]` counts them.
    """
    head = tl.program_id(1)
    lanes = tl.arange(0, BLOCKS_PER_PROGRAM)
    request, first_token, num_tokens, first = locate_tile(
        cu_seqlens_q_ptr, num_requests, tl.program_id(2), lanes, window
    )
    length = tl.load(cu_seqlens_k_ptr + request + 1) - tl.load(cu_seqlens_k_ptr + request)
    context = length - num_tokens
    end = tl.minimum(tl.minimum(first + window, num_tokens), chunk_end - first_token)
    first = tl.maximum(tl.maximum(first, chunk_start - first_token), min_position - context)
    block = tl.program_id(0) * BLOCKS_PER_PROGRAM + lanes
    visible = block * _BLOCK_SIZE < context + end
    if first >= end or tl.max(visible.to(tl.int32)) == 0:
        return

    row_ptr_ptr += head.to(tl.int64) * stride_rows + row_numbers(cu_seqlens_k_ptr, num_requests, request, block)
    q_indices_ptr += head.to(tl.int64) * stride_entries
    low = tl.load(row_ptr_ptr, mask=visible, other=0)
    low_limit = tl.load(row_ptr_ptr + 1, mask=visible, other=0)
    high, high_limit = low, low_limit
    while tl.max(low_limit - low + high_limit - high) > 0:
        low, low_limit = _bisect(q_indices_ptr, low, low_limit, first)
        high, high_limit = _bisect(q_indices_ptr, high, high_limit, end)

    listed = (low < high).to(tl.int32)
    items_ptr += (tl.atomic_add(counters_ptr, tl.sum(listed), sem="relaxed") + tl.cumsum(listed) - 1) * FIELDS
    page = tl.load(table_ptr + request.to(tl.int64) * stride_table + block, mask=visible)
    fields = head, block, page, low, high, first_token, context - block * _BLOCK_SIZE, length - block * _BLOCK_SIZE
    for i in tl.static_range(FIELDS):
        tl.store(items_ptr + i, fields[i], mask=low < high)


@triton.jit
def read_item(items_ptr, item):
    """The KV head, block and page; the span of `q_indices`; the request's first token; the position of its query 0
    and its length, both counted from the block's first key.
    """
    fields = ()
    for i in tl.static_range(FIELDS):
        fields += (tl.load(items_ptr + item * FIELDS + i),)
    return fields


@triton.jit
def load_selections(selected, token, kv_head, slot):
    selected_ptr, stride_token, stride_head = selected
    row_ptr = selected_ptr + token.to(tl.int64) * stride_token + kv_head.to(tl.int64) * stride_head
    return tl.load(row_ptr[:, None] + slot)


@triton.jit
def find_slots(selections, block, slot):
    """Where `block` stands in each token's selection, which is where its partial result goes."""
    return tl.max(tl.where(selections == block, slot, 0), 1)
