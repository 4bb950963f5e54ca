"""The pointwise parts of KDA that prefill and decode share."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import BF16, FLOAT32, check_tensor
from profile_run.kernels.constants import LOG2_E

HEAD_DIMS = (64, 128)
L2_EPS = 1e-6

_L2_EPS = tl.constexpr(L2_EPS)


class Decay(NamedTuple):
    """How logits `f` become the logarithm `g` of a decay, with `z = f + dt_bias` and `rate = exp(a_log)`.

    `g = -rate * softplus(z)` without a lower bound, and `g = lower_bound * sigmoid(rate * z)` with one.
    """

    a_log: torch.Tensor  # float32 [heads]
    dt_bias: torch.Tensor  # float32 [heads * head_dim]
    lower_bound: float | None = None

    def check(self, num_heads: int, head_dim: int) -> None:
        check_tensor("a_log", self.a_log, (num_heads,), FLOAT32, dense_axes=1)
        check_tensor("dt_bias", self.dt_bias, (num_heads * head_dim,), FLOAT32, dense_axes=1)
        check_lower_bound(self.lower_bound)


def check_lower_bound(lower_bound: float | None) -> None:
    if lower_bound is not None and not -math.inf < lower_bound < 0:
        raise ValueError(f"lower_bound: expected a negative number or None, got {lower_bound}")


def check_activations(shape: tuple[int | str, int], **tensors: torch.Tensor) -> None:
    """Each must be BF16 `[tokens, width]`, with any stride between rows."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor, shape, BF16, dense_axes=1)


@triton.jit
def _logistic(exponent, divisor):
    # Squaring a reciprocal root spares the range checks that come with a division.
    root = tl.rsqrt(tl.exp2(exponent) * divisor + divisor)
    return root * root


@triton.jit
def sigmoid(x):
    return _logistic(x * -LOG2_E, 1.0)


@triton.jit
def _log2_1p(x):
    """log2(1 + x) from 0 to 1, to 1.5e-6 of itself. The library's is four times as long, and loses a small x."""
    tail = ((0.01992793 * x - 0.094356) * x + 0.21363184) * x - 0.33821113
    return (((tail * x + 0.47745593) * x - 0.72114043) * x + 1.44269293) * x


@triton.jit
def log2_decay(logits, dt_bias, a_log, live, LOWER_BOUND: tl.constexpr):
    """The base-2 logarithm of the decay; next to zero for a token that is not `live`, if its logits are finite."""
    if LOWER_BOUND is None:
        z = logits.to(tl.float32) * LOG2_E + dt_bias * LOG2_E
        g = tl.where(live, -tl.exp(a_log), 0.0) * (tl.maximum(z, 0.0) + _log2_1p(tl.exp2(-tl.abs(z))))
    else:
        rate = tl.exp(a_log) * -LOG2_E
        g = -_logistic(logits.to(tl.float32) * rate + dt_bias * rate, tl.where(live, -1 / (LOWER_BOUND * LOG2_E), 1e30))
    return g


@triton.jit
def inverse_length(sum_of_squares):
    return tl.rsqrt(sum_of_squares + _L2_EPS)


@triton.jit
def gated_norm(o, sum_of_squares, gate, weight, eps):
    """RMSNorm over the last axis, and then the sigmoid gate."""
    return o * tl.rsqrt(sum_of_squares * (1.0 / o.shape[-1]) + eps) * weight * sigmoid(gate.to(tl.float32))


# For `do_not_specialize`: what changes with the batch, or with where it is sliced, must not compile another kernel.
BY_REQUEST = ["slots_ptr", "has_state_ptr", "cu_seqlens_ptr", "num_requests", "num_slots", "beta_ptr", "stride_beta"]


@triton.jit
def find_slot(slots_ptr, has_state_ptr, request, num_slots):
    """The request's slot, whether the pools have such a slot, and whether the request continues from it."""
    slot = tl.load(slots_ptr + request)
    exists = (slot >= 0) & (slot < num_slots)
    continues = exists if has_state_ptr is None else exists & (tl.load(has_state_ptr + request) != 0)
    return slot.to(tl.int64), exists, continues
