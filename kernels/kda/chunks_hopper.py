"""The chunks of `chunks.py` on Hopper, in two warpgroups: one factors them, and one does what comes before and after.

They run beside the scan and share its instruction cache, so their loops are kept short and are not unrolled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from profile_run.kernels.kda.chunks import CHUNK, HALF, QUARTER, chunk_decay, steps_from
from profile_run.kernels.kda.gates import inverse_length, sigmoid
from profile_run.kernels.kda.layouts import copy_indices, indices
from profile_run.kernels.kda.rings_hopper import (
    DIM,
    PART,
    STAGES,
    VECTOR,
    WIDE_ROWS,
    fetch,
    part_of,
    signal,
    wait_for,
)

_BY_CHANNELS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8]))
_BY_TOKENS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_BY_HALVES = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))
_HALF_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value, 16]))
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _dot(a, b, addend):
    """In the addend's layout."""
    LAYOUT: gl.constexpr = addend.type.layout
    left = gl.convert_layout(a, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
    return hopper.mma_v2(left, gl.convert_layout(b, gl.DotOperandLayout(1, LAYOUT, 2), assert_trivial=True), addend)


@gluon.jit
def _over(top, bottom):
    return gl.reshape(gl.permute(gl.join(top, bottom), (2, 0, 1)), (2 * top.shape[0], top.shape[1]))


@gluon.jit
def _top_and_bottom(tile):
    return gl.split(gl.permute(gl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), (1, 2, 0)))


@gluon.jit
def _beside(left, right):
    return gl.reshape(gl.permute(gl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@gluon.jit
def left_and_right(tile, LAYOUT: gl.constexpr):
    left, right = gl.split(gl.permute(gl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def _each_row(rows):
    """Eight equal rows as sixteen."""
    return gl.convert_layout(_over(rows, rows), _BY_CHANNELS, assert_trivial=True)


@gluon.jit
def _split_half(inputs, stage, part, FIRST: gl.constexpr):
    """Half a chunk's k and q decayed from its middle, its k decayed to there, and the decays of its two quarters."""
    k_over_q, logits, scales, _gated = inputs
    i, j = indices(HALF, HALF, gl.DotOperandLayout(0, _BY_CHANNELS, 2))
    g = part_of(logits, stage, part, gl.float16).slice(FIRST, HALF).load(gl.DotOperandLayout(1, _BY_CHANNELS, 2))
    zeros = gl.zeros([HALF, PART], gl.float32, _BY_CHANNELS)
    exponent = _dot(steps_from(QUARTER, i, j), g, zeros)
    early, late = _top_and_bottom(gl.exp2(_dot((i // QUARTER == j // QUARTER).to(gl.float16), g, zeros)))
    k = part_of(k_over_q, stage, part).slice(FIRST, HALF).load(_BY_CHANNELS).to(gl.float32)
    q = part_of(k_over_q, stage, part).slice(CHUNK + FIRST, HALF).load(_BY_CHANNELS).to(gl.float32)
    k *= scales.index(stage).slice(FIRST, HALF).load(gl.SliceLayout(1, _BY_CHANNELS))[:, None]
    q *= scales.index(stage).slice(CHUNK + FIRST, HALF).load(gl.SliceLayout(1, _BY_CHANNELS))[:, None]
    return k * gl.exp2(exponent), q * gl.exp2(exponent), k * gl.exp2(-exponent), early, late


@gluon.jit
def _rounded(top, bottom):
    return _over(top.to(gl.bfloat16), bottom.to(gl.bfloat16))


@gluon.jit
def _start_product(rows, columns):
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns.shape[0], 16])
    unset = gl.zeros([2 * CHUNK, gl.constexpr(columns.shape[0])], gl.float32, LAYOUT)
    return hopper.warpgroup_mma(rows, columns.permute((1, 0)), unset, use_acc=False, is_async=True)


@gluon.jit
def factor_chunks(rings, count):
    """A warpgroup applies the decays to q and k, and multiplies them. The operands take the place of the inputs."""
    inputs, unsolved, ready = rings
    k_over_q, logits, _scales, gated = inputs
    probes, keys, decays, _mixes, _solved, scanned = ready
    across = gl.allocate_shared_memory(gl.bfloat16, [1, HALF, DIM], WIDE_ROWS)
    for chunk in range(gl.cdiv(count, CHUNK)):
        stage = chunk % STAGES
        wait_for(gated, chunk)
        wait_for(scanned, chunk - STAGES)
        for part in range(gl.minimum(count + 1, DIM // PART)):
            k0, q0, to_middle0, first, second = _split_half(inputs, stage, part, 0)
            k1, q1, to_middle1, third, fourth = _split_half(inputs, stage, part, HALF)
            # One quarter at a time, because the decay of two together can underflow where this does not.
            to_later_middle = to_middle0 * _each_row(second) * _each_row(third)
            part_of(k_over_q, stage, part).store(_over(_rounded(k0, k1), _rounded(q0, q1)))
            part_of(logits, stage, part).store(_rounded(to_middle0, to_middle1))
            part_of(across, 0, part).store(to_later_middle.to(gl.bfloat16))
            three = first * second * third
            decays.index(stage * (DIM // PART) + part).store(three * fourth)
            before0, before1, after = _each_row(first), _each_row(three), _each_row(fourth)
            so_far = _over(_rounded(k0 * before0, k1 * before1), _rounded(q0 * before0, q1 * before1))
            part_of(probes, stage, part).store(so_far)
            part_of(keys, stage, part).store(_rounded(to_later_middle * after, to_middle1 * after))
        hopper.fence_async_shared()
        gl.thread_barrier()
        rows = k_over_q.index(stage)
        started = _start_product(rows, logits.index(stage)), _start_product(rows, across.index(0))
        within, between = hopper.warpgroup_mma_wait(0, started)
        left, right = left_and_right(within, _HALF_PRODUCT)
        row, _ = indices(2 * CHUNK, HALF, _HALF_PRODUCT)
        unsolved[0].index(stage).store(_beside(gl.where(row & HALF == 0, left, between), right).to(gl.float16))
        signal(unsolved[1], chunk)


@gluon.jit
def _gate(inputs, chunk, count, bias, a_log, LOWER_BOUND: gl.constexpr):
    """Turn the logits into g, and find the scale that normalises each row of k and q."""
    k_over_q, logits, scales, gated = inputs
    stage = chunk % STAGES
    x = k_over_q.index(stage).load(gl.DotOperandLayout(0, _BY_TOKENS, 2))
    ones = gl.full([DIM, QUARTER], 1.0, gl.bfloat16, gl.DotOperandLayout(1, _BY_TOKENS, 2))
    squares = gl.max(_dot(x * x, ones, gl.zeros([2 * CHUNK, QUARTER], gl.float32, _BY_TOKENS)), 1)  # equal columns
    row = gl.arange(0, 2 * CHUNK, squares.type.layout)
    token, _ = copy_indices(CHUNK, DIM, 8, 16)
    g = chunk_decay(
        logits.index(stage).load(token.type.layout), bias, a_log, token < count - chunk * CHUNK, LOWER_BOUND
    )
    logits.index(stage)._reinterpret(gl.float16, [CHUNK, DIM], WIDE_ROWS).store(g)
    scales.index(stage).store(inverse_length(squares) * gl.where(row < CHUNK, 1.0, DIM**-0.5))
    signal(gated, chunk)


@gluon.jit
def _by_warp(tile):
    return gl.convert_layout(gl.reshape(tile, (4, HALF, HALF)), _BY_HALVES, assert_trivial=True)


@gluon.jit
def _invert_blocks(lower):
    """(I + L)^-1 as in `chunks.py`, for each warp's 16 rows.

    A right operand has the registers of its transpose as a result, so keeping both spares any trip through memory.
    """
    i = gl.arange(0, HALF, gl.SliceLayout(0, gl.SliceLayout(2, _BY_HALVES)))[None, :, None]
    j = gl.arange(0, HALF, gl.SliceLayout(0, gl.SliceLayout(1, _BY_HALVES)))[None, None, :]
    zeros = gl.zeros([4, HALF, HALF], gl.float32, _BY_HALVES)
    inverse = gl.where(i == j, 1.0, zeros)
    flipped = inverse
    for level in gl.static_range(4):
        between = gl.where(((i ^ j) >> level == 1) & (j < i), _by_warp(-lower), 0.0).to(gl.float16)
        through = _dot(flipped.to(gl.float16), gl.permute(between, (0, 2, 1)), zeros).to(gl.float16)
        rounded = inverse.to(gl.float16)
        inverse = _dot(rounded, gl.permute(through, (0, 2, 1)), inverse)
        if level < 3:
            flipped = _dot(through, gl.permute(rounded, (0, 2, 1)), flipped)
    return gl.convert_layout(gl.reshape(inverse, (2 * CHUNK, HALF)), _BY_TOKENS, assert_trivial=True)


@gluon.jit
def _solve(products, mixes, betas):
    """T over P, from the products. Each warp has a quarter of the rows, and the last two discard their inverses."""
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, _BY_TOKENS, 2)
    i, j = indices(2 * CHUNK, HALF, _BY_TOKENS)
    first_half = i & HALF == 0
    beta_i = betas.load(gl.SliceLayout(1, _BY_TOKENS))[:, None]
    early, late = betas.slice(0, HALF), betas.slice(HALF, HALF)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, _BY_TOKENS)
    beta_j = gl.where(first_half, early.load(COLUMNS)[None, :], late.load(COLUMNS)[None, :])
    left, right = left_and_right(products.load(_BY_TOKENS).to(gl.float32), _BY_TOKENS)
    diagonal = gl.where(first_half, left, right)
    blocks = _invert_blocks(diagonal * beta_i) * beta_j
    rounded = blocks.to(gl.float16)
    top = gl.allocate_shared_memory(gl.float16, rounded.shape, gl.NVMMASharedLayout(32, 16), rounded).slice(0, HALF)
    zeros = gl.zeros(rounded.shape, gl.float32, _BY_TOKENS)
    through = _dot(rounded, products.slice(HALF, HALF).slice(0, HALF, dim=1).load(RIGHT), zeros)
    corner = gl.where(i < CHUNK, -_dot(through.to(gl.float16), top.load(RIGHT), zeros), left).to(gl.bfloat16)
    diagonal = gl.where(i < CHUNK, blocks, gl.where(j <= i % HALF, diagonal, 0.0)).to(gl.bfloat16)
    mixes.store(
        _beside(gl.where(first_half, diagonal, corner), gl.where(first_half, gl.zeros_like(diagonal), diagonal))
    )


@gluon.jit
def _fetch_inputs(inputs, pointers, strides, chunk, count):
    k_over_q, logits = inputs[0].index(chunk % STAGES), inputs[1].index(chunk % STAGES)
    fetch(k_over_q.slice(0, CHUNK), pointers[0], strides[0], chunk, count)
    fetch(k_over_q.slice(CHUNK, CHUNK), pointers[1], strides[1], chunk, count)
    fetch(logits, pointers[2], strides[2], chunk, count)
    async_copy.commit_group()


@gluon.jit
def gate_and_solve_chunks(rings, pointers, strides, dt_bias_ptr, a_log, count, LOWER_BOUND: gl.constexpr):
    """Fetch k, q, f and beta, gate each chunk before it is factored, and solve it afterwards."""
    inputs, unsolved, ready = rings
    products, factored = unsolved
    _probes, _keys, _decays, mixes, solved, _scanned = ready
    bias = gl.load(dt_bias_ptr + copy_indices(CHUNK, DIM, 8, 16)[1])
    for early in range(STAGES - 1):
        _fetch_inputs(inputs, pointers, strides, early, count)
    for chunk in range(gl.cdiv(count, CHUNK) + 1):
        token = (chunk - 1) * CHUNK + gl.arange(0, 2 * CHUNK, _LANES) % CHUNK
        beta_ptr = pointers[3] + token.to(gl.int64) * strides[3]
        beta = gl.load(beta_ptr, mask=(token >= 0) & (token < count), other=-float("inf"))
        if chunk * CHUNK < count:
            async_copy.wait_group(STAGES - 2)
            _gate(inputs, chunk, count, bias, a_log, LOWER_BOUND)
        betas = gl.allocate_shared_memory(gl.float32, [2 * CHUNK], VECTOR, sigmoid(beta.to(gl.float32)))
        wait_for(factored, chunk - 1)
        _fetch_inputs(inputs, pointers, strides, chunk + (STAGES - 1), count)
        if chunk > 0:
            _solve(products.index((chunk - 1) % STAGES), mixes.index((chunk - 1) % STAGES), betas)
            hopper.fence_async_shared()
            signal(solved, chunk - 1)
    async_copy.wait_group(0)
