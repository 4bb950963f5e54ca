"""MXFP4 weights.

A byte holds two E2M1 values, the even input in its low half, and 32 inputs share a scale of 2^(byte - 127).
A checkpoint stores them by rows. Here they are stored by runs of 128 inputs, so that a tile's bytes are adjacent.

A thread unpacks the 32 values under one scale, and the tensor cores expect a thread's values at other places in the
row. So within each run the inputs come out in another order, and the activations are put in that order too.
"""

import torch
import triton
import triton.language as tl

GROUP = 32
RUN = tl.constexpr(128)
RUN_BYTES = 64, 4  # of values and of scales
# `unpack` leaves its values this many times too small, which lets one multiplication apply the scale.
HEADROOM = tl.constexpr(2.0**64)
MAX_SCALE = 192  # 2^65; a larger one overflows, and makes the results NaN
_MAX_SCALE = tl.constexpr(MAX_SCALE)


@triton.jit
def input_at(place):
    """The input that `unpack` puts at this place in a row."""
    return (place & -RUN) | ((place & 6) << 4) | ((place & 96) >> 2) | ((place & 1) << 2) | ((place & 24) >> 3)


@triton.jit
def reorder(row):
    """`row[input_at(place)]` for every place."""
    return tl.reshape(tl.permute(tl.reshape(row, (row.shape[0] // RUN, 4, 4, 2, 4)), (0, 2, 4, 1, 3)), row.shape)


@triton.jit
def _scaled_pair(words, scale, NIBBLE: tl.constexpr, PTX: tl.constexpr):
    """Nibbles `NIBBLE` and `NIBBLE + 4` of each word, times the scale, along a new last axis."""
    # The product holds two copies of each nibble: one puts its magnitude, and the other its sign, where BF16 has them.
    SHIFT: tl.constexpr = NIBBLE % 2 * 4
    pair = (((words >> (NIBBLE // 2 * 8)) & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT)) & -0x7E3F7E40  # 0x81C081C0
    if PTX:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 both; mul.rn.bf16x2 both, $2, $3; mov.b32 {$0, $1}, both; }",
            "=h,=h,r,r",
            [pair, scale * 0x00800080],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        factor = (scale << 23).to(tl.float32, bitcast=True)
        low = ((pair << 16).to(tl.float32, bitcast=True) * factor).to(tl.bfloat16)
        high = ((pair & -0x10000).to(tl.float32, bitcast=True) * factor).to(tl.bfloat16)
    return tl.join(low, high)


@triton.jit
def unpack(words, scales, word, PTX: tl.constexpr):
    """One run as BF16 `[rows, 128]`, from int32 `words[rows, 16]` and `scales[rows, 1]`; `word` numbers the columns."""
    ROWS: tl.constexpr = words.shape[0]
    scale = tl.minimum((scales >> (word >> 2 << 3)) & 0xFF, _MAX_SCALE + 1) + (254 - _MAX_SCALE)
    even = tl.join(_scaled_pair(words, scale, 0, PTX), _scaled_pair(words, scale, 2, PTX))
    odd = tl.join(_scaled_pair(words, scale, 1, PTX), _scaled_pair(words, scale, 3, PTX))
    values = tl.reshape(tl.join(even, odd), (ROWS, 4, 4, 2, 4))
    return tl.reshape(tl.permute(values, (0, 2, 4, 1, 3)), (ROWS, RUN))


def by_runs(packed: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Copy a checkpoint's `[..., outputs, inputs / 2]` and `[..., outputs, inputs / 32]` into the layout used here."""
    packed, scales = (
        tensor.unflatten(-1, (-1, size)).transpose(-2, -3).contiguous()
        for tensor, size in zip((packed, scales), RUN_BYTES, strict=True)
    )
    return packed, scales


def dequantize(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The float32 `[..., outputs, inputs]` in `packed[..., runs, outputs, 64]` and `scales[..., runs, outputs, 4]`."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device)
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([packed & 15, packed >> 4], dim=-1).int()]
    return (
        (values.view(*scales.shape, GROUP) * torch.exp2(scales.float() - 127)[..., None]).transpose(-3, -4).flatten(-3)
    )
