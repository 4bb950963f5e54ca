"""The MXFP4 grouped GEMM on Hopper, in Gluon.

Plain Triton sends the unpacked weights through shared memory. Here each thread unpacks just the values that the tensor
cores take from its registers, and unpacks the next ones while those are being multiplied.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from profile_run.kernels.k3.expert_tiles import finish, input_rows, store, walk_tiles, weight_row
from profile_run.kernels.k3.mxfp4 import HEADROOM, RUN, unpack
from profile_run.kernels.kda.layouts import copy_indices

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
def _input_ring(x_ptr, pairs_ptr, count, FIRST: gl.constexpr, PAIRS: gl.constexpr, SHAPE: gl.constexpr):
    place, column = copy_indices(PAIRS, RUN)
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
def _unpacked(weights, slot, HALF: gl.constexpr):
    """A run of one half of the matrix."""
    words, scales = weights[0], weights[2]
    ROWS: gl.constexpr = words.shape[1]
    LAYOUT: gl.constexpr = _words_layout(ROWS)
    word = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :]
    scale = scales.index(slot).slice(HALF * ROWS, ROWS).load(LAYOUT)
    return unpack(words.index(2 * slot + HALF).load(LAYOUT), scale, word, PTX=True)


@gluon.jit
def _sum_by_warps(inputs, weights, first, num_runs, SHAPE: gl.constexpr):
    LAYOUT: gl.constexpr = first[0].type.layout
    totals = first[0], first[0]
    for run in range(num_runs):
        async_copy.wait_group(SHAPE.stages - 2)
        _fetch(inputs, weights, run + (SHAPE.stages - 1), SHAPE)
        slot = run % SHAPE.stages
        right = inputs[0][0].index(slot).permute((1, 0)).load(gl.DotOperandLayout(1, LAYOUT, 2))
        sums = ()
        for half in gl.static_range(2):
            left = gl.convert_layout(_unpacked(weights, slot, half), gl.DotOperandLayout(0, LAYOUT, 2), True)
            sums += (hopper.mma_v2(left, right, totals[half]),)
        totals = sums
    return totals[:1], totals[1:]


@gluon.jit
def _start_products(values, inputs, slot, totals, FIRST: gl.constexpr):
    """Over half a run's inputs, from `FIRST` on: there are not the registers to unpack whole runs ahead."""
    halves = gl.split(gl.permute(gl.reshape(values, (values.shape[0], 2, RUN // 2)), (0, 2, 1)))
    started = ()
    for part in gl.static_range(len(inputs)):
        right = inputs[part][0].index(slot).slice(FIRST, RUN // 2, dim=1).permute((1, 0))
        left = gl.convert_layout(
            halves[2 * FIRST // RUN], gl.DotOperandLayout(0, _mma_layout(values.shape[0], right.shape[1]), 2), True
        )
        started += (hopper.warpgroup_mma(left, right, totals[part], is_async=True),)
    return started


@gluon.jit
def _wait(totals, OUTSTANDING: gl.constexpr):
    finished = hopper.warpgroup_mma_wait(OUTSTANDING, totals)
    if len(totals) == 1:
        finished = (finished,)
    return finished


@gluon.jit
def _sum_by_warpgroups(inputs, weights, first, num_runs, SHAPE: gl.constexpr):
    """After starting each product, it waits for the one before."""
    PARTS: gl.constexpr = len(inputs)
    second = ()
    for part in gl.static_range(PARTS):
        second += (hopper.warpgroup_mma_init(first[part]),)
    for run in range(num_runs):
        async_copy.wait_group(SHAPE.stages - 2)
        slot = run % SHAPE.stages
        values = _unpacked(weights, slot, 0)
        started = _start_products(values, inputs, slot, first, 0)
        finished = _wait(second, PARTS)
        gl.thread_barrier()  # every warpgroup has now left the slot before this one
        _fetch(inputs, weights, run + (SHAPE.stages - 1), SHAPE)
        started = _start_products(values, inputs, slot, started, RUN // 2)
        finished = _wait(finished, PARTS)
        values = _unpacked(weights, slot, 1)
        second = _start_products(values, inputs, slot, finished, 0)
        first = _wait(started, PARTS)
        second = _start_products(values, inputs, slot, second, RUN // 2)
        first = _wait(first, PARTS)
    return first, _wait(second, 0)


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
    row, word = copy_indices(ROWS, 16, 4, 4)
    words_ptr = values_ptr.to(gl.pointer_type(gl.int32))
    words_ptr += (first_row + weight_row(first_feature + row, SHAPE)) * 16 + word
    row, _ = copy_indices(2 * ROWS, 1, 1, 1)
    row = first_row + row // ROWS * SHAPE.half + weight_row(first_feature + row % ROWS, SHAPE)
    words = gl.allocate_shared_memory(gl.int32, [2 * SHAPE.stages, ROWS, 16], _PLAIN)
    scales = gl.allocate_shared_memory(gl.int32, [SHAPE.stages, 2 * ROWS, 1], _PLAIN)
    weights = words, words_ptr, scales, scales_ptr.to(gl.pointer_type(gl.int32)) + row
    inputs = (_input_ring(x_ptr, pairs_ptr, count, 0, PAIRS, SHAPE),)
    first = (gl.zeros([ROWS, PAIRS], gl.float32, _mma_layout(ROWS, PAIRS)),)
    if EXTRA:
        inputs += (_input_ring(x_ptr, pairs_ptr, count, PAIRS, EXTRA, SHAPE),)
        first += (gl.zeros([ROWS, EXTRA], gl.float32, _mma_layout(ROWS, EXTRA)),)

    for early in range(SHAPE.stages - 1):
        _fetch(inputs, weights, early, SHAPE)
    # The count is always positive. It keeps Triton from unrolling a loop of one run, which it then fails to compile.
    num_runs = gl.minimum(count, 1) if SHAPE.inputs == RUN else SHAPE.inputs // RUN
    if PAIRS <= _MAX_WARP_PAIRS:
        first, second = _sum_by_warps(inputs, weights, first, num_runs, SHAPE)
    else:
        first, second = _sum_by_warpgroups(inputs, weights, first, num_runs, SHAPE)

    for part in gl.static_range(len(inputs)):
        place, feature = copy_indices(first[part].shape[1], ROWS)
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
