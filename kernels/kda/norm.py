"""The gated RMSNorm of each head's output, for prefill."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import BF16, FLOAT32, check_tensor
from profile_run.kernels.kda.gates import HEAD_DIMS, check_activations, gated_norm
from profile_run.kernels.operator import launch, operator, tracing
from profile_run.kernels.ragged import cdiv

_ROWS = 16


class OutputNorm(NamedTuple):
    weight: torch.Tensor  # float32 [head_dim], shared by the heads
    eps: float

    def check(self, head_dim: int) -> None:
        check_tensor("norm weight", self.weight, (head_dim,), FLOAT32, dense_axes=1)


@triton.jit(do_not_specialize=["num_rows"])
def kda_output_norm(
    o_ptr, gate_ptr, weight_ptr, eps, num_rows, stride_gate, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, DIM)[None, :]
    o_ptr += row.to(tl.int64) * DIM + channel
    gate_ptr += (row // HEADS).to(tl.int64) * stride_gate + row % HEADS * DIM + channel
    o = tl.load(o_ptr, mask=row < num_rows, other=0.0).to(tl.float32)
    gate, weight = tl.load(gate_ptr, mask=row < num_rows, other=0.0), tl.load(weight_ptr + channel)
    tl.store(o_ptr, gated_norm(o, tl.sum(o * o, 1, keep_dims=True), gate, weight, eps), mask=row < num_rows)


@operator("output_norm", writes=("o",))
def output_norm_(o: torch.Tensor, gate: torch.Tensor, norm: OutputNorm) -> None:
    """Normalise each head of BF16 `o[tokens, heads * head_dim]` and multiply by `sigmoid(gate)`, in place."""
    check_tensor("o", o, ("tokens", "width"), BF16, dense_axes=2)
    (num_tokens, width), head_dim = o.shape, norm.weight.numel()
    if head_dim not in HEAD_DIMS or width % head_dim:
        raise ValueError(f"norm weight: expected 64 or 128 values that divide the width {width}, got {head_dim}")
    norm.check(head_dim)
    check_activations((num_tokens, width), gate=gate)
    if not tracing():
        num_rows = o.numel() // head_dim
        sizes = num_rows, gate.stride(0), width // head_dim, head_dim, _ROWS
        launch(kda_output_norm, (cdiv(num_rows, _ROWS),), o, gate, *norm, *sizes)
