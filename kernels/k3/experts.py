"""The routed experts of one rank: list each expert's pairs, two grouped GEMMs, and the weighted sum.

Every buffer is sized for the worst routing, so nothing is read back and a CUDA graph replays with any other.
"""

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import BF16, FLOAT32, INT32, check_range, check_tensor
from profile_run.kernels.k3.activation import Activation, activate_row, column_blocks
from profile_run.kernels.k3.grouped_gemm import ExpertWeights, choose_tiles, grouped_gemm
from profile_run.kernels.k3.mxfp4 import RUN, RUN_BYTES, reorder
from profile_run.kernels.k3.router import MAX_CHOICES, MAX_EXPERTS, Routing
from profile_run.kernels.operator import launch, operator, substage, target_card, tracing
from profile_run.kernels.ragged import cdiv

_SUM_BLOCK = tl.constexpr(512)


@triton.jit
def _local_experts(experts_ptr, first_expert, EXPERTS: tl.constexpr, CHOICES: tl.constexpr):
    """The pairs of this program's token, their experts counted from this rank's first, and which of those it has."""
    choice = tl.arange(0, triton.next_power_of_2(CHOICES))
    pair = tl.program_id(0) * CHOICES + choice
    expert = tl.load(experts_ptr + pair, mask=choice < CHOICES, other=-1) - first_expert
    return pair, expert, (expert >= 0) & (expert < EXPERTS)


@triton.jit
def k3_clear_counts(counts_ptr, EXPERTS: tl.constexpr):
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tl.store(counts_ptr + expert, 0, mask=expert < EXPERTS)


@triton.jit(do_not_specialize=["first_expert"])
def k3_list_pairs(
    experts_ptr,
    counts_ptr,
    lists_ptr,
    x_ptr,
    reordered_ptr,
    first_expert,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    pair, expert, local = _local_experts(experts_ptr, first_expert, EXPERTS, CHOICES)
    if reordered_ptr is not None:
        column = tl.arange(0, triton.next_power_of_2(WIDTH))
        row = tl.program_id(0).to(tl.int64) * WIDTH + column
        tl.store(reordered_ptr + row, reorder(tl.load(x_ptr + row, mask=column < WIDTH)), mask=column < WIDTH)
    # The order of a list varies from run to run, but no result depends on it.
    place = tl.atomic_add(counts_ptr + expert, 1, mask=local, sem="relaxed")
    tl.store(lists_ptr + expert.to(tl.int64) * (tl.num_programs(0) * CHOICES) + place, pair, mask=local)


@triton.jit(do_not_specialize=["first_expert"])
def k3_activate_pairs(
    experts_ptr,
    gate_up_ptr,
    out_ptr,
    first_expert,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BETA: tl.constexpr,
    LINEAR_BETA: tl.constexpr,
):
    for pair in range(tl.program_id(0) * CHOICES, (tl.program_id(0) + 1) * CHOICES):
        expert = tl.load(experts_ptr + pair) - first_expert
        if (expert >= 0) & (expert < EXPERTS):
            activate_row(gate_up_ptr, out_ptr, tl.cast(pair, tl.int64), WIDTH, BETA, LINEAR_BETA)


@triton.jit(do_not_specialize=["first_expert"])
def k3_sum_pairs(
    experts_ptr,
    weights_ptr,
    y_ptr,
    out_ptr,
    first_expert,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    pair, _, local = _local_experts(experts_ptr, first_expert, EXPERTS, CHOICES)
    column = tl.program_id(1) * _SUM_BLOCK + tl.arange(0, _SUM_BLOCK)
    y_ptr += pair.to(tl.int64)[:, None] * WIDTH + column[None, :]
    y = tl.load(y_ptr, mask=local[:, None] & (column < WIDTH)[None, :], other=0.0)
    total = tl.sum(y.to(tl.float32) * tl.load(weights_ptr + pair, mask=local, other=0.0)[:, None], 0)
    tl.store(out_ptr + tl.program_id(0).to(tl.int64) * WIDTH + column, total, mask=column < WIDTH)


def check_expert_sizes(width: int, inner: int) -> None:
    for name, size, step in (("width", width, 256), ("inner size", inner, 128)):
        if size % step or not size:
            raise ValueError(f"the experts' {name}: expected a multiple of {step}, got {size}")


def _check_weights(name: str, weights: ExpertWeights, shape: tuple[int, int, int], packed: bool) -> None:
    runs = shape[0], shape[2] // RUN.value, shape[1]
    if weights.scales is None and not packed:
        check_tensor(name, weights.values, shape, BF16, dense_axes=3)
    elif weights.scales is not None and packed:
        check_tensor(name, weights.values, (*runs, RUN_BYTES[0]), (torch.uint8,), dense_axes=4)
        check_tensor(f"{name} scales", weights.scales, (*runs, RUN_BYTES[1]), (torch.uint8,), dense_axes=4)
    else:
        raise ValueError("expected scales for both gate_up and down or for neither, got them for one")


@operator("experts")
def routed_experts(
    x: torch.Tensor,
    routing: Routing,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    *,
    first_expert: int = 0,
    num_experts: int | None = None,
    fused: bool = True,
) -> torch.Tensor:
    """The weighted sum of the chosen experts' MLPs on BF16 `x[tokens, width]`.

    `gate_up[experts, 2 * inner, width]` has w1 above w3, and `down[experts, width, inner]` is w2. They are the experts
    from `first_expert` on, of `num_experts` in all; a choice of any other adds nothing. Without `fused`, the activation
    is a kernel of its own.
    """
    check_tensor("x", x, ("tokens", "width"), BF16, dense_axes=2)
    num_tokens, width = x.shape
    check_tensor("routing.experts", routing.experts, (num_tokens, "choices"), INT32, dense_axes=2)
    check_tensor("routing.weights", routing.weights, routing.experts.shape, FLOAT32, dense_axes=2)
    packed = gate_up.scales is not None
    axes = ("experts", "runs", "2 * inner", "bytes") if packed else ("experts", "2 * inner", "width")
    check_tensor("gate_up", gate_up.values, axes, (*BF16, torch.uint8))
    choices, local, inner = routing.experts.shape[1], gate_up.values.shape[0], gate_up.values.shape[-2] // 2
    check_expert_sizes(width, inner)
    num_experts = first_expert + local if num_experts is None else num_experts
    check_range("choices", choices, 1, MAX_CHOICES)
    check_range("local experts", local, 1, MAX_EXPERTS)
    check_range("first_expert", first_expert, 0, num_experts - local)
    _check_weights("gate_up", gate_up, (local, 2 * inner, width), packed)
    _check_weights("down", down, (local, width, inner), packed)
    out = x.new_empty(x.shape)
    if tracing() or num_tokens == 0:
        return out

    num_pairs = num_tokens * choices
    tiles = choose_tiles(num_pairs / num_experts, packed, target_card())
    experts, sizes = routing.experts, (first_expert, local, choices)
    with substage("list_pairs"):
        counts, lists = experts.new_empty(local), experts.new_empty(local, num_pairs)
        reordered = out if packed else None  # `out` is free until the sum
        launch(k3_clear_counts, (1,), counts, local)
        launch(k3_list_pairs, (num_tokens,), experts, counts, lists, x, reordered, *sizes, width)
    with substage("gate_up"):
        rows, epilogue = out if packed else x, activation if fused else None
        hidden = grouped_gemm(rows, gate_up, counts, lists, tiles, reorder=packed, activation=epilogue)
    if not fused:
        with substage("activation"):
            both, hidden = hidden, x.new_empty(num_pairs, inner)
            grid, betas = (num_tokens, column_blocks(inner)), (activation.beta, activation.linear_beta)
            launch(k3_activate_pairs, grid, experts, both, hidden, *sizes, inner, *betas)
    with substage("down"):
        y = grouped_gemm(hidden, down, counts, lists, tiles)
    with substage("sum_pairs"):
        launch(k3_sum_pairs, (num_tokens, cdiv(width, _SUM_BLOCK.value)), *routing, y, out, *sizes, width, num_warps=2)
    return out
