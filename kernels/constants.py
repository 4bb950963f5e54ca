"""Numbers that several families of kernels use. On the host, take a constant's `.value`."""

import math

import torch
import triton.language as tl

FP8 = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(torch.finfo(FP8).max)
LOG2_E = tl.constexpr(math.log2(math.e))
