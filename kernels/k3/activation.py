"""The gated activations: K3's SiTU and Kimi Linear's SwiGLU.

    situ(gate, up) = beta tanh(gate / beta) sigmoid(gate) * linear_beta tanh(up / linear_beta)

Each beta softly caps its factor. Without it the factor is left as it is, so SwiGLU is the case with neither.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import BF16, check_tensor
from profile_run.kernels.kda.gates import sigmoid
from profile_run.kernels.operator import launch, operator, tracing
from profile_run.kernels.ragged import cdiv

_BLOCK = tl.constexpr(1024)


@dataclass(frozen=True)
class Activation:
    beta: float | None = None
    linear_beta: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"SiTU {name}: expected a positive number, got {value}")


@triton.jit
def _cap(x, BETA: tl.constexpr):
    if BETA is not None:
        x = sigmoid(x * (2.0 / BETA)) * (2.0 * BETA) - BETA
    return x


@triton.jit
def activate(gate, up, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr):
    return _cap(gate, BETA) * sigmoid(gate) * _cap(up, LINEAR_BETA)


@triton.jit
def activate_row(gate_up_ptr, out_ptr, row, WIDTH: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr):
    """The block of columns that the grid's second axis names."""
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    gate_up_ptr += row.to(tl.int64) * (2 * WIDTH) + column
    gate = tl.load(gate_up_ptr, mask=column < WIDTH, other=0.0)
    up = tl.load(gate_up_ptr + WIDTH, mask=column < WIDTH, other=0.0)
    out = activate(gate.to(tl.float32), up.to(tl.float32), BETA, LINEAR_BETA)
    tl.store(out_ptr + row.to(tl.int64) * WIDTH + column, out, mask=column < WIDTH)


@triton.jit
def k3_activation(gate_up_ptr, out_ptr, WIDTH: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr):
    activate_row(gate_up_ptr, out_ptr, tl.program_id(0), WIDTH, BETA, LINEAR_BETA)


def column_blocks(width: int) -> int:
    return cdiv(width, _BLOCK.value)


@operator("activation")
def gated_activation(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """BF16 `[tokens, 2 * width]`, the gate first, to `[tokens, width]`."""
    check_tensor("gate_up", gate_up, ("tokens", "2 * width"), BF16, dense_axes=2)
    num_tokens, both = gate_up.shape
    if both % 2:
        raise ValueError(f"gate_up: expected an even width, got {both}")
    out = gate_up.new_empty(num_tokens, both // 2)
    if out.numel() and not tracing():
        grid = num_tokens, column_blocks(both // 2)
        launch(k3_activation, grid, gate_up, out, both // 2, activation.beta, activation.linear_beta)
    return out


def activation_reference(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    def cap(x: torch.Tensor, beta: float | None) -> torch.Tensor:
        return x if beta is None else beta * torch.tanh(x / beta)

    gate, up = gate_up.chunk(2, dim=-1)
    return cap(gate, activation.beta) * gate.sigmoid() * cap(up, activation.linear_beta)
