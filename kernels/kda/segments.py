"""Long requests cut into segments that run side by side, for when there are too few heads to fill the card.

The recurrence is affine in the state S that enters a segment: it leaves S M + B, and outputs R S^T + O. A request's
first segment knows its S. Each later one runs twice: from zero, which gives B and O, and from the identity with no
values, which gives M and R. `kda_join_segments` then chains the states and adds R S^T to the outputs.

The host does not know the lengths. It allows for as many cuts as the batch can have, and request `s` owns those from
`cu_seqlens[s] // length` on. A cut that its request does not reach is void.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from profile_run.kernels.kda.chunks import CHUNK
from profile_run.kernels.kda.gates import BY_REQUEST, find_slot
from profile_run.kernels.ragged import cdiv

FIRST, FROM_ZERO, FROM_IDENTITY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the kinds of run
VARYING = [*BY_REQUEST, "length"]
_MAX_SEGMENTS = 16
_START = 4  # on an H200 a run takes as long to start as this many chunks
JOIN_ROWS, _JOIN_TOKENS = tl.constexpr(64), tl.constexpr(64)


class Cuts(NamedTuple):
    length: int  # of a segment, in tokens
    number: int


def choose_cuts(num_tokens: int, num_heads: int, multiprocessors: int) -> Cuts:
    """The cuts that are quickest if the batch is one request. Shorter requests reach fewer of them.

    The last segment may be short, so that its runs take turns on the multiprocessors that the others leave free.
    """
    num_chunks = max(cdiv(num_tokens, CHUNK.value), 1)
    whole: float = cdiv(num_heads, multiprocessors) * (num_chunks + _START)  # in the time of a chunk
    plans = [(whole, num_chunks)]
    for cuts in range(1, _MAX_SEGMENTS):
        waves, busy = divmod((2 * cuts - 1) * num_heads, multiprocessors)
        turns = cdiv(2 * num_heads, multiprocessors - busy)
        for share in {1, turns}:
            length = cdiv(share * (num_chunks + _START) - _START, share * cuts + 1)
            last = num_chunks - cuts * length
            running = waves * (length + _START) + max(length + _START if busy else 0, turns * (last + _START))
            joining = 3.7 + 0.7 * cuts + (num_chunks - length) * num_heads / (2 * multiprocessors)  # mostly traffic
            if last > 0:
                plans.append((running + joining, length))
    length = min(plans)[1] * CHUNK.value
    return Cuts(length, max(num_tokens - 1, 0) // length)


@triton.jit
def _owner(cu_seqlens_ptr, num_requests, length, cut, lanes):
    request = 0
    for start in range(1, num_requests, lanes.shape[0]):
        exists = start + lanes < num_requests
        first_tokens = tl.load(cu_seqlens_ptr + start + lanes, mask=exists, other=0)
        request += tl.sum((exists & (first_tokens < (cut + 1) * length)).to(tl.int32))
    return request


@triton.jit
def locate_run(cu_seqlens_ptr, num_requests, length, run, lanes):
    """A run's request and kind, where the request and the run start, its tokens, and its place among the `ends`.

    There is a run for each request, then two for each cut, so the short ones come last. A void run has a negative
    number of tokens, and a run over a whole request has a negative place.
    """
    request, kind, cut = run, 0, (run - num_requests) // 2
    if run >= num_requests:
        request, kind = _owner(cu_seqlens_ptr, num_requests, length, cut, lanes), FROM_ZERO + (run - num_requests) % 2
    first_token = tl.load(cu_seqlens_ptr + request)
    num_tokens = tl.load(cu_seqlens_ptr + request + 1) - first_token
    cut = tl.where(kind == FIRST, first_token // length, cut)
    skipped = tl.where(kind == FIRST, 0, (cut - first_token // length + 1) * length)
    void = (kind != FIRST) & ((skipped <= 0) | (skipped >= num_tokens))
    count = tl.where(void, -1, tl.minimum(num_tokens - skipped, length))
    return request, kind, first_token, first_token + skipped, count, tl.where(num_tokens > length, 3 * cut + kind, -1)


@triton.jit
def entering_state(pool_ptr, continues, kind, row, channel):
    state = tl.load(pool_ptr, mask=continues & (kind == FIRST), other=0.0)
    return tl.where((kind == FROM_IDENTITY) & (row == channel), 1.0, state)


@triton.jit
def _cross(state, ends_ptr, cut, row, channel, STRIDE: tl.constexpr):
    """The state after the segment that follows the cut."""
    DIM: tl.constexpr = channel.shape[0]
    ends_ptr += 3 * STRIDE * cut + channel[None, :]
    carried = tl.load(ends_ptr + FROM_IDENTITY * STRIDE + channel[:, None] * DIM).to(tl.bfloat16)
    return tl.dot(state.to(tl.bfloat16), carried) + tl.load(ends_ptr + FROM_ZERO * STRIDE + row[:, None] * DIM)


@triton.jit(do_not_specialize=VARYING)
def kda_join_segments(
    out_ptr,
    reads_ptr,
    ends_ptr,
    pool_ptr,
    cu_seqlens_ptr,
    slots_ptr,
    num_requests,
    num_slots,
    length,
    stride_slot,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
):
    """The grid is blocks of value rows, cuts, and programs that share a segment's tokens."""
    WIDTH: tl.constexpr = HEADS * DIM
    head, cut = tl.program_id(0) * JOIN_ROWS // DIM, tl.program_id(1)
    request, _kind, first_token, start, count, _place = locate_run(
        cu_seqlens_ptr, num_requests, length, num_requests + 2 * cut, tl.arange(0, 64)
    )
    if count < 0:
        return
    row, channel = tl.program_id(0) % (DIM // JOIN_ROWS) * JOIN_ROWS + tl.arange(0, JOIN_ROWS), tl.arange(0, DIM)
    within = row[:, None] * DIM + channel[None, :]
    ends_ptr += head * (DIM * DIM)
    state = tl.load(ends_ptr + 3 * WIDTH * DIM * (first_token // length) + within)
    for earlier in tl.range(first_token // length, cut, num_stages=1):
        state = _cross(state, ends_ptr, earlier, row, channel, WIDTH * DIM)
    entering = tl.trans(state.to(tl.bfloat16))
    if (tl.program_id(2) == 0) & (start + count == tl.load(cu_seqlens_ptr + request + 1)):
        slot, exists, _continues = find_slot(slots_ptr, None, request, num_slots)
        pool_ptr += slot * stride_slot + head * (DIM * DIM)
        tl.store(pool_ptr + within, _cross(state, ends_ptr, cut, row, channel, WIDTH * DIM), mask=exists)
    for first in tl.range(tl.program_id(2) * _JOIN_TOKENS, count, tl.num_programs(2) * _JOIN_TOKENS, num_stages=4):
        token = first + tl.arange(0, _JOIN_TOKENS)[:, None]
        place = (start + token).to(tl.int64) * WIDTH + head * DIM
        reads = tl.load(reads_ptr + place + channel[None, :], mask=token < count, other=0.0)
        out = tl.load(out_ptr + place + row[None, :], mask=token < count, other=0.0)
        tl.store(out_ptr + place + row[None, :], out + tl.dot(reads, entering), mask=token < count)
