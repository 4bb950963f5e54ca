"""Decode and speculative verify in one kernel: convolution, norms, gates, recurrence and output norm.

A program takes one head of one request, and reads and writes its state once. It
1. applies the drafts that were accepted after the slot's last verify, from their records;
2. takes the first new token, which is certain, and writes both states back;
3. takes the remaining tokens, the drafts, and records them in place of the old ones.

A rejected draft is never applied, which is the whole rollback.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import INT32, check_tensor
from profile_run.kernels.kda.conv import check_conv_weight, load_rows
from profile_run.kernels.kda.gates import BY_REQUEST, Decay, check_activations, find_slot
from profile_run.kernels.kda.norm import OutputNorm
from profile_run.kernels.kda.pools import Pools, Requests
from profile_run.kernels.kda.step_hopper import kda_step_hopper
from profile_run.kernels.kda.tokens import (
    StepShape,
    advance_windows,
    delta_rule,
    load_history,
    load_inputs,
    locate_updates,
    record_draft,
    store_outputs,
    token_vectors,
)
from profile_run.kernels.operator import launch, operator, target_card, tracing


class Projected(NamedTuple):
    """A layer's projections, in BF16: `beta` is `[tokens, heads]`, the rest `[tokens, heads * head_dim]`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    f: torch.Tensor  # the decay's logits
    gate: torch.Tensor  # the output gate's logits
    beta: torch.Tensor

    def rows(self, first: int, count: int) -> "Projected":
        return Projected(*[tensor.narrow(0, first, count) for tensor in self])


@triton.jit(do_not_specialize=BY_REQUEST)
def kda_step(
    projected,
    strides,
    beta_ptr,
    stride_beta,
    weights,
    eps,
    out_ptr,
    conv_ptr,
    pool_ptr,
    drafts,
    slots_ptr,
    has_state_ptr,
    num_slots,
    stride_conv,
    stride_pool,
    SHAPE: tl.constexpr,
):
    DIM: tl.constexpr = SHAPE.dim
    TOKENS: tl.constexpr = SHAPE.tokens
    request, head = tl.program_id(0) // SHAPE.heads, tl.program_id(0) % SHAPE.heads
    slot, exists, continues = find_slot(slots_ptr, has_state_ptr, request, num_slots)
    channel = tl.arange(0, DIM)
    column = head * DIM + channel
    conv_ptr += slot * stride_conv
    pool_ptr += slot * stride_pool + column[:, None] * DIM + channel[None, :]
    history = load_history(conv_ptr, drafts, slot, column, continues, SHAPE)
    state = tl.load(pool_ptr, mask=continues, other=0.0)
    if SHAPE.drafts > 0:
        for draft in range(history[2]):
            record = load_rows(locate_updates(drafts, slot, SHAPE) + 3 * draft * DIM + channel, DIM, 3, True)
            state = state * record[0][None, :] + record[2][:, None] * record[1][None, :]
    if TOKENS == 0:
        advance_windows(history, (), conv_ptr, drafts, slot, column, exists, SHAPE)
        tl.store(pool_ptr, state, mask=exists)
    else:
        inputs = load_inputs(projected, strides, beta_ptr, stride_beta, weights, channel, SHAPE)
        windows = advance_windows(history, inputs[0], conv_ptr, drafts, slot, column, exists, SHAPE)
        vectors, outputs = token_vectors(inputs, windows, SHAPE)[0], ()
        for t in tl.static_range(TOKENS):
            decay, k, q, v, beta = vectors[t]
            state, u = delta_rule(state, decay, k, v, beta)
            if t == 0:
                tl.store(pool_ptr, state, mask=exists)
            else:
                record_draft((decay, k, u), drafts, slot, channel, exists, t - 1, SHAPE)
            outputs += (tl.sum(state * q[None, :], 1),)  # type: ignore[assignment]
        store_outputs(out_ptr, inputs, outputs, eps, channel, SHAPE)


def _launch(
    inputs: tuple[object, ...],
    pools: Pools,
    requests: tuple[torch.Tensor, torch.Tensor | None],
    tokens: int,
    lower_bound: float | None,
) -> None:
    conv, recurrent, drafts = pools
    num_slots, num_heads, head_dim, _ = recurrent.shape
    shape = StepShape(num_heads, head_dim, pools.max_drafts, tokens, lower_bound)
    state = conv, recurrent, drafts and tuple(drafts), *requests, num_slots, conv.stride(0), recurrent.stride(0)
    grid = (requests[0].shape[0] * num_heads,)
    if tokens and head_dim == 128 and target_card().gluon:
        launch(kda_step_hopper, grid, *inputs, *state, shape, maxnreg=168, launch_pdl=True)  # three programs fit
    else:
        launch(kda_step, grid, *inputs, *state, shape)


@operator("fused_step", writes=("pools",))
def fused_step(
    projected: Projected, conv_weight: torch.Tensor, decay: Decay, norm: OutputNorm, pools: Pools, requests: Requests
) -> torch.Tensor:
    """Everything between a layer's input and output projections; returns BF16 `[tokens, heads * head_dim]`.

    Each request has the same number of rows. One row is decode. More is verify: the outputs equal those of as many
    decode steps, the pools advance by the first row alone, and `pools.accept` then says how many of the others count.
    """
    q, k, v, f, gate, beta = projected
    _, num_heads, head_dim = pools.check()
    check_activations(("tokens", num_heads * head_dim), q=q)
    num_tokens, width = q.shape
    check_activations((num_tokens, width), k=k, v=v, f=f, gate=gate)
    check_activations((num_tokens, num_heads), beta=beta)
    check_conv_weight(conv_weight, width)
    decay.check(num_heads, head_dim)
    norm.check(head_dim)
    num_requests = requests.check()
    out = q.new_empty(num_tokens, width)
    if tracing() or num_tokens == num_requests == 0:
        return out
    tokens = num_tokens // max(num_requests, 1)
    if tokens * num_requests != num_tokens or not 1 <= tokens <= 1 + pools.max_drafts:
        raise ValueError(
            f"q: expected the same number of rows, from 1 to {1 + pools.max_drafts} with these pools, "
            f"for each of {num_requests} requests, got {num_tokens} rows"
        )
    wide, weights = (q, k, v, f, gate), (conv_weight, decay.a_log, decay.dt_bias, norm.weight)
    inputs = wide, tuple(each.stride(0) for each in wide), beta, beta.stride(0), weights, norm.eps, out
    _launch(inputs, pools, requests, tokens, decay.lower_bound)
    return out


@operator("commit_drafts", writes=("pools",))
def commit_drafts(pools: Pools, slots: torch.Tensor) -> None:
    """Apply the slots' accepted drafts to the conv and recurrent pools now, for whatever reads those directly."""
    pools.check()
    check_tensor("slots", slots, ("requests",), INT32, dense_axes=1)
    if pools.drafts and not tracing():
        _launch((None,) * 7, pools, (slots, None), 0, None)
