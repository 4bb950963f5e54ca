"""The chunks of `chunks.py` on Hopper. Each is fetched, gated, factored and solved, by warps that run side by side.

All of them and the scan share an instruction cache that holds little more than their loops, so those are kept short.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from profile_run.kernels.kda.chunks import CHUNK, HALF, QUARTER, chunk_decay, steps_from
from profile_run.kernels.kda.gates import inverse_length, sigmoid
from profile_run.kernels.kda.layouts import indices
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
def gate_chunk(inputs, chunk, count, biases, a_log, LOWER_BOUND: gl.constexpr):
    """Turn the logits into g, and find the scale that normalises each row of k and q."""
    k_over_q, logits, _across, scales = inputs
    stage = chunk % STAGES
    LOGITS: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [0, 1])
    token, _ = indices(CHUNK, DIM, LOGITS)
    f, bias = logits.index(stage).load(LOGITS), biases.load(gl.SliceLayout(0, LOGITS))[None, :]
    x = k_over_q.index(stage).load(ROWS).to(gl.float32)
    g = chunk_decay(f, bias, a_log, token < count - chunk * CHUNK, LOWER_BOUND)
    row = gl.arange(0, 2 * CHUNK, gl.SliceLayout(1, ROWS))
    scale = inverse_length(gl.sum(x * x, 1)) * gl.where(row < CHUNK, 1.0, DIM**-0.5)
    logits.index(stage)._reinterpret(gl.float16, [CHUNK, DIM], WIDE_ROWS).store(g)
    scales.index(stage).store(scale)


@gluon.jit
def _each_row(rows):
    """Eight equal rows as sixteen."""
    return gl.convert_layout(_over(rows, rows), _BY_CHANNELS, assert_trivial=True)


@gluon.jit
def _split_half(inputs, stage, part, FIRST: gl.constexpr):
    """Half a chunk's k and q decayed from its middle, its k decayed to there, and the decays of its two quarters."""
    k_over_q, logits, _across, scales = inputs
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
def factor_chunks(rings, count):
    """A warpgroup applies the decays to q and k. The operands of their products take the place of the inputs."""
    inputs, ready, signals = rings
    k_over_q, logits, across, _scales = inputs
    probes, keys, decays, _mixes = ready
    _fetched, gated, factored, _solved = signals
    for chunk in range(gl.cdiv(count, CHUNK)):
        stage = chunk % STAGES
        wait_for(gated, chunk)
        for part in range(gl.minimum(count + 1, DIM // PART)):  # a bound that the compiler cannot unroll
            k0, q0, to_middle0, first, second = _split_half(inputs, stage, part, 0)
            k1, q1, to_middle1, third, fourth = _split_half(inputs, stage, part, HALF)
            # One quarter at a time, because the decay of two together can underflow where this does not.
            to_later_middle = to_middle0 * _each_row(second) * _each_row(third)
            part_of(k_over_q, stage, part).store(_over(_rounded(k0, k1), _rounded(q0, q1)))
            part_of(logits, stage, part).store(_rounded(to_middle0, to_middle1))
            part_of(across, stage, part).store(to_later_middle.to(gl.bfloat16))
            three = first * second * third
            decays.index(stage * (DIM // PART) + part).store(three * fourth)
            before0, before1, after = _each_row(first), _each_row(three), _each_row(fourth)
            so_far = _over(_rounded(k0 * before0, k1 * before1), _rounded(q0 * before0, q1 * before1))
            part_of(probes, stage, part).store(so_far)
            part_of(keys, stage, part).store(_rounded(to_later_middle * after, to_middle1 * after))
        hopper.fence_async_shared()
        signal(factored, chunk)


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
    lower = gl.where(j < i, _by_warp(-lower), 0.0).to(gl.float16)
    for level in gl.static_range(4):
        between = lower * ((i ^ j) >> level == 1).to(gl.float16)  # selecting would run out of predicates
        through = _dot(flipped.to(gl.float16), gl.permute(between, (0, 2, 1)), zeros).to(gl.float16)
        rounded = inverse.to(gl.float16)
        inverse = _dot(rounded, gl.permute(through, (0, 2, 1)), inverse)
        if level < 3:
            flipped = _dot(through, gl.permute(rounded, (0, 2, 1)), flipped)
    return gl.convert_layout(gl.reshape(inverse, (2 * CHUNK, HALF)), _BY_TOKENS, assert_trivial=True)


@gluon.jit
def _share(tile):
    return gl.allocate_shared_memory(tile.dtype, tile.shape, gl.NVMMASharedLayout(32, 16), tile)


@gluon.jit
def _solve(within, across, betas):
    """T over P, from L without beta over P. Each warp has 16 rows, and the last two discard their inverses."""
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, _BY_TOKENS, 2)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, _BY_TOKENS)
    i, j = indices(2 * CHUNK, HALF, _BY_TOKENS)
    early = i & HALF == 0
    left, right = left_and_right(within, _BY_TOKENS)
    diagonal, across = gl.where(early, left, right), gl.convert_layout(across, _BY_TOKENS, assert_trivial=True)
    lower_corner = _share(across.to(gl.float16)).slice(HALF, HALF)
    inverse = _invert_blocks(diagonal * betas.load(gl.SliceLayout(1, _BY_TOKENS))[:, None])
    first, second = betas.slice(0, HALF).load(COLUMNS), betas.slice(HALF, HALF).load(COLUMNS)
    blocks = inverse * gl.where(early, first[None, :], second[None, :])
    top, zeros = _share(blocks.to(gl.float16)).slice(0, HALF), gl.zeros_like(blocks)
    through = _dot(blocks.to(gl.float16), lower_corner.load(RIGHT), zeros)
    corner = gl.where(i < CHUNK, _dot((-through).to(gl.float16), top.load(RIGHT), zeros), across)
    diagonal = gl.where(j <= i % HALF, gl.where(i < CHUNK, blocks, diagonal), 0.0)
    return _beside(gl.where(early, diagonal, corner), gl.where(early, 0.0, diagonal)).to(gl.bfloat16)


@gluon.jit
def _fetch_inputs(inputs, fetched, pointers, strides, chunk, count):
    if chunk * CHUNK < count:
        stage = chunk % STAGES
        fetch(inputs[0].index(stage).slice(0, CHUNK), pointers[0], strides[0], chunk, count)
        fetch(inputs[0].index(stage).slice(CHUNK, CHUNK), pointers[1], strides[1], chunk, count)
        fetch(inputs[1].index(stage), pointers[2], strides[2], chunk, count)
        async_copy.mbarrier_arrive(fetched.index(stage), increment_count=False)


@gluon.jit
def _load_betas(pointer, stride, chunk, count):
    """The chunk's logits, twice over."""
    token = chunk * CHUNK + gl.arange(0, 2 * CHUNK, _LANES) % CHUNK
    return gl.load(pointer + token.to(gl.int64) * stride, mask=token < count, other=-float("inf"))


@gluon.jit
def start_product(rows, columns):
    """`rows` times the transpose of `columns`, for `warpgroup_mma_wait`."""
    COLUMNS: gl.constexpr = columns.shape[0]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    unset = gl.zeros([16 * gl.num_warps(), COLUMNS], gl.float32, LAYOUT)
    return hopper.warpgroup_mma(rows, columns.permute((1, 0)), unset, use_acc=False, is_async=True)


@gluon.jit
def fetch_and_solve_chunks(rings, pointers, strides, count):
    """A warpgroup multiplies each factored chunk's q and k, fetches a later chunk in their place, and solves."""
    inputs, ready, signals = rings
    k_over_q, to_middle, across, _scales = inputs
    fetched, _gated, factored, solved = signals
    for early in range(gl.minimum(gl.cdiv(count, CHUNK), STAGES)):
        _fetch_inputs(inputs, fetched, pointers, strides, early, count)
    beta = _load_betas(pointers[3], strides[3], 0, count)
    for chunk in range(gl.cdiv(count, CHUNK)):
        stage = chunk % STAGES
        wait_for(factored, chunk)
        rows = k_over_q.index(stage)
        products = start_product(rows, to_middle.index(stage)), start_product(rows, across.index(stage))
        betas = gl.allocate_shared_memory(gl.float32, [2 * CHUNK], VECTOR, sigmoid(beta.to(gl.float32)))
        beta = _load_betas(pointers[3], strides[3], chunk + 1, count)
        products = hopper.warpgroup_mma_wait(0, products)
        gl.thread_barrier()
        _fetch_inputs(inputs, fetched, pointers, strides, chunk + STAGES, count)
        ready[3].index(stage).store(_solve(products[0], products[1], betas))
        hopper.fence_async_shared()
        signal(solved, chunk)
