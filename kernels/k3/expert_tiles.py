"""How the grouped GEMMs share out their work, and what they do with a finished tile.

A pair is a token and one of its choices. Each expert has a list of its pairs; a program gathers their input rows and
scatters their output rows, so nothing is sorted or copied. The weights are the left operand, which may come from
registers, where MXFP4 is unpacked, and which lets a tile have as few as 16 pairs.

A program takes the same features from both halves of the matrix: for w1 over w3, a gate and its up.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from profile_run.kernels.k3.activation import activate
from profile_run.kernels.k3.mxfp4 import input_at


class Shape(NamedTuple):
    """What a grouped GEMM is compiled for."""

    experts: int
    inputs: int
    half: int  # of the outputs
    pairs_per_row: int  # of the input: the number of choices if it has a row for each token, else 1
    reorder: bool  # leave the outputs in the order that MXFP4 weights want of their inputs
    activated: bool
    beta: float | None
    linear_beta: float | None
    pairs: int  # in a tile
    extra_pairs: int  # in a second tile beside it, for a size between two powers of two
    features: int  # in a tile, from each half
    block: int  # inputs fetched at once
    stages: int


@triton.jit
def walk_tiles(tensors, counts_ptr, lists_ptr, capacity, experts, SHAPE: tl.constexpr, MULTIPLY: tl.constexpr):
    """Call `MULTIPLY` on this program's tiles. The host cannot know their number, so there may be several, or none."""
    BLOCKS: tl.constexpr = SHAPE.half // SHAPE.features
    TILE: tl.constexpr = SHAPE.pairs + SHAPE.extra_pairs
    first_feature = tl.program_id(0) % BLOCKS * SHAPE.features
    tiles = (tl.load(counts_ptr + experts, mask=experts < SHAPE.experts, other=0) + (TILE - 1)) // TILE
    ends = tl.cumsum(tiles, 0)
    for tile in range(tl.program_id(0) // BLOCKS, tl.sum(tiles, 0), tl.num_programs(0) // BLOCKS):
        expert = tl.sum((ends <= tile).to(tl.int32), 0).to(tl.int64)
        done = (tile - tl.sum(tl.where(ends <= tile, tiles, 0), 0)) * TILE
        count = tl.load(counts_ptr + expert) - done
        work = lists_ptr + expert * capacity + done, count, expert, first_feature
        if SHAPE.extra_pairs > 0 and count <= SHAPE.extra_pairs:
            MULTIPLY(*tensors, *work, SHAPE.extra_pairs, 0, SHAPE)
        else:
            MULTIPLY(*tensors, *work, SHAPE.pairs, SHAPE.extra_pairs, SHAPE)


@triton.jit
def input_rows(pairs_ptr, place, count, SHAPE: tl.constexpr):
    """Where the pairs' input rows start. Places past the end repeat the last pair, so no load needs a mask."""
    return (tl.load(pairs_ptr + tl.minimum(place, count - 1)) // SHAPE.pairs_per_row).to(tl.int64) * SHAPE.inputs


@triton.jit
def weight_row(feature, SHAPE: tl.constexpr):
    return input_at(feature) if SHAPE.reorder else feature


@triton.jit
def finish(first, second, SHAPE: tl.constexpr):
    """The tiles to store, `SHAPE.half` columns apart."""
    if SHAPE.activated:
        results = (activate(first, second, SHAPE.beta, SHAPE.linear_beta).to(tl.bfloat16),)
    else:
        results = first.to(tl.bfloat16), second.to(tl.bfloat16)
    return results


@triton.jit
def store(out_ptr, results, pairs_ptr, place, count, feature, SHAPE: tl.constexpr):
    pair = tl.load(pairs_ptr + place, mask=place < count, other=0).to(tl.int64)
    for i in tl.static_range(len(results)):
        tl.store(out_ptr + (pair * len(results) + i) * SHAPE.half + feature, results[i], mask=place < count)
