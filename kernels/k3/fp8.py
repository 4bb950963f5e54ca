"""Linear layers that read their weights as E4M3, with a power-of-two scale for each block of 128 x 128.

The activations are quantised too, with a scale for each token and 128 inputs. Both roundings are lossy.
"""

import torch
import triton
import triton.language as tl
from torch import nn

from profile_run.kernels.checks import BF16, FLOAT32, check_tensor
from profile_run.kernels.constants import FP8, FP8_MAX
from profile_run.kernels.operator import defer, launch, operator, target_card, tracing
from profile_run.kernels.ragged import cdiv

BLOCK = 128
_BLOCK, _MIN_AMAX = tl.constexpr(BLOCK), tl.constexpr(1e-4)
_QUANTIZE_TOKENS = tl.constexpr(16)
_BAND = tl.constexpr(16)
_SUM_BLOCK = tl.constexpr(512)
_MAX_SPLITS = tl.constexpr(8)
_FEW_TOKENS = 64
_CUBLAS_SCALES_BLOCKS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def k3_quantize_fp8(x_ptr, out_ptr, scales_ptr, num_tokens, num_rows, stride_x, INPUTS: tl.constexpr):
    BLOCKS: tl.constexpr = INPUTS // _BLOCK
    block = tl.program_id(0) % BLOCKS
    token = (tl.program_id(0) // BLOCKS * _QUANTIZE_TOKENS + tl.arange(0, _QUANTIZE_TOKENS)[:, None]).to(tl.int64)
    column = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    x = tl.load(x_ptr + token * stride_x + column, mask=token < num_tokens, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), _MIN_AMAX) / FP8_MAX
    tl.store(out_ptr + token * INPUTS + column, (x * (1.0 / scale)).to(tl.float8e4nv), mask=token < num_rows)
    tl.store(scales_ptr + block * num_rows + token, scale, mask=token < num_rows)


@triton.jit(do_not_specialize=["num_tokens"])
def k3_fp8_gemm(
    x_ptr,
    x_scales_ptr,
    weight_ptr,
    weight_scales_ptr,
    out_ptr,
    num_tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
):
    # Programs that run together cover a band of token tiles, so that both operands stay in the L2 cache.
    PER_BAND: tl.constexpr = _BAND * OUTPUTS // BLOCK_N
    first_tile, within = tl.program_id(0) // PER_BAND * _BAND, tl.program_id(0) % PER_BAND
    band = tl.minimum(tl.cdiv(num_tokens, BLOCK_M) - first_tile, _BAND)
    token = (first_tile + within % band) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_feature = within // band * BLOCK_N
    feature, column = first_feature + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, _BLOCK)
    row, live = token.to(tl.int64), token < num_tokens
    x_ptr += row[:, None] * INPUTS + column[None, :]
    weight_ptr += feature.to(tl.int64) * INPUTS + column[:, None]
    # Triton fetches vectors ahead but not scalars, so each row gets its own copy of the weight's scale.
    weight_scales_ptr += (first_feature + row % BLOCK_N) // _BLOCK * (INPUTS // _BLOCK)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block in tl.range(tl.program_id(1), INPUTS // _BLOCK, tl.num_programs(1), num_stages=STAGES):
        scale = tl.load(x_scales_ptr + block * num_tokens + row, mask=live, other=0.0)
        scale *= tl.load(weight_scales_ptr + block)
        x = tl.load(x_ptr + block * _BLOCK, mask=live[:, None], other=0.0)
        total += tl.dot(x, tl.load(weight_ptr + block * _BLOCK)) * scale[:, None]
    tl.store(out_ptr + (tl.program_id(1) * num_tokens + row[:, None]) * OUTPUTS + feature, total, mask=live[:, None])


@triton.jit(do_not_specialize=["num_splits"])
def k3_sum_splits(partial_ptr, out_ptr, size, num_splits):
    place = tl.program_id(0) * _SUM_BLOCK + tl.arange(0, _SUM_BLOCK)
    split = tl.arange(0, _MAX_SPLITS)[:, None]
    partial = tl.load(
        partial_ptr + split * size + place[None, :], mask=(split < num_splits) & (place < size)[None, :], other=0.0
    )
    tl.store(out_ptr + place, tl.sum(partial, 0), mask=place < size)


def _multiply_in_cublas(
    x: torch.Tensor, x_scales: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, out: torch.Tensor
) -> None:
    torch._scaled_mm(x, weight, x_scales, scales, out_dtype=out.dtype, out=out)


def _multiply(
    x: torch.Tensor, x_scales: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, out: torch.Tensor
) -> None:
    """The kernels that another number of tokens would need are compiled too."""
    (num_tokens, inputs), outputs = x.shape, weight.shape[0]
    card = target_card()
    cublas = card.hopper and _CUBLAS_SCALES_BLOCKS and inputs % (4 * BLOCK) == 0
    sizes = num_tokens, outputs, inputs, _FEW_TOKENS
    # A few tokens or a small matrix make too few tiles to draw the card's bandwidth, so the inputs are shared out too.
    token_tiles, tiles = cdiv(num_tokens, _FEW_TOKENS), outputs // _FEW_TOKENS
    few = token_tiles == 1 or token_tiles * tiles <= card.multiprocessors
    tiles *= token_tiles if few else 1
    splits = max(min(3 * card.multiprocessors // tiles, inputs // (4 * BLOCK), _MAX_SPLITS.value), 1)
    partial = out if splits == 1 else scales.new_empty(splits * few, num_tokens, outputs)
    launch(k3_fp8_gemm, (tiles * few, splits), x, x_scales, weight, scales, partial, *sizes, _FEW_TOKENS, 4)
    if splits > 1:
        launch(k3_sum_splits, (cdiv(out.numel(), _SUM_BLOCK.value) * few,), partial, out, out.numel(), splits)
    if not cublas:
        grid = (0 if few else token_tiles * outputs // BLOCK,)
        launch(k3_fp8_gemm, grid, x, x_scales, weight, scales, out, *sizes, BLOCK, 3)
    elif not few:
        defer(_multiply_in_cublas, x, x_scales, weight.T, scales.T, out)


@operator("fp8_linear")
def _fp8_linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The product, and the quantised `x` with its scales: as results, those reach cuBLAS without any new view.

    The rows are padded to a multiple of 4, because cuBLAS wants each block's scales aligned to 16 bytes.
    """
    weight, scales = weight.T, scales.T
    outputs, inputs = weight.shape
    check_tensor("x", x, ("tokens", inputs), BF16, dense_axes=1)
    check_tensor("weight", weight, (outputs, inputs), (FP8,), dense_axes=2)
    check_tensor("scales", scales, (outputs // BLOCK, inputs // BLOCK), FLOAT32, dense_axes=2)
    num_tokens = x.shape[0]
    num_rows = (num_tokens + 3) // 4 * 4
    out, narrow = x.new_empty(num_rows, outputs), weight.new_empty(num_rows, inputs)
    x_scales = scales.new_empty_strided((num_rows, inputs // BLOCK), (1, num_rows))
    if not tracing() and num_tokens:
        grid = (cdiv(num_rows, _QUANTIZE_TOKENS.value) * inputs // BLOCK,)
        launch(k3_quantize_fp8, grid, x, narrow, x_scales, num_tokens, num_rows, x.stride(0), inputs)
        _multiply(narrow, x_scales, weight, scales, out)
    return out, narrow, x_scales


def quantize_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 `[outputs, inputs]` and float32 `[outputs / 128, inputs / 128]`."""
    if weight.ndim != 2 or any(size % BLOCK for size in weight.shape):
        raise ValueError(f"weight: expected two sizes that are multiples of {BLOCK}, got {list(weight.shape)}")
    blocks = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    amax = blocks.abs().amax((1, 3), keepdim=True).float().clamp(min=_MIN_AMAX.value)
    scales = torch.exp2(torch.log2(amax / FP8_MAX.value).ceil())
    # Dividing by a power of two is exact in the weight's own type, which spares a float32 copy.
    return (blocks / scales.to(weight.dtype)).to(FP8).view(weight.shape), scales[:, 0, :, 0].contiguous()


class Fp8Linear(nn.Module):
    """Stands in for a linear layer without a bias, on BF16 `[tokens, inputs]`.

    It holds `quantize_weight`'s results transposed, as cuBLAS takes them, so that no call has to make those views.
    """

    weight: torch.Tensor
    scales: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        for name, tensor in zip(("weight", "scales"), quantize_weight(weight.detach()), strict=True):
            self.register_buffer(name, tensor.T)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = _fp8_linear(x, self.weight, self.scales)[0]
        return out if not tracing() and out.shape[0] == x.shape[0] else out[: x.shape[0]]


def swap_for_fp8(parent: nn.Module, name: str) -> None:
    """Replace the linear layer `parent.<name>` by its FP8 form, and let go of the BF16 weight."""
    linear = getattr(parent, name)
    if not isinstance(linear, nn.Linear) or linear.bias is not None:
        raise ValueError(f"{name}: expected a linear layer without a bias, got {type(linear).__name__}")
    setattr(parent, name, Fp8Linear(linear.weight))
