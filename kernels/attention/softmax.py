"""The online softmax, in base 2, and the way every attention kernel writes its rows.

These functions create no tensor of their own, so both Triton and Gluon kernels can call them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.constants import FP8_MAX, LOG2_E


class Destination(NamedTuple):
    """The output, and what its rows still need."""

    out: torch.Tensor
    stride_token: int
    stride_head: int
    sinks: torch.Tensor | None = None
    v_descale: torch.Tensor | None = None
    output_scale: torch.Tensor | None = None


class Partials(NamedTuple):
    """The unnormalised results of each split of the keys."""

    acc: torch.Tensor  # [tokens, splits, heads, head_dim]
    maxima: torch.Tensor  # [tokens, splits, heads]
    sums: torch.Tensor
    num_heads: int


@triton.jit
def softmax_step(scores, scale, row_max, row_sum):
    """Take in `scores * scale` along the last axis, for a positive scale.

    Returns their weights, the factor by which earlier results shrink, and the new maximum and sum.
    """
    AXIS: tl.constexpr = len(scores.shape) - 1
    new_max = tl.maximum(row_max, tl.max(scores, AXIS) * scale)
    # A row that has seen nothing keeps −inf. Storing the 0 would underflow very negative scores later.
    shift = tl.where(new_max == -float("inf"), 0.0, new_max)
    decay = tl.exp2(row_max - shift)
    weights = tl.exp2(scores * scale - tl.expand_dims(shift, AXIS))
    return weights, decay, new_max, row_sum * decay + tl.sum(weights, AXIS)


@triton.jit
def fit_float16(q, largest, scale):
    """BF16 queries, of magnitudes up to `largest`, as float16, and the scale that gives the same scores with them.

    An FP8 key widens to float16 in one instruction, and to BF16 in four.
    """
    exponent = tl.maximum(tl.ceil(tl.log2(largest)), -100.0) - 15
    # A scale of zero would turn a hidden key's −inf into NaN.
    scale = tl.maximum(scale * tl.exp2(exponent), 2.0**-126, tl.PropagateNan.ALL)
    return (q.to(tl.float32) * tl.exp2(-exponent)).to(tl.float16), scale


@triton.jit
def _normalise(to, acc, row_max, row_sum, head, live):
    """A row that saw no key is zero. FP8 is clamped to its range, and NaN stays NaN."""
    if to.sinks is not None:
        sink = tl.load(to.sinks + head, mask=live, other=0).to(tl.float32) * LOG2_E
        row_sum += tl.where(row_sum == 0, 0.0, tl.exp2(sink - row_max))  # overflow rightly gives zero
    factor = 1 / tl.where(row_sum == 0, 1.0, row_sum)
    if to.v_descale is not None:
        factor *= tl.load(to.v_descale)
    if to.output_scale is not None:
        factor /= tl.load(to.output_scale)
    acc *= factor[:, None]
    if to.out.dtype.element_ty.is_fp8():
        acc = tl.clamp(acc, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    return acc


@triton.jit
def _store(rows_ptr, acc, live, channel, HEAD_DIM: tl.constexpr):
    mask = live[:, None] if channel.shape[1] == HEAD_DIM else live[:, None] & (channel < HEAD_DIM)
    tl.store(rows_ptr[:, None] + channel, acc.to(rows_ptr.dtype.element_ty), mask)


@triton.jit
def store_output(to, rows, token, head, live, channel, HEAD_DIM: tl.constexpr):
    """Store the `live` ones of `rows`, which is `(acc[rows, channels], row_max, row_sum)`."""
    acc, row_max, row_sum = rows
    offset = token.to(tl.int64) * to.stride_token + head.to(tl.int64) * to.stride_head
    _store(to.out + offset, _normalise(to, acc, row_max, row_sum, head, live), live, channel, HEAD_DIM)


@triton.jit
def store_partials(partials, rows, token, head, live, channel, split, num_splits, HEAD_DIM: tl.constexpr):
    acc, row_max, row_sum = rows
    row = (token * num_splits + split).to(tl.int64) * partials.num_heads + head
    tl.store(partials.maxima + row, row_max, mask=live)
    tl.store(partials.sums + row, row_sum, mask=live)
    _store(partials.acc + row * HEAD_DIM, acc, live, channel, HEAD_DIM)


@triton.jit
def store_rows(to, partials, rows, token, head, live, channel, HEAD_DIM: tl.constexpr):
    """For a kernel whose grid's second axis is the splits of the keys. One split needs no merge."""
    if tl.num_programs(1) == 1:
        store_output(to, rows, token, head, live, channel, HEAD_DIM)
    else:
        store_partials(partials, rows, token, head, live, channel, tl.program_id(1), tl.num_programs(1), HEAD_DIM)
