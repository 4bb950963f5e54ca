"""Block scores on Hopper, in Gluon.

A program is one warpgroup. It holds its query tiles in registers and multiplies each with a page in shared memory.
Several programs share a multiprocessor, so one's row maxima overlap another's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM
from profile_run.kernels.m3.score_shares import VARYING, locate_share

_BLOCK_SIZE = gl.constexpr(BLOCK_SIZE)
_HEAD_DIM = gl.constexpr(HEAD_DIM)
_ROWS = gl.constexpr(64)


@gluon.jit
def _fetch(ring, bars, stage, cache, page, offsets, wanted, TMA: gl.constexpr):
    if TMA:
        mbarrier.expect(bars.index(stage), cache[0].block_type.nbytes, pred=wanted)
        tma.async_copy_global_to_shared(cache[0], [page * (cache[1] // 128), 0], bars.index(stage), ring.index(stage), pred=wanted)
    else:
        if wanted:
            async_copy.async_copy_global_to_shared(ring.index(stage), cache[0] + page.to(gl.int64) * cache[1] + offsets)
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
    TILES: gl.constexpr,
    MIN_SHARE: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
    TMA: gl.constexpr,
    QS: gl.constexpr,
    FENCE: gl.constexpr,
):
    BITS: gl.constexpr = q_ptr.dtype.element_ty.primitive_bitwidth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _BLOCK_SIZE, 256 // BITS])
    COPY: gl.constexpr = gl.BlockedLayout([1, 128 // BITS], [32 // BITS, BITS], [4, 1], [1, 0])
    lanes = gl.arange(0, 32, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
    request, first_token, first_row, num_rows, context, start, diagonal, end = locate_share(
        cu_seqlens_q_ptr, seq_lens_ptr, num_requests, num_blocks, num_splits, lanes, HEADS, OWN_BLOCK, _ROWS * TILES, MIN_SHARE
    )
    if start >= end:
        return

    channel = gl.arange(0, _HEAD_DIM, gl.SliceLayout(0, COPY))[None, :]
    page_offsets = gl.arange(0, _BLOCK_SIZE, gl.SliceLayout(1, COPY))[:, None] * _HEAD_DIM + channel
    ring = gl.allocate_shared_memory(q_ptr.dtype.element_ty, [STAGES, _BLOCK_SIZE, _HEAD_DIM], gl.NVMMASharedLayout(128, BITS))
    bars = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    table_ptr += request.to(gl.int64) * stride_table
    cache = cache_ptr, stride_page
    pages = ()
    for i in gl.static_range(STAGES):
        pages += (gl.load(table_ptr + gl.minimum(start + i, end - 1)),)
    q_ptr += first_token.to(gl.int64) * (HEADS * _HEAD_DIM)
    loaded = ()
    for i in gl.static_range(TILES):
        copied = gl.minimum(first_row + i * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, COPY)), num_rows - 1)
        loaded += (gl.load(q_ptr + copied.to(gl.int64)[:, None] * _HEAD_DIM + channel),)
    if TMA:
        for i in gl.static_range(STAGES):
            mbarrier.init(bars.index(i), 1)
    for i in gl.static_range(STAGES - 1):
        _fetch(ring, bars, i, cache, pages[i], page_offsets, start + i < end, TMA)
    page = pages[STAGES - 1]
    queries = ()
    for i in gl.static_range(TILES):
        if QS:
            queries += (gl.allocate_shared_memory(q_ptr.dtype.element_ty, [_ROWS, _HEAD_DIM], gl.NVMMASharedLayout(128, BITS), loaded[i]),)
        else:
            queries += (gl.convert_layout(loaded[i], gl.DotOperandLayout(0, MMA, 32 // BITS)),)
    if QS:
        hopper.fence_async_shared()

    row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, MMA))
    key = gl.arange(0, _BLOCK_SIZE, gl.SliceLayout(0, MMA))[None, :]
    scores_ptr += ((row % HEADS) * num_blocks + start).to(gl.int64) * num_tokens + first_token + row // HEADS
    unset = gl.zeros([_ROWS, _BLOCK_SIZE], gl.float32, MMA)
    for CAUSAL in gl.static_range(2 if OWN_BLOCK else 1):
        for block in range(diagonal if CAUSAL else start, end if CAUSAL else diagonal):
            step = block - start
            if TMA:
                gl.thread_barrier()
            else:
                async_copy.wait_group(STAGES - 2)
            _fetch(ring, bars, (step + STAGES - 1) % STAGES, cache, page, page_offsets, block + STAGES - 1 < end, TMA)
            page = gl.load(table_ptr + gl.minimum(block + STAGES, end - 1))
            if TMA:
                mbarrier.wait(bars.index(step % STAGES), step // STAGES % 2)
            keys = ring.index(step % STAGES).permute((1, 0))
            if OVERLAP:
                ahead = hopper.warpgroup_mma(queries[0], keys, unset, use_acc=False, is_async=True)
            for i in gl.static_range(TILES):
                if OVERLAP:
                    pending = ahead
                    if i + 1 < TILES:
                        ahead = hopper.warpgroup_mma(queries[i + 1], keys, unset, use_acc=False, is_async=True)
                else:
                    pending = hopper.warpgroup_mma(queries[i], keys, unset, use_acc=False, is_async=True)
                products = hopper.warpgroup_mma_wait(1 if OVERLAP and i + 1 < TILES else 0, [pending])
                if CAUSAL:
                    last_key = context + (row + i * _ROWS) // HEADS - block * _BLOCK_SIZE
                    products = gl.where(key <= last_key[:, None], products, -float("inf"))
                gl.store(scores_ptr + i * (_ROWS // HEADS), gl.max(products, 1), mask=row + i * _ROWS < num_rows)
                if FENCE and i + 1 < TILES:
                    gl.thread_barrier()
            scores_ptr += num_tokens
