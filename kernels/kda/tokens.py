"""What both step kernels do with a head's few new tokens. A thread takes one channel of each vector."""

from typing import NamedTuple

import triton
import triton.language as tl

from profile_run.kernels.kda.conv import convolve, load_rows
from profile_run.kernels.kda.gates import gated_norm, inverse_length, log2_decay, sigmoid


class StepShape(NamedTuple):
    """What a step kernel is compiled for."""

    heads: int
    dim: int
    drafts: int  # that the pools have room for
    tokens: int  # of each request
    lower_bound: float | None


@triton.jit
def load_inputs(projected, strides, beta_ptr, stride_beta, weights, channel, SHAPE: tl.constexpr):
    """The rows of q, k, v, f, gate and beta for this program's request and head, and the head's weights."""
    request, head = tl.program_id(0) // SHAPE.heads, tl.program_id(0) % SHAPE.heads
    column = head * SHAPE.dim + channel
    WIDTH: tl.constexpr = SHAPE.heads * SHAPE.dim
    x, taps = (), ()
    token = request.to(tl.int64) * SHAPE.tokens
    for part in tl.static_range(5):
        x += (load_rows(projected[part] + token * strides[part] + column, strides[part], SHAPE.tokens, True),)
    x += (load_rows(beta_ptr + token * stride_beta + head, stride_beta, SHAPE.tokens, True),)
    conv_ptr, a_log_ptr, dt_bias_ptr, norm_ptr = weights
    for part in tl.static_range(3):
        taps += (load_rows(conv_ptr + part * WIDTH + column, 3 * WIDTH, 4, True),)
    return x, taps, tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + column), tl.load(norm_ptr + channel)


@triton.jit
def load_history(window_ptr, drafts, slot, column, continues, SHAPE: tl.constexpr):
    """The convolution's windows for q, k and v, the drafted inputs after them, and how many of those were accepted."""
    WIDTH: tl.constexpr = SHAPE.heads * SHAPE.dim
    windows, drafted, pending = (), (), 0
    for part in tl.static_range(3):
        windows += (load_rows(window_ptr + (part * WIDTH + column) * 3, 1, 3, continues),)
    if SHAPE.drafts > 0:
        inputs_ptr, _, recorded_ptr, accepted_ptr = drafts
        for part in tl.static_range(3):
            first = inputs_ptr + (slot * SHAPE.drafts * 3 + part) * WIDTH + column
            drafted += (load_rows(first, 3 * WIDTH, SHAPE.drafts, continues),)
        recorded = tl.load(recorded_ptr + slot * SHAPE.heads + tl.program_id(0) % SHAPE.heads, mask=continues, other=0)
        pending = tl.minimum(recorded, tl.load(accepted_ptr + slot, mask=continues, other=0))
    return windows, drafted, pending


@triton.jit
def advance_windows(history, x, window_ptr, drafts, slot, column, exists, SHAPE: tl.constexpr):
    """Commit the accepted drafts and the first of `x`, and record the rest. Returns the windows followed by `x`."""
    WIDTH: tl.constexpr = SHAPE.heads * SHAPE.dim
    DRAFTS: tl.constexpr = SHAPE.drafts
    TOKENS: tl.constexpr = SHAPE.tokens
    windows, drafted, pending = history
    tl.debug_barrier()  # the thread that overwrites a value is not always the only one that read it
    extended = ()
    for part in tl.static_range(3):
        window = windows[part]
        for i in tl.static_range(DRAFTS):
            taken = i < pending
            window = (
                tl.where(taken, window[1], window[0]),
                tl.where(taken, window[2], window[1]),
                tl.where(taken, drafted[part][i], window[2]),
            )
        if TOKENS > 0:
            window += x[part]
        for i in tl.static_range(3):
            tl.store(window_ptr + (part * WIDTH + column) * 3 + i, window[i + min(TOKENS, 1)], mask=exists)
        for i in tl.static_range(1, TOKENS):
            tl.store(drafts[0] + ((slot * DRAFTS + i - 1) * 3 + part) * WIDTH + column, x[part][i], mask=exists)
        extended += (window,)
    if DRAFTS > 0:
        tl.store(drafts[2] + slot * SHAPE.heads + tl.program_id(0) % SHAPE.heads, max(TOKENS - 1, 0), mask=exists)
    return extended


@triton.jit
def _sum_in_pairs(tensors):
    """Their sums along the first axis, which stays."""
    COUNT: tl.constexpr = len(tensors)
    pairs, sums = (), ()
    for i in tl.static_range(0, COUNT, 2):
        pairs += (tl.join(tensors[i], tensors[min(i + 1, COUNT - 1)]),)
    summed = (tl.sum(pairs[0], 0, keep_dims=True),) if COUNT <= 2 else _sum_in_pairs(pairs)
    for i in tl.static_range(len(pairs)):
        first, second = tl.split(summed[i])
        sums += (first, second)
    return sums


@triton.jit
def _sum_each(vectors):
    """Their sums, from one exchange among the warps instead of one for each."""
    shortened, sums = vectors if len(vectors) == 1 else _sum_in_pairs(vectors), ()
    for i in tl.static_range(len(vectors)):
        sums += (tl.sum(shortened[i], 0),)
    return sums


@triton.jit
def token_vectors(inputs, windows, SHAPE: tl.constexpr):
    """Each token's decay, normalised k and q, v, and beta; and if there are drafts, the last one's k . q."""
    x, taps, a_log, dt_bias, _ = inputs
    TOKENS: tl.constexpr = SHAPE.tokens
    raw, products, vectors = (), (), ()
    for t in tl.static_range(TOKENS):
        q, k = convolve(windows[0], taps[0], t), convolve(windows[1], taps[1], t)
        raw += ((q, k),)
        products += (q * q, k * k)
    if TOKENS > 1:
        products += (q * k,)
    sums = _sum_each(products)
    for t in tl.static_range(TOKENS):
        q_scale, k_scale = inverse_length(sums[2 * t]) * SHAPE.dim**-0.5, inverse_length(sums[2 * t + 1])
        decay = tl.exp2(log2_decay(x[3][t], dt_bias, a_log, True, SHAPE.lower_bound))
        v, beta = convolve(windows[2], taps[2], t), sigmoid(x[5][t])
        vectors += ((decay, raw[t][1] * k_scale, raw[t][0] * q_scale, v, beta),)
    return vectors, sums[len(products) - 1] * q_scale * k_scale


@triton.jit
def delta_rule(state, decay, k, v, beta):
    """The state's rows after a token, and its u."""
    state *= decay[None, :]
    u = (v - tl.sum(state * k[None, :], 1)) * beta
    return state + u[:, None] * k[None, :], u


@triton.jit
def locate_updates(drafts, slot, SHAPE: tl.constexpr):
    """This head's records: the decay, k and u of each draft."""
    return drafts[1] + (slot * SHAPE.heads + tl.program_id(0) % SHAPE.heads) * (SHAPE.drafts * 3 * SHAPE.dim)


@triton.jit
def record_draft(update, drafts, slot, channel, exists, DRAFT: tl.constexpr, SHAPE: tl.constexpr):
    record_ptr = locate_updates(drafts, slot, SHAPE) + 3 * DRAFT * SHAPE.dim + channel
    for i in tl.static_range(3):
        tl.store(record_ptr + i * SHAPE.dim, update[i], mask=exists)


@triton.jit
def store_outputs(out_ptr, inputs, outputs, eps, channel, SHAPE: tl.constexpr):
    request, head = tl.program_id(0) // SHAPE.heads, tl.program_id(0) % SHAPE.heads
    out_ptr += (request.to(tl.int64) * SHAPE.tokens * SHAPE.heads + head) * SHAPE.dim + channel
    squares = ()
    for t in tl.static_range(len(outputs)):
        squares += (outputs[t] * outputs[t],)
    sums = _sum_each(squares)
    for t in tl.static_range(len(outputs)):
        normalised = gated_norm(outputs[t], sums[t], inputs[0][4][t], inputs[4], eps)
        tl.store(out_ptr + t * (SHAPE.heads * SHAPE.dim), normalised)
