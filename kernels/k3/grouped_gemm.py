"""One GEMM for all the local experts, over BF16 or MXFP4 weights. `expert_tiles.py` describes its tiles."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from profile_run.kernels.card import Card
from profile_run.kernels.k3.activation import Activation
from profile_run.kernels.k3.expert_tiles import Shape, finish, input_rows, store, walk_tiles, weight_row
from profile_run.kernels.k3.grouped_gemm_hopper import k3_grouped_gemm_mxfp4_hopper
from profile_run.kernels.k3.mxfp4 import HEADROOM, RUN, RUN_BYTES, unpack
from profile_run.kernels.operator import launch, target_card


class ExpertWeights(NamedTuple):
    """BF16 `values[experts, outputs, inputs]`, or MXFP4: the uint8 values and scales from `mxfp4.by_runs`."""

    values: torch.Tensor
    scales: torch.Tensor | None = None


def random_experts(num_experts: int, outputs: int, inputs: int, mxfp4: bool) -> ExpertWeights:
    """Weights that roughly keep the size of their input, on the default device."""
    if not mxfp4:
        return ExpertWeights(torch.empty(num_experts, outputs, inputs, dtype=torch.bfloat16).normal_(0, inputs**-0.5))
    runs = num_experts, inputs // RUN.value, outputs
    scale = 126 - inputs.bit_length() // 2
    return ExpertWeights(
        torch.randint(256, (*runs, RUN_BYTES[0]), dtype=torch.uint8),
        torch.randint(scale - 1, scale + 1, (*runs, RUN_BYTES[1]), dtype=torch.uint8),
    )


class Tiles(NamedTuple):
    pairs: int
    extra_pairs: int  # a second tile beside the first, for a size between two powers of two
    features: int  # from each half
    inputs: int
    num_warps: int
    num_stages: int


# By the mean number of pairs that an expert gets: the first row whose limit is not below it. Measured on an H200.
_MXFP4_TILES = {
    4: Tiles(8, 0, 64, 128, 4, 4),
    10: Tiles(16, 0, 64, 128, 4, 4),
    28: Tiles(32, 0, 64, 128, 4, 3),
    60: Tiles(64, 0, 64, 128, 4, 3),
    102: Tiles(64, 32, 128, 128, 8, 4),
    math.inf: Tiles(128, 32, 128, 128, 8, 3),
}
_BF16_TILES = {10: Tiles(16, 0, 64, 128, 4, 3), 56: Tiles(64, 0, 64, 64, 4, 4), math.inf: Tiles(128, 32, 128, 64, 8, 3)}
_PORTABLE_TILES = {10: Tiles(16, 0, 64, 128, 4, 2), math.inf: Tiles(64, 16, 64, 128, 4, 2)}


def choose_tiles(pairs_per_expert: float, mxfp4: bool, card: Card) -> list[Tiles]:
    """The tiles for this batch, followed by those that other batches would take."""
    tuned, table = (card.gluon, _MXFP4_TILES) if mxfp4 else (card.hopper, _BF16_TILES)
    table = table if tuned else _PORTABLE_TILES
    chosen = next(tiles for limit, tiles in table.items() if pairs_per_expert <= limit)
    return [chosen, *(tiles for tiles in table.values() if tiles != chosen)]


@triton.jit
def _load_weights(values_ptr, scales_ptr, expert, row, step, SHAPE: tl.constexpr):
    if scales_ptr is None:
        start = (expert * (2 * SHAPE.half) + row) * SHAPE.inputs + step * SHAPE.block
        weights = tl.load(values_ptr + start + tl.arange(0, SHAPE.block)[None, :])
    else:
        run, word = (expert * (SHAPE.inputs // RUN) + step) * (2 * SHAPE.half) + row, tl.arange(0, 16)[None, :]
        words = tl.load(values_ptr.to(tl.pointer_type(tl.int32)) + run * 16 + word)
        weights = unpack(words, tl.load(scales_ptr.to(tl.pointer_type(tl.int32)) + run), word, PTX=False)
    return weights


@triton.jit
def _multiply(
    x_ptr,
    values_ptr,
    scales_ptr,
    out_ptr,
    pairs_ptr,
    count,
    expert,
    first_feature,
    PAIRS: tl.constexpr,
    EXTRA: tl.constexpr,
    SHAPE: tl.constexpr,
):
    feature = first_feature + tl.arange(0, SHAPE.features)[:, None]
    row = weight_row(feature, SHAPE)
    x_ptr += tl.arange(0, SHAPE.block)[:, None]
    place = tl.arange(0, PAIRS)[None, :]
    rows_ptr = x_ptr + input_rows(pairs_ptr, place, count, SHAPE)
    first = tl.zeros((feature.shape[0], PAIRS), tl.float32)
    second = first
    if EXTRA:
        extra_place = PAIRS + tl.arange(0, EXTRA)[None, :]
        extra_rows_ptr = x_ptr + input_rows(pairs_ptr, extra_place, count, SHAPE)
        extra_first = tl.zeros((feature.shape[0], EXTRA), tl.float32)
        extra_second = extra_first
    for step in range(SHAPE.inputs // SHAPE.block):
        x = tl.load(rows_ptr + step * SHAPE.block)
        first_weights = _load_weights(values_ptr, scales_ptr, expert, row, step, SHAPE)
        second_weights = _load_weights(values_ptr, scales_ptr, expert, row + SHAPE.half, step, SHAPE)
        first, second = tl.dot(first_weights, x, first), tl.dot(second_weights, x, second)
        if EXTRA:
            x = tl.load(extra_rows_ptr + step * SHAPE.block)
            extra_first, extra_second = tl.dot(first_weights, x, extra_first), tl.dot(second_weights, x, extra_second)
    SCALE: tl.constexpr = 1.0 if scales_ptr is None else HEADROOM
    store(out_ptr, finish(first * SCALE, second * SCALE, SHAPE), pairs_ptr, place, count, feature, SHAPE)
    if EXTRA:
        results = finish(extra_first * SCALE, extra_second * SCALE, SHAPE)
        store(out_ptr, results, pairs_ptr, extra_place, count, feature, SHAPE)


@triton.jit(do_not_specialize=["capacity"])
def k3_grouped_gemm(x_ptr, values_ptr, scales_ptr, out_ptr, counts_ptr, lists_ptr, capacity, SHAPE: tl.constexpr):
    experts = tl.arange(0, triton.next_power_of_2(SHAPE.experts))
    walk_tiles((x_ptr, values_ptr, scales_ptr, out_ptr), counts_ptr, lists_ptr, capacity, experts, SHAPE, _multiply)


def grouped_gemm(
    x: torch.Tensor,
    weights: ExpertWeights,
    counts: torch.Tensor,
    lists: torch.Tensor,
    choices: list[Tiles],
    *,
    reorder: bool = False,
    activation: Activation | None = None,
) -> torch.Tensor:
    """A row for every pair, of which those in `lists[expert, : counts[expert]]` are written. The caller checks shapes.

    `x` has a row for every pair or for every token. `reorder` leaves the outputs in the order that MXFP4 weights want.
    The first of the `choices` runs, and the others are compiled with it.
    """
    num_experts, num_pairs = lists.shape
    half, inputs = weights.values.shape[-2] // 2, x.shape[1]
    out = x.new_empty(num_pairs, half if activation else 2 * half)
    kernel = k3_grouped_gemm_mxfp4_hopper if weights.scales is not None and target_card().gluon else k3_grouped_gemm
    epilogue = (True, activation.beta, activation.linear_beta) if activation else (False, None, None)
    problem = num_experts, inputs, half, num_pairs // x.shape[0], reorder, *epilogue
    for tiles in choices:
        shape = Shape(*problem, *tiles[:4], tiles.num_stages)
        grid = (min(num_experts, num_pairs) * half // tiles.features if tiles is choices[0] else 0,)
        options = {"num_warps": tiles.num_warps, "num_stages": tiles.num_stages}
        launch(kernel, grid, x, *weights, out, counts, lists, num_pairs, shape, **options)
    return out
