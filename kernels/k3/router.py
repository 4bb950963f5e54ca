"""The router's choice: the top experts by sigmoid score plus bias, weighted by their scores without it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.bits import sort_keys
from profile_run.kernels.checks import FLOAT32, check_range, check_tensor
from profile_run.kernels.operator import launch, operator, tracing

MAX_EXPERTS, MAX_CHOICES = 2048, 32


class Routing(NamedTuple):
    experts: torch.Tensor  # int32 [tokens, choices]
    weights: torch.Tensor  # float32 [tokens, choices]


@triton.jit
def k3_choose_experts(
    logits_ptr,
    bias_ptr,
    experts_ptr,
    weights_ptr,
    scale,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    RENORMALIZE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * EXPERTS
    expert, choice = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, triton.next_power_of_2(CHOICES))
    biased = tl.sigmoid(tl.load(logits_ptr + expert, mask=expert < EXPERTS, other=0.0))
    biased += tl.load(bias_ptr + expert, mask=expert < EXPERTS, other=0.0)
    # A warp finds the maximum of integers in one instruction, and among them NaN is just a value.
    bits = biased.to(tl.int32, bitcast=True)
    TAKEN: tl.constexpr = -(2**31)
    rank = tl.where(expert < EXPERTS, tl.maximum(sort_keys(bits), TAKEN + 1), TAKEN)
    chosen = tl.zeros_like(choice)
    for i in range(CHOICES):
        best = tl.min(tl.where(rank == tl.max(rank), expert, EXPERTS))
        chosen, rank = tl.where(choice == i, best, chosen), tl.where(expert == best, TAKEN, rank)
    weights = tl.where(choice < CHOICES, tl.sigmoid(tl.load(logits_ptr + chosen)), 0.0)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(experts_ptr + token * CHOICES + choice, chosen, mask=choice < CHOICES)
    tl.store(weights_ptr + token * CHOICES + choice, weights * scale, mask=choice < CHOICES)


@operator("choose_experts")
def choose_experts(
    logits: torch.Tensor, bias: torch.Tensor, num_choices: int, *, renormalize: bool = True, scale: float = 1.0
) -> Routing:
    """Route float32 `logits[tokens, experts]`, best choice first. Of equal scores the lower expert wins.

    With `renormalize` and more than one choice, a token's weights sum to `scale`.
    """
    check_tensor("logits", logits, ("tokens", "experts"), FLOAT32, dense_axes=2)
    num_tokens, num_experts = logits.shape
    check_range("experts", num_experts, 1, MAX_EXPERTS)
    check_range("num_choices", num_choices, 1, min(num_experts, MAX_CHOICES))
    check_tensor("bias", bias, (num_experts,), FLOAT32, dense_axes=1)
    weights = logits.new_empty(num_tokens, num_choices)
    routing = Routing(weights.new_empty(weights.shape, dtype=torch.int32), weights)
    if not tracing():
        options = float(scale), num_experts, num_choices, renormalize and num_choices > 1
        launch(k3_choose_experts, (num_tokens,), logits, bias, *routing, *options, num_warps=1)
    return routing
