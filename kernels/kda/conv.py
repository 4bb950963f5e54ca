"""The short causal convolution and SiLU that q, k and v pass through, over packed requests."""

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import BF16, INT32, check_tensor
from profile_run.kernels.kda.gates import BY_REQUEST, check_activations, find_slot, sigmoid
from profile_run.kernels.kda.pools import CONV_WIDTH, Requests
from profile_run.kernels.operator import launch, operator, tracing
from profile_run.kernels.ragged import count_tiles, locate_tile

_TILE, _COLUMNS = 8, 128


def check_conv_weight(weight: torch.Tensor, width: int) -> None:
    check_tensor("conv_weight", weight, (CONV_WIDTH, 3 * width), BF16, dense_axes=2)


@triton.jit
def load_rows(pointers, stride, COUNT: tl.constexpr, mask):
    rows = ()
    for i in tl.static_range(COUNT):
        rows += (tl.load(pointers + i * stride, mask=mask, other=0.0).to(tl.float32),)
    return rows


@triton.jit
def convolve(inputs, taps, FIRST: tl.constexpr):
    """SiLU of the four inputs from `FIRST` on, weighted by the taps."""
    total = inputs[FIRST] * taps[0]
    for i in tl.static_range(1, 4):
        total += inputs[FIRST + i] * taps[i]
    return total * sigmoid(total)


@triton.jit
def _of_part(part, q, k, v):
    return tl.where(part == 0, q, tl.where(part == 1, k, v))


@triton.jit(do_not_specialize=BY_REQUEST)
def kda_conv(
    q_ptr,
    k_ptr,
    v_ptr,
    weight_ptr,
    q_out_ptr,
    k_out_ptr,
    v_out_ptr,
    pool_ptr,
    cu_seqlens_ptr,
    slots_ptr,
    has_state_ptr,
    num_requests,
    num_slots,
    stride_q,
    stride_k,
    stride_v,
    stride_slot,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    BLOCKS: tl.constexpr = 3 * WIDTH // COLUMNS
    tile, first_channel = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLUMNS
    request, first_token, num_tokens, start = locate_tile(cu_seqlens_ptr, num_requests, tile, tl.arange(0, 32), TILE)
    part = first_channel // WIDTH
    channel = first_channel + tl.arange(0, COLUMNS)
    stride = _of_part(part, stride_q, stride_k, stride_v).to(tl.int64)
    x_ptr = _of_part(part, q_ptr, k_ptr, v_ptr) + first_token * stride + channel - part * WIDTH
    out_ptr = _of_part(part, q_out_ptr, k_out_ptr, v_out_ptr)
    out_ptr += (first_token + start - part).to(tl.int64) * WIDTH + channel

    inputs = ()
    for i in tl.static_range(-3, TILE):
        inputs += (tl.load(x_ptr + (start + i) * stride, mask=(start + i >= 0) & (start + i < num_tokens), other=0.0),)
    taps = load_rows(weight_ptr + channel, 3 * WIDTH, 4, True)
    oldest, older, old = inputs[0], inputs[1], inputs[2]
    if start == 0:
        # Only a request's first tile reads the pool, so it is also the one that may overwrite it.
        slot, exists, continues = find_slot(slots_ptr, has_state_ptr, request, num_slots)
        window_ptr = pool_ptr + slot * stride_slot + channel * 3
        oldest = tl.load(window_ptr, mask=continues, other=0.0)
        older = tl.load(window_ptr + 1, mask=continues, other=0.0)
        old = tl.load(window_ptr + 2, mask=continues, other=0.0)
        tl.debug_barrier()
        for i in tl.static_range(3):
            token = num_tokens - 3 + i
            kept = tl.where(token == -3, oldest, tl.where(token == -2, older, old))
            tl.store(window_ptr + i, tl.load(x_ptr + token * stride, mask=token >= 0, other=kept), mask=exists)
    window = oldest.to(tl.float32), older.to(tl.float32), old.to(tl.float32)
    for i in tl.static_range(TILE):
        window += (inputs[3 + i].to(tl.float32),)
        tl.store(out_ptr + i * WIDTH, convolve(window, taps, i), mask=start + i < num_tokens)


@operator("conv", writes=("conv_pool",))
def short_conv(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    conv_weight: torch.Tensor,
    conv_pool: torch.Tensor,
    requests: Requests,
    cu_seqlens: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """Convolve BF16 `[tokens, width]` q, k and v with `conv_weight[4, 3 * width]`, whose last tap meets the token.

    Returns the three results. `conv_pool[slots, 3 * width, 3]` supplies what came before each request's tokens, and
    receives its last three inputs; a request with fewer shifts the old ones along.
    """
    check_tensor("q", q, ("tokens", "width"), BF16, dense_axes=1)
    num_tokens, width = q.shape
    if width % 64 or not width:
        raise ValueError(f"q: expected a width that is a multiple of 64, got {width}")
    check_activations((num_tokens, width), k=k, v=v)
    check_conv_weight(conv_weight, width)
    check_tensor("conv pool", conv_pool, ("slots", 3 * width, CONV_WIDTH - 1), BF16, dense_axes=2)
    num_requests = requests.check()
    check_tensor("cu_seqlens", cu_seqlens, (num_requests + 1,), INT32, dense_axes=1)
    results = q.new_empty(q.shape), q.new_empty(q.shape), q.new_empty(q.shape)
    if tracing() or not num_requests:
        return results
    columns = min(width & -width, _COLUMNS)
    grid = (count_tiles(num_tokens, num_requests, _TILE) * 3 * width // columns,)
    tensors = q, k, v, conv_weight, *results, conv_pool, cu_seqlens, *requests
    sizes = num_requests, conv_pool.shape[0], q.stride(0), k.stride(0), v.stride(0), conv_pool.stride(0)
    launch(kda_conv, grid, *tensors, *sizes, width, _TILE, columns, num_warps=1)
    return results
