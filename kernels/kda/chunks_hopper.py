"""The chunks of `chunks.py` on Hopper, in Gluon.

A program is one warp, so no warp waits for another through the long chain of small products. It fetches its q, k and
logits into shared memory at once, and takes them a slice of channels at a time to stay within its registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

from profile_run.kernels.kda.chunks import (
    CHUNK,
    VARYING,
    add_products,
    chunk_decay,
    decayed_factors,
    finish_mixes,
    locate_chunk,
)
from profile_run.kernels.kda.gates import inverse_length

# Every tile is a square of CHUNK, and is held in one of these ways.
_RESULT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _RESULT.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _RESULT.value, 2))
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0]))
_SHARED = gl.constexpr(gl.SwizzledSharedLayout(8, 2, 4, [1, 0]))


@gluon.jit
def _indices(LAYOUT: gl.constexpr):
    return gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _through_shared(tile, LAYOUT: gl.constexpr):
    """One matrix store and one load, where a plain conversion would spend dozens of shuffles and selects."""
    return gl.allocate_shared_memory(tile.dtype, tile.shape, _SHARED, tile).load(LAYOUT)


@gluon.jit
def _dot(a, b, addend):
    if addend is None:
        addend = gl.zeros([CHUNK, CHUNK], gl.float32, _RESULT)
    if b.type.layout == _RESULT:
        b = _through_shared(b, _RIGHT)
    return mma_v2(gl.convert_layout(a, _LEFT), gl.convert_layout(b, _RIGHT), addend)


@gluon.jit
def _fetch(pointer, stride, count, SLICES: gl.constexpr):
    slices = gl.allocate_shared_memory(gl.bfloat16, [SLICES, CHUNK, CHUNK], _SHARED)
    row, column = _indices(_COPY)
    pointer += row.to(gl.int64) * stride + column
    for part in gl.static_range(SLICES):
        async_copy.async_copy_global_to_shared(slices.index(part), pointer + part * CHUNK, mask=row < count)
    return slices


@gluon.jit
def _row_scales(slices, i, j):
    """The inverse length of each row, from the diagonal of the rows' products with themselves."""
    products = gl.zeros([CHUNK, CHUNK], gl.float32, _RESULT)
    SLICES: gl.constexpr = slices.shape[0]
    for part in gl.static_range(SLICES):
        rows = slices.index(part)
        products = mma_v2(rows.load(_LEFT), rows.permute((1, 0)).load(_RIGHT), products)
    return inverse_length(gl.sum(gl.where(i == j, products, 0.0), 1))[:, None]


@gluon.jit
def _store(pointer, stride, tile):
    row, column = _indices(_COPY)
    gl.store(pointer + row * stride + column, _through_shared(tile, _COPY))


@gluon.jit(do_not_specialize=VARYING)
def kda_prepare_chunks_hopper(
    q_ptr,
    k_ptr,
    f_ptr,
    beta_ptr,
    a_log_ptr,
    dt_bias_ptr,
    cu_seqlens_ptr,
    factors_ptr,
    mixes_ptr,
    decays_ptr,
    num_requests,
    num_chunks,
    stride_q,
    stride_k,
    stride_f,
    stride_beta,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
    LOWER_BOUND: gl.constexpr,
):
    SLICES: gl.constexpr = DIM // CHUNK
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    head, start, count, record = locate_chunk(cu_seqlens_ptr, num_requests, num_chunks, lanes, HEADS)
    if count <= 0:
        return
    queries = _fetch(q_ptr + start * stride_q + head * DIM, stride_q, count, SLICES)
    keys = _fetch(k_ptr + start * stride_k + head * DIM, stride_k, count, SLICES)
    logits = _fetch(f_ptr + start * stride_f + head * DIM, stride_f, count, SLICES)
    dt_bias = gl.allocate_shared_memory(gl.float32, [SLICES, CHUNK], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for part in gl.static_range(SLICES):
        async_copy.async_copy_global_to_shared(dt_bias.index(part), dt_bias_ptr + head * DIM + part * CHUNK + lanes)
    async_copy.commit_group()
    i, j = _indices(_RESULT)
    token, _ = _indices(_RIGHT)
    beta = gl.load(beta_ptr + (start + lanes) * stride_beta + head, mask=lanes < count, other=-float("inf"))
    a_log = gl.load(a_log_ptr + head)
    factors_ptr += record * (3 * CHUNK * DIM)
    mixes_ptr += record * (2 * CHUNK * CHUNK)
    decays_ptr += record * DIM + j
    async_copy.wait_group(0)

    q_scale, k_scale = _row_scales(queries, i, j) * DIM**-0.5, _row_scales(keys, i, j)
    qk = gl.zeros([CHUNK, CHUNK], gl.float32, _RESULT)
    kk = qk
    for part in range(SLICES):
        bias = dt_bias.index(part).load(gl.SliceLayout(0, _RIGHT))[None, :]
        g = chunk_decay(logits.index(part).load(_RIGHT), bias, a_log, token < count, LOWER_BOUND)
        q = queries.index(part).load(_RESULT).to(gl.float32) * q_scale
        k = keys.index(part).load(_RESULT).to(gl.float32) * k_scale
        k_so_far, q_so_far, k_to_come = decayed_factors(q, k, g, i, j, decays_ptr + part * CHUNK, _dot)
        keys.index(part).store(k_so_far)
        _store(factors_ptr + CHUNK * DIM + part * CHUNK, DIM, q_so_far)
        _store(factors_ptr + 2 * CHUNK * DIM + part * CHUNK, DIM, k_to_come)
        qk, kk = add_products(q, k, g, i, j, qk, kk, LOWER_BOUND, _dot)

    beta_i = gl.convert_layout(beta, gl.SliceLayout(1, _RESULT))[:, None]
    beta_j = gl.convert_layout(beta, gl.SliceLayout(0, _RESULT))[None, :]
    solve, scores = finish_mixes(qk, kk, beta_i, beta_j, i, j, _dot)
    _store(mixes_ptr, CHUNK, solve)
    _store(mixes_ptr + CHUNK * CHUNK, CHUNK, scores)
    for part in gl.static_range(SLICES):
        w = _dot(-solve, keys.index(part).load(_RIGHT), None)
        _store(factors_ptr + part * CHUNK, DIM, w.to(gl.bfloat16))
