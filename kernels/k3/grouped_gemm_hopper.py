"""The MXFP4 grouped GEMM on Hopper, in Gluon.

Plain Triton sends the unpacked weights through shared memory. Here each thread unpacks just the values that the tensor
cores take from its registers, and unpacks one half's while the other half's are being multiplied.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from profile_run.kernels.k3.expert_tiles import finish, input_rows, store, walk_tiles, weight_row
from profile_run.kernels.k3.mxfp4 import HEADROOM, RUN, unpack

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# A warpgroup's product takes as long for a few columns as for 64, and a warp's does not.
_MAX_WARP_PAIRS = gl.constexpr(16)


@gluon.constexpr_function
def _words_layout(rows: int) -> gl.DistributedLinearLayout:
    """The rows of a left operand, with 4 adjacent words to a thread."""
    warps = [[16 << bit, 0] for bit in range((rows // 32).bit_length())]
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]], warps, [], [rows, 16]
    )


@gluon.constexpr_function
def _mma_layout(rows: int, pairs: int) -> gl.NVMMADistributedLayout:
    if pairs <= _MAX_WARP_PAIRS:
        return gl.NVMMADistributedLayout([2, 0], [rows // 16, 1], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, 1], [16, pairs, 16])


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, VECTOR: gl.constexpr, LANES: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _input_ring(x_ptr, pairs_ptr, count, FIRST: gl.constexpr, PAIRS: gl.constexpr, SHAPE: gl.constexpr):
    place, column = _indices(PAIRS, RUN, 8, 8)
    ring = gl.allocate_shared_memory(gl.bfloat16, [SHAPE.stages, PAIRS, RUN], gl.NVMMASharedLayout(128, 16))
    return ring, x_ptr + input_rows(pairs_ptr, FIRST + place, count, SHAPE) + column


@gluon.jit
def _fetch(inputs, weights, run, SHAPE: gl.constexpr):
    words, words_ptr, scales, scales_ptr = weights
    if run < SHAPE.inputs // RUN:
        slot = run % SHAPE.stages
        for half in gl.static_range(2):
            async_copy.async_copy_global_to_shared(
                words.index(2 * slot + half), words_ptr + (2 * run + half) * (16 * SHAPE.half)
            )
        async_copy.async_copy_global_to_shared(scales.index(slot), scales_ptr + run * (2 * SHAPE.half))
        for part in gl.static_range(len(inputs)):
            async_copy.async_copy_global_to_shared(inputs[part][0].index(slot), inputs[part][1] + run * RUN)
    async_copy.commit_group()


@gluon.jit
def _start_products(weights, scales, inputs, slot, totals):
    WORDS: gl.constexpr = _words_layout(weights.shape[0])
    word = gl.arange(0, 16, gl.SliceLayout(0, WORDS))[None, :]
    values = unpack(weights.load(WORDS), scales.load(WORDS), word, PTX=True)
    started = ()
    for part in gl.static_range(len(inputs)):
        left = gl.convert_layout(values, gl.DotOperandLayout(0, totals[part].type.layout, 2), assert_trivial=True)
        right = inputs[part][0].index(slot).permute((1, 0))
        if right.shape[1] <= _MAX_WARP_PAIRS:
            started += (
                hopper.mma_v2(left, right.load(gl.DotOperandLayout(1, totals[part].type.layout, 2)), totals[part]),
            )
        else:
            started += (hopper.warpgroup_mma(left, right, totals[part], is_async=True),)
    return started


@gluon.jit
def _multiply(
    x_ptr,
    values_ptr,
    scales_ptr,
    out_ptr,
    pairs_ptr,
    count,
    expert,
    first_feature,
    PAIRS: gl.constexpr,
    EXTRA: gl.constexpr,
    SHAPE: gl.constexpr,
):
    ROWS: gl.constexpr = SHAPE.features
    first_row = expert * (SHAPE.inputs // RUN * 2 * SHAPE.half)
    row, word = _indices(ROWS, 16, 4, 4)
    words_ptr = values_ptr.to(gl.pointer_type(gl.int32))
    words_ptr += (first_row + weight_row(first_feature + row, SHAPE)) * 16 + word
    row, _ = _indices(2 * ROWS, 1, 1, 1)
    row = first_row + row // ROWS * SHAPE.half + weight_row(first_feature + row % ROWS, SHAPE)
    words = gl.allocate_shared_memory(gl.int32, [2 * SHAPE.stages, ROWS, 16], _PLAIN)
    scales = gl.allocate_shared_memory(gl.int32, [SHAPE.stages, 2 * ROWS, 1], _PLAIN)
    weights = words, words_ptr, scales, scales_ptr.to(gl.pointer_type(gl.int32)) + row
    inputs = (_input_ring(x_ptr, pairs_ptr, count, 0, PAIRS, SHAPE),)
    first = (gl.zeros([ROWS, PAIRS], gl.float32, _mma_layout(ROWS, PAIRS)),)
    if EXTRA:
        inputs += (_input_ring(x_ptr, pairs_ptr, count, PAIRS, EXTRA, SHAPE),)
        first += (gl.zeros([ROWS, EXTRA], gl.float32, _mma_layout(ROWS, EXTRA)),)
    second = first

    for early in range(SHAPE.stages - 1):
        _fetch(inputs, weights, early, SHAPE)
    # The count is always positive. It keeps Triton from unrolling a loop of one run, which it then fails to compile.
    for run in range(gl.minimum(count, 1) if SHAPE.inputs == RUN else SHAPE.inputs // RUN):
        async_copy.wait_group(SHAPE.stages - 2)
        _fetch(inputs, weights, run + (SHAPE.stages - 1), SHAPE)
        slot = run % SHAPE.stages
        started = _start_products(words.index(2 * slot), scales.index(slot).slice(0, ROWS), inputs, slot, first)
        started += _start_products(
            words.index(2 * slot + 1), scales.index(slot).slice(ROWS, ROWS), inputs, slot, second
        )
        totals = started if PAIRS <= _MAX_WARP_PAIRS else hopper.warpgroup_mma_wait(0, started)
        first, second = totals[: len(inputs)], totals[len(inputs) :]

    for part in gl.static_range(len(inputs)):
        place, feature = _indices(first[part].shape[1], ROWS, 8, 8)
        finished = finish(first[part] * HEADROOM, second[part] * HEADROOM, SHAPE)
        results = ()
        for half in gl.static_range(len(finished)):
            results += (gl.convert_layout(gl.permute(finished[half], (1, 0)), place.type.layout),)
        store(out_ptr, results, pairs_ptr, part * PAIRS + place, count, first_feature + feature, SHAPE)


@gluon.jit(do_not_specialize=["capacity"])
def k3_grouped_gemm_mxfp4_hopper(
    x_ptr, values_ptr, scales_ptr, out_ptr, counts_ptr, lists_ptr, capacity, SHAPE: gl.constexpr
):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    experts = gl.arange(0, triton.next_power_of_2(SHAPE.experts), LAYOUT)
    walk_tiles((x_ptr, values_ptr, scales_ptr, out_ptr), counts_ptr, lists_ptr, capacity, experts, SHAPE, _multiply)
