"""The sequential half of prefill. A program carries some value rows of one head's state through a run of chunks:

    U = T (V - (K exp G) S^T)        O = (Q exp G) S^T + P U        S <- S exp G_last + U^T (K exp(G_last - G))

Everything is computed transposed, so that the state is the operand that stays in registers.
"""

import triton
import triton.language as tl

from profile_run.kernels.kda.chunks import CHUNK
from profile_run.kernels.kda.gates import find_slot
from profile_run.kernels.kda.segments import FROM_IDENTITY, VARYING, entering_state, locate_run
from profile_run.kernels.ragged import first_tile

ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=[*VARYING, "num_chunks"])
def kda_scan(
    factors_ptr,
    mixes_ptr,
    decays_ptr,
    v_ptr,
    num_chunks,
    stride_v,
    has_state_ptr,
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
    WIDTH: tl.constexpr = HEADS * DIM
    run, first_row = tl.program_id(0) // (WIDTH // ROWS), tl.program_id(0) % (WIDTH // ROWS) * ROWS
    request, kind, first_token, start, count, place = locate_run(
        cu_seqlens_ptr, num_requests, length, run, tl.arange(0, 64)
    )
    if count < 0:
        return
    slot, exists, continues = find_slot(slots_ptr, has_state_ptr, request, num_slots)
    row = first_row + tl.arange(0, ROWS)[:, None]
    channel, token = tl.arange(0, DIM)[None, :], tl.arange(0, CHUNK)
    pool_ptr += slot * stride_slot + row * DIM + channel
    state = entering_state(pool_ptr, continues, kind, row % DIM, channel)

    first_chunk = first_tile(first_token, request, CHUNK) + (start - first_token) // CHUNK
    record = (first_row // DIM).to(tl.int64) * num_chunks + first_chunk
    for chunk in range(tl.cdiv(count, CHUNK)):
        factors = factors_ptr + (record + chunk) * (3 * CHUNK * DIM) + token[:, None] * DIM + channel
        mixes = mixes_ptr + (record + chunk) * (2 * CHUNK * CHUNK) + token[None, :] * CHUNK + token[:, None]
        position = chunk * CHUNK + token[None, :]
        live, position = position < count, (start + position).to(tl.int64)
        v = tl.load(v_ptr + position * stride_v + row, mask=live & (kind != FROM_IDENTITY), other=0.0)
        rounded = state.to(tl.bfloat16)
        unforeseen = v - tl.dot(rounded, tl.trans(tl.load(factors)))
        u = tl.dot(unforeseen.to(tl.bfloat16), tl.load(mixes)).to(tl.bfloat16)
        out = tl.dot(u, tl.load(mixes + CHUNK * CHUNK), tl.dot(rounded, tl.trans(tl.load(factors + CHUNK * DIM))))
        decay = tl.load(decays_ptr + (record + chunk) * DIM + channel)
        state = tl.dot(u, tl.load(factors + 2 * CHUNK * DIM), state * decay)
        tl.store(out_ptr + position * WIDTH + row, out, mask=live & (kind != FROM_IDENTITY))
        tl.store(reads_ptr + position * WIDTH + row, out, mask=live & (kind == FROM_IDENTITY))
    tl.store(pool_ptr, state, mask=exists & (place < 0))
    tl.store(ends_ptr + (place * WIDTH + row) * DIM + channel, state, mask=place >= 0)
