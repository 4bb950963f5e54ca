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
def load_inputs(projected, strides, weights, channel, SHAPE: tl.constexpr):
    """The rows of q, k, v, f, gate and beta for this program's request and head, and the head's weights."""
    request, head = tl.program_id(0) // SHAPE.heads, tl.program_id(0) % SHAPE.heads
    column = head * SHAPE.dim + channel
    WIDTH: tl.constexpr = SHAPE.heads * SHAPE.dim
    x, taps = (), ()
    for part in tl.static_range(6):
        first = projected[part] + request.to(tl.int64) * SHAPE.tokens * strides[part]
        x += (load_rows(first + (head if part == 5 else column), strides[part], SHAPE.tokens, True),)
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
            drafted += (
                load_rows(
                    inputs_ptr + (slot * SHAPE.drafts * 3 + part) * WIDTH + column, 3 * WIDTH, SHAPE.drafts, continues
                ),
            )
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
def token_vectors(inputs, windows, TOKEN: tl.constexpr, SHAPE: tl.constexpr):
    """The token's decay, normalised k and q, v, and beta."""
    x, taps, a_log, dt_bias, _ = inputs
    q, k, v = (
        convolve(windows[0], taps[0], TOKEN),
        convolve(windows[1], taps[1], TOKEN),
        convolve(windows[2], taps[2], TOKEN),
    )
    q_scale, k_scale = inverse_length(tl.sum(q * q, 0)) * SHAPE.dim**-0.5, inverse_length(tl.sum(k * k, 0))
    decay = tl.exp2(log2_decay(x[3][TOKEN], dt_bias, a_log, True, SHAPE.lower_bound))
    return decay, k * k_scale, q * q_scale, v, sigmoid(x[5][TOKEN])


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
def store_token(
    out_ptr, inputs, o, update, eps, drafts, slot, channel, exists, TOKEN: tl.constexpr, SHAPE: tl.constexpr
):
    """Write the token's output and, for a draft, its record."""
    request, head = tl.program_id(0) // SHAPE.heads, tl.program_id(0) % SHAPE.heads
    out_ptr += ((request.to(tl.int64) * SHAPE.tokens + TOKEN) * SHAPE.heads + head) * SHAPE.dim
    tl.store(out_ptr + channel, gated_norm(o, inputs[0][4][TOKEN], inputs[4], eps))
    if TOKEN > 0:
        for i in tl.static_range(3):
            tl.store(
                locate_updates(drafts, slot, SHAPE) + (3 * (TOKEN - 1) + i) * SHAPE.dim + channel,
                update[i],
                mask=exists,
            )
