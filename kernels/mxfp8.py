"""MXFP8 weights on GPUs with no block-scaled matrix instruction.

A weight is E4M3 values and, for each 32 along a row, a byte e that multiplies them by 2^(e − 127). Every such product
is a BF16 number, so widening loses nothing.
"""

import torch

from profile_run.kernels.checks import check_tensor
from profile_run.kernels.constants import FP8, FP8_MAX

GROUP = 32


def quantise_mxfp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The E4M3 values and uint8 scales of a matrix."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    exponent = (largest.double() / FP8_MAX.value).log2().ceil().clamp(-127, 127).float()
    return (groups / exponent.exp2()).flatten(1).to(FP8), (exponent[..., 0] + 127).to(torch.uint8)


def widen_mxfp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The same matrix in BF16."""
    check_tensor("MXFP8 scales", scales, ("rows", "groups"), (torch.uint8,), values.device)
    rows, groups = scales.shape
    check_tensor("MXFP8 values", values, (rows, groups * GROUP), (FP8,))
    return (values.float().view(rows, groups, GROUP) * (scales.float() - 127).exp2()[..., None]).flatten(1).bfloat16()
