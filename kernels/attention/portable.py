"""Paged attention in plain Triton: every option, any page size and head size, NVIDIA and AMD."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.attention.paging import VARYING, hide_keys, locate_keys, locate_rows, score_scale
from profile_run.kernels.attention.softmax import softmax_step, store_rows
from profile_run.kernels.constants import LOG2_E


class Biases(NamedTuple):
    softcap: float | None
    alibi_slopes: torch.Tensor | None
    qq_bias: torch.Tensor | None
    stride_qq_row: int | None
    stride_qq_column: int | None


@triton.jit
def weigh_values(weights, values, acc):
    """`acc + weights @ values`. FP8 values are widened, so that weights keep 11 bits and sums all of theirs."""
    if values.dtype.is_fp8():
        values = values.to(tl.float16)
    return tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")


@triton.jit
def _load_pages(pages, page, slot, kv_head, channel, mask):
    # Widen before multiplying: page * stride passes 2**31 on a large cache.
    offset = page.to(tl.int64) * pages.stride_page + slot.to(tl.int64) * pages.stride_token
    pointers = pages.data + kv_head.to(tl.int64) * pages.stride_head + offset[:, None] + channel * pages.stride_channel
    return tl.load(pointers) if mask is None else tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _add_biases(logits, biases, head, query, new_key, num_queries):
    """`new_key` counts from the first key of this step."""
    if biases.softcap is not None:
        # This form of tanh is finite for any input.
        logits = biases.softcap * LOG2_E * (1 - 2 / (tl.exp2(logits * (2 / biases.softcap)) + 1))
    if biases.alibi_slopes is not None:
        logits += (tl.load(biases.alibi_slopes + head).to(tl.float32) * LOG2_E)[:, None] * new_key
    if biases.qq_bias is not None:
        offsets = query[:, None].to(tl.int64) * biases.stride_qq_row + new_key * biases.stride_qq_column
        inside = (new_key >= 0) & (new_key < num_queries)
        logits += tl.load(biases.qq_bias + offsets, mask=inside, other=0).to(tl.float32) * LOG2_E
    return logits


@triton.jit(do_not_specialize=VARYING)
def paged_attention(
    queries,
    keys,
    values,
    to,
    partials,
    table_ptr,
    seq_lens_ptr,
    num_requests,
    num_splits,
    stride_table,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    UNMASKED_TILES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    biases,
    BIASED: tl.constexpr,
):
    kv_head, request, first_token, first_row, num_rows, context = locate_rows(
        queries.cu_seqlens, seq_lens_ptr, num_requests, tl.arange(0, 128), KV_HEADS, GROUP, ROWS
    )
    if first_row >= num_rows:
        return
    seen, bounds = locate_keys(
        first_row, num_rows, context, num_splits, GROUP, ROWS, TILE, WINDOW, CAUSAL, UNMASKED_TILES
    )
    live = first_row + tl.arange(0, ROWS) < num_rows
    row = tl.minimum(first_row + tl.arange(0, ROWS), num_rows - 1)
    query, head = row // GROUP, kv_head * GROUP + row % GROUP
    channel = tl.arange(0, CHANNELS)[None, :]
    q_row = (first_token + query).to(tl.int64) * queries.stride_token + head.to(tl.int64) * queries.stride_head
    q = tl.load(queries.q + q_row[:, None] + channel, mask=channel < HEAD_DIM, other=0.0)
    scale = score_scale(queries)
    table_ptr += request.to(tl.int64) * stride_table

    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, CHANNELS), tl.float32)
    # Three runs of tiles: the window's edge, those that every row sees in full, and the diagonal.
    for run in tl.static_range(2 if not UNMASKED_TILES else 0 if WINDOW else 1, 3):
        for tile in range(bounds[run], bounds[run + 1]):
            key = tile * TILE + tl.arange(0, TILE)
            if run == 1:
                page = tl.load(table_ptr + key // PAGE_SIZE)
                mask = None if CHANNELS == HEAD_DIM else channel < HEAD_DIM
            else:
                # Unused cache may hold NaN, which a weight of zero would not cancel.
                used = (key >= seen[0]) & (key < seen[1])
                page = tl.load(table_ptr + key // PAGE_SIZE, mask=used, other=0)
                mask = used[:, None] & (channel < HEAD_DIM)
            k = _load_pages(keys, page, key % PAGE_SIZE, kv_head, channel, mask)
            scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
            if BIASED:
                scores = _add_biases(scores * scale, biases, head, query, key[None, :] - context, num_rows // GROUP)
            if run != 1:
                scores = hide_keys(scores, key[None, :], (context + query)[:, None], seen[1], WINDOW, CAUSAL)
            weights, decay, row_max, row_sum = softmax_step(scores, 1.0 if BIASED else scale, row_max, row_sum)
            v = _load_pages(values, page, key % PAGE_SIZE, kv_head, channel, mask)
            acc = weigh_values(weights, v, acc * decay[:, None])
    store_rows(to, partials, (acc, row_max, row_sum), first_token + query, head, live, channel, HEAD_DIM)
