"""The sequential half of prefill. A program carries some value rows of one head's state through a request's chunks:

    U = T V + W S^T        O = (Q exp G) S^T + P U        S <- S exp G_last + U^T (K exp(G_last - G))

Everything is computed transposed, so that the state is the operand that stays in registers.
"""

import triton
import triton.language as tl

from profile_run.kernels.kda.chunks import CHUNK
from profile_run.kernels.kda.gates import find_slot
from profile_run.kernels.ragged import first_tile

VARYING = ["num_slots", "num_chunks"]


@triton.jit
def locate_rows(cu_seqlens_ptr, num_chunks, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr):
    """This program's request, first row among all heads' values, first token, token count and first chunk record."""
    PROGRAMS: tl.constexpr = HEADS * DIM // ROWS
    request, first_row = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS * ROWS
    first_token = tl.load(cu_seqlens_ptr + request)
    num_tokens = tl.load(cu_seqlens_ptr + request + 1) - first_token
    record = (first_row // DIM).to(tl.int64) * num_chunks + first_tile(first_token, request, CHUNK)
    return request, first_row, first_token.to(tl.int64), num_tokens, record


@triton.jit(do_not_specialize=VARYING)
def kda_scan(
    factors_ptr,
    mixes_ptr,
    decays_ptr,
    v_ptr,
    out_ptr,
    pool_ptr,
    cu_seqlens_ptr,
    slots_ptr,
    has_state_ptr,
    num_slots,
    num_chunks,
    stride_v,
    stride_out,
    stride_slot,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
):
    request, first_row, first_token, num_tokens, record = locate_rows(cu_seqlens_ptr, num_chunks, HEADS, DIM, ROWS)
    slot, exists, continues = find_slot(slots_ptr, has_state_ptr, request, num_slots)
    row = first_row + tl.arange(0, ROWS)[:, None]
    channel, token = tl.arange(0, DIM), tl.arange(0, CHUNK)
    pool_ptr += slot * stride_slot + row * DIM + channel[None, :]
    state = tl.load(pool_ptr, mask=continues, other=0.0)

    factor = token[:, None] * DIM + channel[None, :]
    mix = token[None, :] * CHUNK + token[:, None]
    for chunk in range(tl.cdiv(num_tokens, CHUNK)):
        factors = factors_ptr + (record + chunk) * (3 * CHUNK * DIM) + factor
        mixes = mixes_ptr + (record + chunk) * (2 * CHUNK * CHUNK) + mix
        position = chunk * CHUNK + token[None, :]
        v = tl.load(v_ptr + (first_token + position) * stride_v + row, mask=position < num_tokens, other=0.0)
        rounded = state.to(tl.bfloat16)
        u = tl.dot(rounded, tl.trans(tl.load(factors)), tl.dot(v, tl.load(mixes))).to(tl.bfloat16)
        out = tl.dot(u, tl.load(mixes + CHUNK * CHUNK), tl.dot(rounded, tl.trans(tl.load(factors + CHUNK * DIM))))
        decay = tl.load(decays_ptr + (record + chunk) * DIM + channel)
        state = tl.dot(u, tl.load(factors + 2 * CHUNK * DIM), state * decay[None, :])
        tl.store(out_ptr + (first_token + position) * stride_out + row, out, mask=position < num_tokens)
    tl.store(pool_ptr, state, mask=exists)
