"""The half of prefill that does not depend on the state, for chunks of 32 tokens.

With G the running sum of log decays inside a chunk, and q and k normalised:

    L[i, j] = beta_i * sum_d k_i[d] k_j[d] exp(G_i[d] - G_j[d])      for j < i
    P[i, j] =          sum_d q_i[d] k_j[d] exp(G_i[d] - G_j[d])      for j <= i
    T = (I + L)^-1 diag(beta)

A chunk leaves three `factors`, K exp G, Q exp G and K exp(G_last - G); two `mixes`, T and P; and its whole decay,
exp G_last. Rows past the end of a request have k = g = beta = 0, which leaves the state alone.

To make matrix products of L and P, each half of the chunk splits its decays at its own middle M, as
exp(G_i - M) exp(M - G_j). No token is more than 8 from there, so a floor on each token's decay keeps both in range.
"""

import triton
import triton.language as tl

from profile_run.kernels.constants import LOG2_E
from profile_run.kernels.kda.gates import BY_REQUEST, inverse_length, log2_decay, sigmoid
from profile_run.kernels.ragged import locate_tile

CHUNK = tl.constexpr(32)
HALF, QUARTER = tl.constexpr(16), tl.constexpr(8)
# What is left at this floor is a 64th of BF16's rounding, and eight times it is within BF16's exponents.
_LOWEST_LOG2_DECAY = tl.constexpr(-14.0)


@triton.jit
def chunk_decay(logits, dt_bias, a_log, live, LOWER_BOUND: tl.constexpr):
    """The base-2 logarithm of each token's decay. Rounding it to FP16 changes it less than BF16 changed its logit."""
    g = log2_decay(logits, dt_bias, a_log, live, LOWER_BOUND)
    if LOWER_BOUND is None or LOWER_BOUND * LOG2_E < _LOWEST_LOG2_DECAY:
        g = tl.maximum(g, _LOWEST_LOG2_DECAY, propagate_nan=tl.PropagateNan.ALL)
    return g.to(tl.float16)


@triton.jit
def steps_from(middle, i, j):
    """The matrix whose product with g is G less its value just before the token `middle`."""
    return (tl.where(j <= i, 1.0, 0.0) - tl.where(j < middle, 1.0, 0.0)).to(tl.float16)


@triton.jit
def _products(q, k, g, i, j):
    """P, and L without beta. Above the diagonal they may be infinite or NaN."""
    exponent = tl.dot(steps_from(i // HALF * HALF + QUARTER, i, j), g)
    q_rows, k_rows = (q * tl.exp2(exponent)).to(tl.bfloat16), (k * tl.exp2(exponent)).to(tl.bfloat16)
    within = tl.trans((k * tl.exp2(-exponent)).to(tl.bfloat16))
    across = tl.trans((k * tl.exp2(-tl.dot(steps_from(HALF + QUARTER, i, j), g))).to(tl.bfloat16))
    qk = tl.where(i < HALF, tl.dot(q_rows, within), tl.dot(q_rows, across))
    return qk, tl.where(i < HALF, tl.dot(k_rows, within), tl.dot(k_rows, across))


@triton.jit
def _invert(lower, i, j):
    """(I + L)^-1, from blocks that double in size. Their entries lie in [-1, 1], which those of L's powers do not."""
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)).to(tl.float16)
    for level in tl.static_range(1, 5):
        between = tl.where((i ^ j) >> level == 1, lower, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, between).to(tl.float16), inverse).to(tl.float16)
    return inverse


@triton.jit
def _load_normalised(pointers, mask):
    x = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return x * inverse_length(tl.sum(x * x, 1))[:, None]


@triton.jit(do_not_specialize=[*BY_REQUEST, "num_chunks"])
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
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    _, first_token, num_tokens, first_row = locate_tile(cu_seqlens_ptr, num_requests, chunk, tl.arange(0, 64), CHUNK)
    if first_row >= num_tokens:
        return
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    token, live = (first_token + first_row + i).to(tl.int64), first_row + i < num_tokens
    channel = tl.arange(0, DIM)[None, :]
    column = head * DIM + channel
    logits = tl.load(f_ptr + token * stride_f + column, mask=live, other=0.0)
    beta = sigmoid(tl.load(beta_ptr + token * stride_beta + head, mask=live, other=-float("inf")).to(tl.float32))
    q = _load_normalised(q_ptr + token * stride_q + column, live) * DIM**-0.5
    k = _load_normalised(k_ptr + token * stride_k + column, live)
    g = chunk_decay(logits, tl.load(dt_bias_ptr + column), tl.load(a_log_ptr + head), live, LOWER_BOUND)

    record = head.to(tl.int64) * num_chunks + chunk
    qk, kk = _products(q, k, g, i, j)
    mixes_ptr += record * (2 * CHUNK * CHUNK) + i * CHUNK + j
    tl.store(mixes_ptr, _invert(tl.where(j < i, kk * beta, 0.0), i, j) * tl.trans(beta))
    tl.store(mixes_ptr + CHUNK * CHUNK, tl.where(j <= i, qk, 0.0))
    so_far, to_come = tl.exp2(tl.dot(steps_from(0, i, j), g)), tl.exp2(-tl.dot(steps_from(CHUNK, i, j), g))
    tl.store(decays_ptr + record * DIM + channel + 0 * i, so_far, mask=i == CHUNK - 1)
    factors_ptr += record * (3 * CHUNK * DIM) + i * DIM + channel
    tl.store(factors_ptr, k * so_far)
    tl.store(factors_ptr + CHUNK * DIM, q * so_far)
    tl.store(factors_ptr + 2 * CHUNK * DIM, k * to_come)
