"""The half of prefill that does not depend on the state, for all chunks of 32 tokens at once.

With G the running sum of log decays inside a chunk, and q and k normalised:

    L[i, j] = beta_i * sum_d k_i[d] k_j[d] exp(G_i[d] - G_j[d])      for j < i
    P[i, j] =          sum_d q_i[d] k_j[d] exp(G_i[d] - G_j[d])      for j <= i
    T = (I + L)^-1 diag(beta)

A chunk leaves three `factors`, W = -T (K exp G), Q exp G and K exp(G_last - G); two `mixes`, T and P; and its whole
decay, exp G_last. Rows past the end of a request have k = g = beta = 0, which leaves the state alone.

Two tokens i > j meet at one level: the highest bit in which i and j differ. The levels order both the inversion and,
where the decay is too steep for a shortcut, the products. The helpers serve `chunks_hopper.py` too, so they take the
matrix product as an argument.
"""

import triton
import triton.language as tl

from profile_run.kernels.kda.gates import LOG2_E, inverse_length, log2_decay, sigmoid
from profile_run.kernels.ragged import locate_tile

CHUNK = tl.constexpr(32)
VARYING = ["num_requests", "num_chunks"]
_LEVELS = tl.constexpr(5)
# BF16 and float32 hold 2 to this power, and to its negative. Half a chunk at a lower bound of -5 stays within it.
_MAX_EXPONENT = tl.constexpr(116.0)


@triton.jit
def chunk_decay(logits, dt_bias, a_log, live, LOWER_BOUND: tl.constexpr):
    """The base-2 logarithm of each token's decay. Rounding it to FP16 changes it less than BF16 changed its logit."""
    g = log2_decay(logits, dt_bias, a_log, live, LOWER_BOUND)
    if LOWER_BOUND is None or LOWER_BOUND < -256:
        g = tl.maximum(g, -256.0)  # zero either way, but FP16 would overflow
    return g.to(tl.float16)


@triton.jit
def _sum_over(tokens, g, DOT: tl.constexpr):
    """Row i is the sum of g over the tokens marked in row i. Unlike a difference of running sums, it cannot cancel."""
    return DOT(tokens.to(tl.float16), g, None)


@triton.jit
def decayed_factors(q, k, g, i, j, decays_ptr, DOT: tl.constexpr):
    """K exp G, Q exp G and K exp(G_last - G). The whole decay goes to the row `decays_ptr`."""
    so_far, to_come = tl.exp2(_sum_over(j <= i, g, DOT)), tl.exp2(_sum_over(j > i, g, DOT))
    tl.store(decays_ptr + 0 * i, so_far, mask=i == CHUNK - 1)
    return (k * so_far).to(tl.bfloat16), (q * so_far).to(tl.bfloat16), (k * to_come).to(tl.bfloat16)


@triton.jit
def _add_scaled(q, k, row_scale, column_scale, qk, kk, DOT: tl.constexpr):
    columns = tl.permute((k * column_scale).to(tl.bfloat16), (1, 0))
    return DOT((q * row_scale).to(tl.bfloat16), columns, qk), DOT((k * row_scale).to(tl.bfloat16), columns, kk)


@triton.jit
def add_products(q, k, g, i, j, qk, kk, LOWER_BOUND: tl.constexpr, DOT: tl.constexpr):
    """Add these channels' terms of P, and of L without beta. Above the diagonal the sums may be infinite or NaN."""
    from_middle = _sum_over(tl.where(j <= i, 1.0, 0.0) - tl.where(j < CHUNK // 2, 1.0, 0.0), g, DOT)
    if LOWER_BOUND is not None and -LOWER_BOUND * LOG2_E * (CHUNK // 2) <= _MAX_EXPONENT:
        in_range: tl.constexpr = True
    else:
        in_range = tl.max(tl.max(tl.abs(from_middle), 1), 0) <= _MAX_EXPONENT
    if in_range:
        qk, kk = _add_scaled(q, k, tl.exp2(from_middle), tl.exp2(-from_middle), qk, kk, DOT)
    else:
        # Split each decay at the boundary where its two tokens meet, so that no exponent is positive.
        qk += tl.where(i == j, tl.sum(q * k, 1)[:, None], 0.0)
        for level in range(_LEVELS):
            boundary = ((i >> level) | 1) << level
            scale = tl.exp2(_sum_over((j <= i) != (j < boundary), g, DOT))
            level_qk, level_kk = _add_scaled(q, k, scale, scale, qk, kk, DOT)
            meet = (i ^ j) >> level == 1
            qk, kk = tl.where(meet, level_qk, qk), tl.where(meet, level_kk, kk)
    return qk, kk


@triton.jit
def finish_mixes(qk, kk, beta_i, beta_j, i, j, DOT: tl.constexpr):
    """T and P. The inverse is built by block substitution: its parts lie in [-1, 1], which powers of L do not."""
    lower = tl.where(j < i, kk * sigmoid(beta_i.to(tl.float32)), 0.0)
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)).to(tl.float16)
    lower = lower.to(tl.float16)
    for level in tl.static_range(1, _LEVELS):
        between = tl.where((i ^ j) >> level == 1, DOT(inverse, lower, None), 0.0).to(tl.float16)
        inverse -= DOT(between, inverse, None).to(tl.float16)
    solve = inverse.to(tl.float32) * sigmoid(beta_j.to(tl.float32))
    return solve.to(tl.bfloat16), tl.where(j <= i, qk, 0.0).to(tl.bfloat16)


@triton.jit
def locate_chunk(cu_seqlens_ptr, num_requests, num_chunks, lanes, HEADS: tl.constexpr):
    """This program's head, first token, tokens left in the request, and record in the scratch tensors."""
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    _, first_token, num_tokens, first_row = locate_tile(cu_seqlens_ptr, num_requests, chunk, lanes, CHUNK)
    return head, (first_token + first_row).to(tl.int64), num_tokens - first_row, head.to(tl.int64) * num_chunks + chunk


@triton.jit
def _dot(a, b, addend):
    return tl.dot(a, b, addend)


@triton.jit
def _load_normalised(pointers, mask):
    x = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return x * inverse_length(tl.sum(x * x, 1))[:, None]


@triton.jit(do_not_specialize=VARYING)
def kda_prepare_chunks(
    q_ptr,
    k_ptr,
    f_ptr,
    beta_ptr,
    a_log_ptr,
    dt_bias_ptr,
    cu_seqlens_ptr,
    factors_ptr,
    mixes_ptr,
    decays_ptr,
    num_requests,
    num_chunks,
    stride_q,
    stride_k,
    stride_f,
    stride_beta,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
):
    head, start, count, record = locate_chunk(cu_seqlens_ptr, num_requests, num_chunks, tl.arange(0, 64), HEADS)
    if count <= 0:
        return
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    channel = tl.arange(0, DIM)
    column = head * DIM + channel[None, :]
    logits = tl.load(f_ptr + (start + i) * stride_f + column, mask=i < count, other=0.0)
    beta = tl.load(beta_ptr + (start + i) * stride_beta + head, mask=i < count, other=-float("inf"))
    q = _load_normalised(q_ptr + (start + i) * stride_q + column, i < count) * DIM**-0.5
    k = _load_normalised(k_ptr + (start + i) * stride_k + column, i < count)
    g = chunk_decay(logits, tl.load(dt_bias_ptr + column), tl.load(a_log_ptr + head), i < count, LOWER_BOUND)

    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    qk, kk = add_products(q, k, g, i, j, zeros, zeros, LOWER_BOUND, _dot)
    solve, scores = finish_mixes(qk, kk, beta, tl.trans(beta), i, j, _dot)
    mixes_ptr += record * (2 * CHUNK * CHUNK) + i * CHUNK + j
    tl.store(mixes_ptr, solve)
    tl.store(mixes_ptr + CHUNK * CHUNK, scores)
    k_so_far, q_so_far, k_to_come = decayed_factors(q, k, g, i, j, decays_ptr + record * DIM + channel[None, :], _dot)
    factors_ptr += record * (3 * CHUNK * DIM) + i * DIM + channel[None, :]
    tl.store(factors_ptr, -tl.dot(solve, k_so_far))
    tl.store(factors_ptr + CHUNK * DIM, q_so_far)
    tl.store(factors_ptr + 2 * CHUNK * DIM, k_to_come)
