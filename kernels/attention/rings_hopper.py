"""The rings of key and value tiles in Hopper's prefill, and the warpgroup that walks the page table to fill them.

FP8 values are widened to float16 on their way in. Hopper's FP8 product would need them transposed, and it keeps only
about 14 bits of its running sum, which loses the later keys of a long context.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier


@gluon.constexpr_function
def shared_layout(dtype, head_dim):
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, head_dim * bits // 8), bits)


@gluon.jit
def allocate_ring(dtype, cache_dtype, STAGES, TILE, HEAD_DIM, CONSUMERS):
    """Tiles, and for each a barrier that says it is full and one that says it is free.

    Tiles that must be widened also have a buffer to arrive in.
    """
    tiles = gl.allocate_shared_memory(dtype, [STAGES, TILE, HEAD_DIM], shared_layout(dtype, HEAD_DIM))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 128 if dtype == cache_dtype else 1)
        mbarrier.init(free.index(stage), CONSUMERS)
    ring = tiles, full, free
    if dtype != cache_dtype:
        ring += (gl.allocate_shared_memory(cache_dtype, [TILE, HEAD_DIM], shared_layout(cache_dtype, HEAD_DIM)),)
    return ring


@gluon.jit
def acquire(ring, step, wanted=True):
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(step % STAGES), step // STAGES & 1, pred=wanted)


@gluon.jit
def release(ring, step, wanted=True):
    mbarrier.arrive(ring[2].index(step % ring[0].shape[0]), pred=wanted)


@gluon.jit
def _await_free(ring, step):
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(step % STAGES), step // STAGES & 1 ^ 1)
    return ring[0].index(step % STAGES), ring[1].index(step % STAGES)


@gluon.jit
def _fetch(ring, step, pointers, used):
    """Keys that are not `used` arrive as zeros: unused cache may hold NaN, which a weight of zero would not cancel."""
    if len(ring) == 3:
        tile, full = _await_free(ring, step)
        async_copy.async_copy_global_to_shared(tile, pointers, mask=used)
        async_copy.mbarrier_arrive(full, increment_count=False)
    else:
        async_copy.async_copy_global_to_shared(ring[3], pointers, mask=used)
    async_copy.commit_group()


@gluon.jit
def _widen(ring, step):
    """Move a tile that has arrived as FP8 into the ring, in pieces that fit the producer's few registers."""
    if len(ring) == 4:
        tile, full = _await_free(ring, step)
        async_copy.wait_group(1)  # the latest copy is the other ring's
        KEYS: gl.constexpr = tile.shape[0]
        PIECE: gl.constexpr = 4096 // tile.shape[1]
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8] if tile.shape[1] == 64 else [2, 16], [4, 1], [1, 0])
        for first in gl.static_range(0, KEYS, PIECE):
            tile.slice(first, PIECE).store(ring[3].slice(first, PIECE).load(LAYOUT).to(tile.dtype))
        hopper.fence_async_shared()
        gl.thread_barrier()
        mbarrier.arrive(full)


@gluon.jit
def produce(rings, cache, seen, start, end, STRIDE_TOKEN: gl.constexpr, PAGE_SIZE: gl.constexpr):
    planes, table_ptr, stride_page, stride_head, num_heads = cache
    TILE: gl.constexpr = rings[0][0].shape[1]
    HEAD_DIM: gl.constexpr = rings[0][0].shape[2]
    VECTOR: gl.constexpr = 128 // planes[0].dtype.element_ty.primitive_bitwidth
    CHUNKS: gl.constexpr = min(HEAD_DIM // VECTOR, 8)
    # A thread's keys are neighbours on one page, so it needs one address and constant offsets from it.
    RUN: gl.constexpr = TILE * CHUNKS // 128
    RUNS: gl.constexpr = gl.SliceLayout(
        2, gl.BlockedLayout([1, RUN, 1], [32 // CHUNKS, 1, CHUNKS], [4, 1, 1], [2, 1, 0])
    )
    COPY: gl.constexpr = gl.BlockedLayout([RUN, VECTOR], [32 // CHUNKS, CHUNKS], [4, 1], [1, 0])
    first = (end - 1) * TILE + gl.arange(0, TILE // RUN, gl.SliceLayout(1, RUNS))[:, None] * RUN
    in_run = gl.arange(0, RUN, gl.SliceLayout(0, RUNS))[None, :]
    channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, COPY))[None, :]
    next_page = gl.load(table_ptr + first // PAGE_SIZE, mask=(first < seen[1]) & (start < end), other=0)
    tile, head = end - 1, gl.to_tensor(0)
    num_steps = (end - start) * num_heads
    for step in range(num_steps):
        # Widen before multiplying: page * stride passes 2**31 on a large cache.
        offset = next_page.to(gl.int64) * stride_page + (first.to(gl.uint32) % PAGE_SIZE).to(gl.int64) * STRIDE_TOKEN
        offset += head.to(gl.int64) * stride_head
        offset = gl.convert_layout((offset + in_run * STRIDE_TOKEN).reshape(TILE), gl.SliceLayout(1, COPY), True)
        offsets = gl.multiple_of(offset, VECTOR)[:, None] + channel
        used = ((in_run >= seen[0] - first) & (in_run < seen[1] - first)).reshape(TILE)
        used = gl.convert_layout(used, gl.SliceLayout(1, COPY), True)[:, None]
        first -= TILE
        tile -= 1
        if tile < start:
            first += (end - start) * TILE
            tile = end - 1
            head += 1
        next_page = gl.load(table_ptr + gl.minimum(first, seen[1] - 1).to(gl.uint32) // PAGE_SIZE)
        for i in gl.static_range(2):
            if len(rings[i]) == 4 and step > 0:
                _widen(rings[i], step - 1)
            _fetch(rings[i], step, planes[i] + offsets, used)
    async_copy.wait_group(0)
    if start < end:
        _widen(rings[0], num_steps - 1)
        _widen(rings[1], num_steps - 1)
