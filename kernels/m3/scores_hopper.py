"""Block scores on Hopper, in Gluon.

A program is one warpgroup. It holds its query tiles in registers and multiplies each with a page in shared memory.
One tile's row maxima overlap the next one's product, and the programs that share a multiprocessor fill the gaps.
"""

# Triton builds tuples by concatenation, which mypy takes for a change of type.
# mypy: disable-error-code="assignment, var-annotated"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM
from profile_run.kernels.m3.score_shares import VARYING, locate_share

_BLOCK_SIZE = gl.constexpr(BLOCK_SIZE)
_HEAD_DIM = gl.constexpr(HEAD_DIM)
_ROWS = gl.constexpr(64)
_STAGES = gl.constexpr(3)


@gluon.jit
def _fetch(buffer, page_ptr, page, stride_page, wanted):
    if wanted:
        # Widen before multiplying: page * stride passes 2**31 on a large cache.
        async_copy.async_copy_global_to_shared(buffer, page_ptr + page.to(gl.int64) * stride_page)
    async_copy.commit_group()


@gluon.jit(do_not_specialize=VARYING)
def m3_block_scores_hopper(
    q_ptr,
    cache_ptr,
    table_ptr,
    cu_seqlens_q_ptr,
    seq_lens_ptr,
    scores_ptr,
    num_requests,
    num_blocks,
    num_splits,
    num_tokens,
    stride_page,
    stride_table,
    HEADS: gl.constexpr,
    OWN_BLOCK: gl.constexpr,
    SHORT_ROWS: gl.constexpr,
    TILES: gl.constexpr,
):
    BITS: gl.constexpr = q_ptr.dtype.element_ty.primitive_bitwidth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _BLOCK_SIZE, 256 // BITS])
    COPY: gl.constexpr = gl.BlockedLayout([1, 128 // BITS], [32 // BITS, BITS], [4, 1], [1, 0])
    lanes = gl.arange(0, 32, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
    request, first_token, first_row, num_rows, context, start, diagonal, end = locate_share(
        cu_seqlens_q_ptr,
        seq_lens_ptr,
        num_requests,
        num_blocks,
        num_splits,
        lanes,
        HEADS,
        OWN_BLOCK,
        SHORT_ROWS,
        _ROWS * TILES,
    )
    if start >= end:
        return

    channel = gl.arange(0, _HEAD_DIM, gl.SliceLayout(0, COPY))[None, :]
    page_ptr = cache_ptr + gl.arange(0, _BLOCK_SIZE, gl.SliceLayout(1, COPY))[:, None] * _HEAD_DIM + channel
    ring = gl.allocate_shared_memory(
        q_ptr.dtype.element_ty, [_STAGES, _BLOCK_SIZE, _HEAD_DIM], gl.NVMMASharedLayout(128, BITS)
    )
    table_ptr += request.to(gl.int64) * stride_table
    q_ptr += first_token.to(gl.int64) * (HEADS * _HEAD_DIM)
    # Every load is under way before the first one is used.
    pages, loaded, queries = (), (), ()
    for i in gl.static_range(_STAGES):
        pages += (gl.load(table_ptr + gl.minimum(start + i, end - 1)),)
    for i in gl.static_range(TILES):
        copied = gl.minimum(first_row + i * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, COPY)), num_rows - 1)
        loaded += (gl.load(q_ptr + copied.to(gl.int64)[:, None] * _HEAD_DIM + channel),)
    for i in gl.static_range(_STAGES - 1):
        _fetch(ring.index(i), page_ptr, pages[i], stride_page, start + i < end)
    for i in gl.static_range(TILES):
        queries += (gl.convert_layout(loaded[i], gl.DotOperandLayout(0, MMA, 32 // BITS)),)

    page = pages[_STAGES - 1]
    row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, MMA))
    key = gl.arange(0, _BLOCK_SIZE, gl.SliceLayout(0, MMA))[None, :]
    scores_ptr += ((row % HEADS) * num_blocks + start).to(gl.int64) * num_tokens + first_token + row // HEADS
    unset = gl.zeros([_ROWS, _BLOCK_SIZE], gl.float32, MMA)
    for CAUSAL in gl.static_range(2 if OWN_BLOCK else 1):
        for block in range(diagonal if CAUSAL else start, end if CAUSAL else diagonal):
            async_copy.wait_group(_STAGES - 2)
            ahead = block + _STAGES - 1
            _fetch(ring.index((ahead - start) % _STAGES), page_ptr, page, stride_page, ahead < end)
            page = gl.load(table_ptr + gl.minimum(ahead + 1, end - 1))
            keys = ring.index((block - start) % _STAGES).permute((1, 0))
            pending = ()
            for i in gl.static_range(TILES):
                pending += (hopper.warpgroup_mma(queries[i], keys, unset, use_acc=False, is_async=True),)
            for i in gl.static_range(TILES):
                products = hopper.warpgroup_mma_wait(TILES - 1 - i, [pending[i]])
                if CAUSAL:
                    last_key = context + (row + i * _ROWS) // HEADS - block * _BLOCK_SIZE
                    products = gl.where(key <= last_key[:, None], products, -float("inf"))
                gl.store(scores_ptr + i * (_ROWS // HEADS), gl.max(products, 1), mask=row + i * _ROWS < num_rows)
            scores_ptr += num_tokens
