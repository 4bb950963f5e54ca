"""The producer: from the projection's output to attention's inputs, in one pass over it.

Every head x of Q, K, index-Q and index-K at position p becomes, in float32,

    y = x / sqrt(mean(x²) + eps) * (1 + w)
    z[i], z[i + 32] = y[i] cos − y[i + 32] sin, y[i + 32] cos + y[i] sin      for i < 32; the other channels stay

and is then converted. V is only converted. K, V and index-K go to their pages. One kernel serves the packed layout
`[Q|K|V|index-Q|index-K]` and its two halves, since they differ only in which parts have no heads.
"""

# Triton builds tuples by concatenation, which mypy takes for a change of type.
# mypy: disable-error-code="assignment, misc"

import math

import torch
import triton
import triton.language as tl

from profile_run.kernels.checks import FLOAT32, INT32, check_tensor
from profile_run.kernels.m3.config import BLOCK_SIZE, CACHE_DTYPES, HEAD_DIM, ROTARY_DIM
from profile_run.kernels.operator import launch, operator, target_card, tracing
from profile_run.kernels.pointers import either
from profile_run.kernels.ragged import cdiv

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_HEAD_DIM = tl.constexpr(HEAD_DIM)
_QUARTER = tl.constexpr(ROTARY_DIM // 2)


@triton.jit
def _route(part, head, token, slot, HEADS: tl.constexpr, KV_HEADS: tl.constexpr):
    """For heads counted from a part's first: their norm weights, their destination, and which go to the cache."""
    q_weight_ptr, k_weight_ptr, q_ptr, cache_ptr, stride_page, stride_plane = part
    cached = head >= HEADS
    kv = head - HEADS
    # Widen before multiplying: page * stride passes 2**31 on a large cache.
    page_ptr = (
        cache_ptr + (slot // _BLOCK_SIZE).to(tl.int64) * stride_page + (kv >= KV_HEADS).to(tl.int64) * stride_plane
    )
    in_cache = page_ptr + (kv % KV_HEADS * _BLOCK_SIZE + slot % _BLOCK_SIZE) * _HEAD_DIM
    target = either(cached, in_cache, q_ptr + (token.to(tl.int64) * HEADS + head) * _HEAD_DIM)
    return either(cached, k_weight_ptr, q_weight_ptr), target, cached


@triton.jit(do_not_specialize=("num_tokens", "num_pages"))
def m3_produce(
    packed_ptr,
    cos_sin_ptr,
    positions_ptr,
    slots_ptr,
    main,
    index,
    num_tokens,
    num_pages,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
):
    MAIN_HEADS: tl.constexpr = 0 if main is None else HEADS + 2 * KV_HEADS
    WIDTH: tl.constexpr = MAIN_HEADS + (0 if index is None else KV_HEADS + 1)
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), num_tokens * WIDTH - 1)
    token, head = row // WIDTH, row % WIDTH
    position = tl.load(positions_ptr + token)
    slot = tl.load(slots_ptr + token)
    # A thread holds the same 8 channels of each quarter of a head, so both halves of a rotation are in it.
    channel = tl.max_contiguous(tl.arange(0, _QUARTER), 8)[None, :]
    x = ()
    for i in tl.static_range(4):
        x += (tl.load(packed_ptr + row.to(tl.int64)[:, None] * _HEAD_DIM + channel + i * _QUARTER).to(tl.float32),)

    if main is not None:
        weight_ptr, target_ptr, cached = _route(main, head, token, slot, HEADS, KV_HEADS)
        if index is not None:
            routed = _route(index, head - MAIN_HEADS, token, slot, KV_HEADS, 1)
            weight_ptr = either(head < MAIN_HEADS, weight_ptr, routed[0])
            target_ptr = either(head < MAIN_HEADS, target_ptr, routed[1])
            cached = tl.where(head < MAIN_HEADS, cached, routed[2])
    else:
        weight_ptr, target_ptr, cached = _route(index, head, token, slot, KV_HEADS, 1)
    is_value = ((head >= HEADS + KV_HEADS) & (head < MAIN_HEADS))[:, None]
    stored = ~cached | ((slot >= 0) & (slot // _BLOCK_SIZE < num_pages))

    squares = x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]
    norm = tl.where(is_value, 1.0, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / _HEAD_DIM + eps))
    y = ()
    for i in tl.static_range(4):
        weight = tl.load(weight_ptr[:, None] + channel + i * _QUARTER, mask=~is_value, other=0.0).to(tl.float32)
        y += (x[i] * (norm * weight + norm),)
    angle_ptr = cos_sin_ptr + position.to(tl.int64)[:, None] * (2 * _QUARTER) + channel
    cos, sin = tl.load(angle_ptr), tl.load(angle_ptr + _QUARTER)
    z = tl.where(is_value, y[0], y[0] * cos - y[1] * sin), tl.where(is_value, y[1], y[1] * cos + y[0] * sin), y[2], y[3]
    for i in tl.static_range(4):
        tl.store(
            target_ptr[:, None] + channel + i * _QUARTER, z[i].to(target_ptr.dtype.element_ty), mask=stored[:, None]
        )


def rope_table(max_positions: int, theta: float, device: torch.device | str) -> torch.Tensor:
    """The float32 `[max_positions, 2, 32]` table of cosines and sines."""
    frequencies = 1 / theta ** (torch.arange(0, ROTARY_DIM, 2, dtype=torch.float32, device=device) / ROTARY_DIM)
    angles = torch.arange(max_positions, dtype=torch.float32, device=device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1)


Weights = tuple[torch.Tensor, torch.Tensor]


def _produce(
    packed: torch.Tensor,
    main: tuple[Weights, torch.Tensor] | None,
    index: tuple[Weights, torch.Tensor] | None,
    rotation: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    eps: float,
) -> list[torch.Tensor]:
    """Check and launch. Returns the queries of each part that is there."""
    cos_sin, positions, slots = rotation
    check_tensor("packed", packed, ("tokens", "width"), (torch.bfloat16, torch.float32), dense_axes=2)
    num_tokens, width = packed.shape
    check_tensor("cos_sin", cos_sin, ("positions", 2, ROTARY_DIM // 2), FLOAT32, dense_axes=3)
    check_tensor("positions", positions, (num_tokens,), INT32, dense_axes=1)
    check_tensor("slots", slots, ("slots",), INT32, dense_axes=1)
    if slots.shape[0] < num_tokens:
        raise ValueError(f"slots: expected at least {num_tokens}, got {slots.shape[0]}")
    if not 0 < eps < math.inf:
        raise ValueError(f"eps: expected a finite positive number, got {eps}")

    num_pages: int | str = "pages"
    dtypes, num_heads, num_kv_heads = CACHE_DTYPES, 0, width // HEAD_DIM - 1
    if main:
        check_tensor("kv_cache", main[1], (num_pages, 2, "heads", BLOCK_SIZE, HEAD_DIM), dtypes, dense_axes=3)
        num_pages, num_kv_heads, dtypes = main[1].shape[0], main[1].shape[2], (main[1].dtype,)
        num_heads = width // HEAD_DIM - 2 * num_kv_heads - (num_kv_heads + 1 if index else 0)
    if index:
        check_tensor("index_cache", index[1], (num_pages, 1, BLOCK_SIZE, HEAD_DIM), dtypes, dense_axes=2)
        num_pages = index[1].shape[0]
    if width % HEAD_DIM or num_kv_heads < 1 or (main and (num_heads < 1 or num_heads % num_kv_heads)):
        layout = "|".join(["Q|K|V"] * bool(main) + ["index-Q|index-K"] * bool(index))
        raise ValueError(f"packed: expected [{layout}] in heads of 128 with {num_kv_heads} KV heads, got width {width}")

    parts: list[tuple[object, ...] | None] = []
    outputs = []
    for part, heads in ((main, num_heads), (index, num_kv_heads)):
        if part is None:
            parts.append(None)
            continue
        weights, cache = part
        for weight in weights:
            check_tensor("norm weight", weight, (HEAD_DIM,), (packed.dtype,), dense_axes=1)
        outputs.append(cache.new_empty(num_tokens, heads, HEAD_DIM))
        parts.append((*weights, outputs[-1], cache, cache.stride(0), cache.stride(1) if cache.ndim == 5 else 0))
    if num_tokens and not tracing():
        rows = target_card().lanes // 4  # one warp: larger programs hold their registers until the last warp ends
        sizes = (num_tokens, num_pages, eps, num_heads, num_kv_heads, rows)
        launch(
            m3_produce, (cdiv(num_tokens * width // HEAD_DIM, rows),), packed, *rotation, *parts, *sizes, num_warps=1
        )
    return outputs


@operator("producer", writes=("kv_cache", "index_cache"))
def produce(
    packed: torch.Tensor,
    norm_weights: Weights,
    index_norm_weights: Weights,
    kv_cache: torch.Tensor,
    index_cache: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    *,
    eps: float = 1e-6,
) -> tuple[torch.Tensor, torch.Tensor]:
    """From `packed[tokens, (heads + 3 × kv_heads + 1) × 128]`, fill both caches and return Q and index-Q.

    Each pair of norm weights is (query, key), `[128]`. `kv_cache[pages, 2, kv_heads, 128, 128]` and
    `index_cache[pages, 1, 128, 128]` may be views with any page and plane strides. The results take their dtype; FP8
    is unscaled and saturates at ±448. A token whose slot is negative or past the last page writes to neither cache
    and still gets its queries. Every position must lie in `cos_sin`, which `rope_table` makes.
    """
    main, index = (norm_weights, kv_cache), (index_norm_weights, index_cache)
    q, index_q = _produce(packed, main, index, (cos_sin, positions, slots), eps)
    return q, index_q


@operator("main_producer", writes=("kv_cache",))
def produce_main(
    qkv: torch.Tensor,
    norm_weights: Weights,
    kv_cache: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    *,
    eps: float = 1e-6,
) -> torch.Tensor:
    """`produce` for `[Q|K|V]` alone; returns Q."""
    return _produce(qkv, (norm_weights, kv_cache), None, (cos_sin, positions, slots), eps)[0]


@operator("index_producer", writes=("index_cache",))
def produce_index(
    index_qk: torch.Tensor,
    norm_weights: Weights,
    index_cache: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    *,
    eps: float = 1e-6,
) -> torch.Tensor:
    """`produce` for `[index-Q|index-K]` alone; returns index-Q."""
    return _produce(index_qk, None, (norm_weights, index_cache), (cos_sin, positions, slots), eps)[0]
