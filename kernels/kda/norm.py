"""The gated RMSNorm of each head's output, for prefill."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import FLOAT32, check_tensor, launch_device
from profile_run.kernels.kda.gates import BF16, HEAD_DIMS, check_activations, gated_norm
from profile_run.kernels.ragged import cdiv
from profile_run.kernels.stage import stage

_ROWS = 16


class OutputNorm(NamedTuple):
    weight: torch.Tensor  # float32 [head_dim], shared by the heads
    eps: float

    def check(self, head_dim: int, device: torch.device) -> None:
        check_tensor("norm weight", self.weight, (head_dim,), FLOAT32, device, dense_axes=1)


@triton.jit(do_not_specialize=["num_rows"])
def kda_output_norm(
    o_ptr, gate_ptr, weight_ptr, eps, num_rows, stride_gate, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, DIM)[None, :]
    o_ptr += row.to(tl.int64) * DIM + channel
    gate_ptr += (row // HEADS).to(tl.int64) * stride_gate + row % HEADS * DIM + channel
    o, gate = tl.load(o_ptr, mask=row < num_rows, other=0.0), tl.load(gate_ptr, mask=row < num_rows, other=0.0)
    tl.store(o_ptr, gated_norm(o.to(tl.float32), gate, tl.load(weight_ptr + channel), eps), mask=row < num_rows)


@stage("output_norm")
def output_norm_(o: torch.Tensor, gate: torch.Tensor, norm: OutputNorm) -> torch.Tensor:
    """Normalise each head of BF16 `o[tokens, heads * head_dim]` and multiply by `sigmoid(gate)`, in place."""
    device = launch_device("o", o)
    check_tensor("o", o, ("tokens", "width"), BF16, device, dense_axes=2)
    (num_tokens, width), head_dim = o.shape, norm.weight.numel()
    if head_dim not in HEAD_DIMS or width % head_dim:
        raise ValueError(f"norm weight: expected 64 or 128 values that divide the width {width}, got {head_dim}")
    norm.check(head_dim, device)
    check_activations((num_tokens, width), device, gate=gate)
    if num_rows := o.numel() // head_dim:
        grid = (cdiv(num_rows, _ROWS),)
        kda_output_norm[grid](o, gate, *norm, num_rows, gate.stride(0), width // head_dim, head_dim, _ROWS)
    return o
