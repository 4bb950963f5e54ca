"""The selector: for each query and KV head, the 16 best-scoring blocks in ascending order.

Queries are the fastest axis of the scores, so a *thread* takes a row and a warp reads 32 neighbouring queries in one
coalesced load. Scores become integer keys of the same order. A first pass finds the sixteenth largest key, the
threshold. A second walks the blocks upwards and takes those above it, then its equals while places last, which gives
both the tie-break and the ascending order without sorting ids.
"""

# Triton builds tuples by concatenation, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

import struct

import torch
import triton
import triton.language as tl

from profile_run.kernels.bits import keep_lowest, low_bits, lowest_bit, pack_bits, popcount, sort_keys
from profile_run.kernels.checks import FLOAT32, INT32, check_range, check_tensor
from profile_run.kernels.m3.config import TOPK
from profile_run.kernels.m3.top16 import CHUNK, merge_chunks, merge_lanes, stack_chunk, top_chunk
from profile_run.kernels.operator import launch, operator, target_card, tracing
from profile_run.kernels.ragged import cdiv

MAX_BLOCKS = 65535
MAX_NARROW_BLOCKS = 128
INIT_SCORE = 1e30
LOCAL_SCORE = 1e29

_MAX_LANE_BITS = 5
_FULL_CARD_THREADS = 32768
_FEW_ROWS = 16384  # below this, sharing a row between threads beats keeping it in one
_VARYING = ("num_blocks", "num_queries", "stride_head", "stride_block", "init_blocks", "local_blocks", "unranked")
_INIT_BITS = tl.constexpr(struct.unpack("i", struct.pack("f", INIT_SCORE))[0])
_LOCAL_BITS = tl.constexpr(struct.unpack("i", struct.pack("f", LOCAL_SCORE))[0])
_ABSENT_BITS = tl.constexpr(-1)  # the float whose key is the least int32
_MINUS_INFINITY_KEY = tl.constexpr(-0x7F800001)


@triton.jit
def _open_rows(
    scores_ptr,
    n_valid_ptr,
    out_ptr,
    sizes,
    strides,
    forcing,
    lane_bits,
    THREADS: tl.constexpr,
):
    """This program's rows, one for each `2 ** lane_bits` threads: their scores and output, and which exist."""
    num_heads, num_blocks, num_queries = sizes
    stride_head, stride_block, stride_query, stride_out_query, stride_out_head = strides
    init_blocks, local_blocks, unranked = forcing
    # The last queries of a prefill have the most blocks, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head = (program % num_heads).to(tl.int64)
    query = program // num_heads * (THREADS >> lane_bits) + (tl.arange(0, THREADS) >> lane_bits)
    exists = query < num_queries
    n_valid = tl.maximum(tl.load(n_valid_ptr + query, mask=exists, other=0), 0)
    count = tl.minimum(n_valid, num_blocks)
    first_local = tl.where(n_valid <= unranked, 0, tl.minimum(tl.maximum(n_valid - local_blocks, 0), count))
    scores_ptr = scores_ptr.to(tl.pointer_type(tl.int32)) + head * stride_head + query.to(tl.int64) * stride_query
    out_ptr += head * stride_out_head + query.to(tl.int64) * stride_out_query
    return (scores_ptr, stride_block, count, first_local, init_blocks), out_ptr, exists


@triton.jit
def _load_bits(rows, first, SPAN: tl.constexpr, HAS_INIT: tl.constexpr):
    """The bits of the effective scores of `SPAN` blocks from `first`, `[threads, SPAN]`. Forced ones are not read."""
    scores_ptr, stride_block, count, first_local, init_blocks = rows
    block = tl.arange(0, SPAN)[None, :]
    scored = block < (first_local - first)[:, None]
    forced = tl.where(block < (count - first)[:, None], _LOCAL_BITS, _ABSENT_BITS)
    if HAS_INIT:
        forced = tl.where(scored, _INIT_BITS, forced)
        scored &= block >= (init_blocks - first)[:, None]
    return tl.load((scores_ptr + first * stride_block)[:, None] + block * stride_block, mask=scored, other=forced)


@triton.jit
def _compare(keys, threshold, count, may_drop):
    """Bit masks of the blocks above the threshold, of those among the first `count` at it, and of those at −inf."""
    above = pack_bits(keys > threshold[:, None])
    tied = pack_bits(keys == threshold[:, None]) & low_bits(count, above.dtype)
    dropped = tl.zeros_like(above)
    if may_drop:
        dropped = pack_bits(keys == _MINUS_INFINITY_KEY)
    return above, tied, dropped


@triton.jit
def _sum_lanes(values, lane_bits):
    """Within each row's threads: the sum over the earlier ones, and over all."""
    thread = tl.arange(0, values.shape[0])
    earlier, total = tl.zeros_like(values), values
    for bit in range(lane_bits):
        theirs = tl.gather(total, thread ^ (1 << bit), 0)
        earlier += theirs * (thread >> bit & 1)
        total += theirs
    return earlier, total


@triton.jit(do_not_specialize=(*_VARYING, "lane_bits"))
def m3_select_general(
    scores_ptr,
    n_valid_ptr,
    out_ptr,
    num_heads,
    num_blocks,
    num_queries,
    stride_head,
    stride_block,
    stride_query,
    stride_out_query,
    stride_out_head,
    init_blocks,
    local_blocks,
    unranked,
    HAS_INIT: tl.constexpr,
    THREADS: tl.constexpr,
    lane_bits,
):
    """Any width: streams the scores twice. `2 ** lane_bits` threads share a row, and take its chunks in turn."""
    sizes = num_heads, num_blocks, num_queries
    strides = stride_head, stride_block.to(tl.int64), stride_query, stride_out_query, stride_out_head
    rows, out_ptr, exists = _open_rows(
        scores_ptr, n_valid_ptr, out_ptr, sizes, strides, (init_blocks, local_blocks, unranked), lane_bits, THREADS
    )
    count = rows[2]
    longest = tl.max(count)
    lane = tl.arange(0, THREADS) & ((1 << lane_bits) - 1)
    step = CHUNK << lane_bits

    # Both loops load a step ahead, so that memory latency hides behind the arithmetic.
    opening = _load_bits(rows, lane * CHUNK, CHUNK, HAS_INIT)
    ahead = _load_bits(rows, lane * CHUNK + step, CHUNK, HAS_INIT)
    best = top_chunk(sort_keys(opening))
    for start in range(step, longest, step):
        keys = sort_keys(ahead)
        ahead = _load_bits(rows, lane * CHUNK + start + step, CHUNK, HAS_INIT)
        best = merge_chunks(best, top_chunk(keys))
    best = merge_lanes(best, lane_bits)
    threshold = best[CHUNK - 1]
    may_drop = tl.min(threshold) <= _MINUS_INFINITY_KEY
    places = tl.zeros_like(count)
    for i in tl.static_range(CHUNK):
        places += (best[i] == threshold).to(tl.int32)

    written = tl.zeros_like(count)
    ahead = opening
    for start in range(0, longest, step):
        first = lane * CHUNK + start
        keys = sort_keys(ahead)
        ahead = _load_bits(rows, first + step, CHUNK, HAS_INIT)
        above, tied, dropped = _compare(keys, threshold, count - first, may_drop)
        earlier_ties, ties = _sum_lanes(popcount(tied), lane_bits)
        taken = (above | keep_lowest(tied, places - earlier_ties)) & ~dropped
        places -= ties
        num_taken = popcount(taken)
        earlier, total = _sum_lanes(num_taken, lane_bits)
        for nth in range(tl.max(num_taken)):
            tl.store(out_ptr + written + earlier + nth, first + lowest_bit(taken), mask=taken != 0)
            taken &= taken - 1
        written += total
    for slot in range(tl.min(tl.where(exists, written, CHUNK)), CHUNK):
        tl.store(out_ptr + slot, -1, mask=exists & (lane == 0) & (slot >= written))


@triton.jit
def _select_in_registers(rows, WIDTH: tl.constexpr, HAS_INIT: tl.constexpr):
    """The ids selected among the first `WIDTH` blocks, as a chunk. Masks cover 64 blocks, so 128 take two."""
    count = rows[2]
    keys = sort_keys(_load_bits(rows, tl.zeros_like(count), WIDTH, HAS_INIT))
    threshold = top_chunk(keys)[CHUNK - 1]
    may_drop = tl.min(threshold) <= _MINUS_INFINITY_KEY
    if WIDTH == 128:
        keys, high_keys = tl.split(tl.permute(tl.reshape(keys, (keys.shape[0], 2, 64)), (0, 2, 1)))
    above, tied, dropped = _compare(keys, threshold, count, may_drop)
    places = CHUNK - popcount(above)
    high = tl.zeros_like(above)
    if WIDTH == 128:
        high_above, high_tied, high_dropped = _compare(high_keys, threshold, count - 64, may_drop)
        places -= popcount(high_above)
        high = (high_above | keep_lowest(high_tied, places - popcount(tied))) & ~high_dropped
    low = (above | keep_lowest(tied, places)) & ~dropped
    ids = ()
    for _ in tl.static_range(CHUNK):
        in_high = (low == 0) & (high != 0)
        ids += (tl.maximum(lowest_bit(tl.where(in_high, high, low)) + tl.where(in_high, 64, 0), -1),)
        high = tl.where(in_high, high & (high - 1), high)
        low &= low - 1
    return ids


@triton.jit(do_not_specialize=_VARYING)
def m3_select_narrow(
    scores_ptr,
    n_valid_ptr,
    out_ptr,
    num_heads,
    num_blocks,
    num_queries,
    stride_head,
    stride_block,
    stride_query,
    stride_out_query,
    stride_out_head,
    init_blocks,
    local_blocks,
    unranked,
    HAS_INIT: tl.constexpr,
    THREADS: tl.constexpr,
):
    """At most 128 blocks: reads each score once, keeps the row in registers and stores whole rows of ids."""
    sizes = num_heads, num_blocks, num_queries
    strides = stride_head, stride_block.to(tl.int64), stride_query, stride_out_query, stride_out_head
    rows, out_ptr, exists = _open_rows(
        scores_ptr, n_valid_ptr, out_ptr, sizes, strides, (init_blocks, local_blocks, unranked), 0, THREADS
    )
    longest = tl.max(rows[2])
    if longest <= 32:
        ids = _select_in_registers(rows, 32, HAS_INIT)
    elif longest <= 64:
        ids = _select_in_registers(rows, 64, HAS_INIT)
    else:
        ids = _select_in_registers(rows, 128, HAS_INIT)
    tl.store(out_ptr[:, None] + tl.arange(0, CHUNK)[None, :], stack_chunk(ids), mask=exists[:, None])


def choose_lane_bits(num_rows: int, num_blocks: int) -> int:
    """Threads to a row in the general kernel, as a power of two: one for each chunk, or enough to fill the card."""
    bits = 0
    while bits < _MAX_LANE_BITS and CHUNK.value << bits < num_blocks and num_rows << bits <= _FULL_CARD_THREADS:
        bits += 1
    return bits


@operator("selector")
def select_blocks(
    scores: torch.Tensor,
    n_valid: torch.Tensor,
    *,
    topk: int = TOPK,
    init_blocks: int = 0,
    local_blocks: int = 1,
    short_rows: bool = True,
    head_major: bool = False,
    specialised: bool = True,
) -> torch.Tensor:
    """Select blocks from float32 `scores[heads, blocks, queries]` of any strides; returns int32 `[queries, heads, 16]`.

    The candidates of query `t` are its first `n_valid[t]` blocks; other scores are never read. The last
    `local_blocks` of them score 1e29, and of the rest the first `init_blocks` score 1e30. The best 16 are kept, the
    lower id winning a tie, and those that score −inf are dropped. Ids come in ascending order, padded with −1. Scores
    rank by their bits: NaN beats +inf, −0.0 is under +0.0, and a NaN with its sign bit set is under −inf.
    With `short_rows=False`, a query of at most 16 blocks gets them all, and its scores are not read.

    With `head_major`, the result is a view of contiguous `[heads, queries, 16]` storage. `specialised=False` keeps
    a large batch of at most 128 blocks on the general kernel; the result is the same.
    """
    check_tensor("scores", scores, ("heads", "blocks", "queries"), FLOAT32)
    num_heads, num_blocks, num_queries = scores.shape
    check_tensor("n_valid", n_valid, (num_queries,), INT32, dense_axes=1)
    check_range("blocks in scores", num_blocks, 0, MAX_BLOCKS)
    check_range("init_blocks", init_blocks, 0)
    check_range("local_blocks", local_blocks, 0)
    if topk != TOPK:
        raise ValueError(f"topk: expected {TOPK}, got {topk}")

    out_strides = (TOPK, TOPK * num_queries) if head_major else (TOPK * num_heads, TOPK)
    out = torch.empty_strided(
        (num_queries, num_heads, TOPK), (*out_strides, 1), dtype=torch.int32, device=scores.device
    )
    if tracing() or out.numel() == 0:
        return out
    strides = (*scores.stride(), *out_strides)
    threads = target_card().lanes
    forcing = (init_blocks, local_blocks, 0 if short_rows else TOPK, init_blocks > 0)
    arguments = (scores, n_valid, out, *scores.shape, *strides, *forcing, threads)
    num_rows = num_queries * num_heads
    narrow = specialised and num_blocks <= MAX_NARROW_BLOCKS and num_rows >= _FEW_ROWS
    lane_bits = 0 if narrow else choose_lane_bits(num_rows, num_blocks)
    programs = cdiv(num_queries << lane_bits, threads) * num_heads
    if specialised:
        launch(m3_select_narrow, (programs if narrow else 0,), *arguments, num_warps=1)
    launch(m3_select_general, (0 if narrow else programs,), *arguments, lane_bits, num_warps=1)
    return out
