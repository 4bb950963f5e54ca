"""Paged attention for many queries on Hopper, in Gluon, with specialised warps.

One warpgroup walks the page table and fills rings of key and value tiles in shared memory. The others take 64 rows
each and alternate between the tensor cores and the softmax, out of step with one another, so that both stay busy.
Tiles are visited from the diagonal backwards.

FP8 values are widened to float16 on their way in. Hopper's FP8 product would need them transposed, and it keeps only
about 14 bits of its running sum, which loses the later keys of a long context.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from profile_run.kernels.attention.paging import VARYING, hide_keys, locate_keys, locate_rows, score_scale
from profile_run.kernels.attention.softmax import softmax_step, store_rows

ROWS = gl.constexpr(64)


@gluon.constexpr_function
def _shared_layout(dtype, head_dim):
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, head_dim * bits // 8), bits)


@gluon.jit
def _allocate_ring(dtype, cache_dtype, STAGES, TILE, HEAD_DIM, CONSUMERS):
    """Tiles, and for each a barrier that says it is full and one that says it is free.

    Tiles that must be widened also have two buffers to arrive in.
    """
    tiles = gl.allocate_shared_memory(dtype, [STAGES, TILE, HEAD_DIM], _shared_layout(dtype, HEAD_DIM))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 128 if dtype == cache_dtype else 1)
        mbarrier.init(free.index(stage), CONSUMERS)
    ring = tiles, full, free
    if dtype != cache_dtype:
        ring += (gl.allocate_shared_memory(cache_dtype, [2, TILE, HEAD_DIM], _shared_layout(cache_dtype, HEAD_DIM)),)
    return ring


@gluon.jit
def _acquire(ring, step):
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(step % STAGES), step // STAGES & 1)
    return ring[0].index(step % STAGES)


@gluon.jit
def _release(ring, step):
    mbarrier.arrive(ring[2].index(step % ring[0].shape[0]))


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
        async_copy.async_copy_global_to_shared(ring[3].index(step % 2), pointers, mask=used)


@gluon.jit
def _widen(ring, step):
    """Move a tile that has arrived as FP8 into the ring, in pieces that fit the producer's few registers."""
    if len(ring) == 4:
        tile, full = _await_free(ring, step)
        KEYS: gl.constexpr = tile.shape[0]
        PIECE: gl.constexpr = 4096 // tile.shape[1]
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8] if tile.shape[1] == 64 else [2, 16], [4, 1], [1, 0])
        for first in gl.static_range(0, KEYS, PIECE):
            piece = ring[3].index(step % 2).slice(first, PIECE).load(LAYOUT).to(gl.float16)
            if tile.dtype == gl.bfloat16:
                piece = piece.to(gl.float32)  # the direct conversion would share the softmax's exponential unit
            tile.slice(first, PIECE).store(piece.to(tile.dtype))
        hopper.fence_async_shared()
        gl.thread_barrier()
        mbarrier.arrive(full)


@gluon.jit
def _produce(rings, cache, seen, start, end, STRIDE_TOKEN: gl.constexpr, PAGE_SIZE: gl.constexpr):
    k_ptr, v_ptr, table_ptr, stride_page = cache
    TILE: gl.constexpr = rings[0][0].shape[1]
    HEAD_DIM: gl.constexpr = rings[0][0].shape[2]
    VECTOR: gl.constexpr = 128 // k_ptr.dtype.element_ty.primitive_bitwidth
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
    for step in range(end - start):
        # Widen before multiplying: page * stride passes 2**31 on a large cache.
        offset = next_page.to(gl.int64) * stride_page + (first.to(gl.uint32) % PAGE_SIZE).to(gl.int64) * STRIDE_TOKEN
        offset = gl.convert_layout((offset + in_run * STRIDE_TOKEN).reshape(TILE), gl.SliceLayout(1, COPY), True)
        offsets = gl.multiple_of(offset, VECTOR)[:, None] + channel
        used = ((in_run >= seen[0] - first) & (in_run < seen[1] - first)).reshape(TILE)
        used = gl.convert_layout(used, gl.SliceLayout(1, COPY), True)[:, None]
        first -= TILE
        next_page = gl.load(table_ptr + gl.maximum(first, 0) // PAGE_SIZE)
        _fetch(rings[0], step, k_ptr + offsets, used)
        _fetch(rings[1], step, v_ptr + offsets, used)
        async_copy.commit_group()
        if len(rings[1]) == 4 and step > 0:
            async_copy.wait_group(1)
            _widen(rings[0], step - 1)
            _widen(rings[1], step - 1)
    async_copy.wait_group(0)
    if start < end:
        _widen(rings[0], end - start - 1)
        _widen(rings[1], end - start - 1)


@gluon.jit
def _sum_in_thread(weights):
    """Four threads share a row. Adding up their sums can wait until the end."""
    return gl.sum(gl.sum(weights.reshape(ROWS, weights.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def _consume(work, SHAPE: gl.constexpr, INDEX: gl.constexpr):
    rings, rows, bounds = work[0], work[6], work[8]
    if INDEX == 0 or rows[2] + INDEX * ROWS < rows[3]:
        _attend(work, SHAPE, INDEX)
    else:
        # A warpgroup with no rows only passes the tiles on.
        for step in range(bounds[3] - bounds[0]):
            for i in gl.static_range(2):
                _acquire(rings[i], step)
                _release(rings[i], step)


@gluon.jit
def _attend(work, SHAPE: gl.constexpr, INDEX: gl.constexpr):
    rings, q_tiles, queries, to, partials, selection, rows, end_key, bounds = work
    GROUP: gl.constexpr = SHAPE[0]
    WINDOW: gl.constexpr = SHAPE[1]
    CAUSAL: gl.constexpr = SHAPE[2]
    k_ring, v_ring = rings
    kv_head, first_token, first_row, num_rows, context = rows
    TILE: gl.constexpr = k_ring[0].shape[1]
    HEAD_DIM: gl.constexpr = k_ring[0].shape[2]
    BITS: gl.constexpr = q_tiles.dtype.primitive_bitwidth
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 256 // BITS])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUTPUT, 2)
    ROW: gl.constexpr = gl.SliceLayout(1, OUTPUT)
    COPY: gl.constexpr = gl.BlockedLayout([1, 128 // BITS], [8, 4], [4, 1], [1, 0])
    first_row += INDEX * ROWS

    copied = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, COPY)), num_rows - 1)
    q_row = (first_token + copied // GROUP).to(gl.int64) * queries.stride_token
    q_row += (kv_head * GROUP + copied % GROUP).to(gl.int64) * queries.stride_head
    q = q_tiles.index(INDEX)
    q.store(gl.load(queries.q + q_row[:, None] + gl.arange(0, HEAD_DIM, gl.SliceLayout(0, COPY))[None, :]))
    hopper.fence_async_shared()
    gl.thread_barrier()

    chosen = None
    if selection is not None:
        ids_row = (first_token + copied // GROUP).to(gl.int64) * selection[1] + kv_head.to(gl.int64) * selection[2]
        ids = gl.load(selection[0] + ids_row[:, None] + gl.arange(0, 16, gl.SliceLayout(0, COPY))[None, :]).to(gl.int64)
        chosen = gl.reduce_or(gl.where((ids >= 0) & (ids < 64), 1 << ids, 0), 1)
        chosen = gl.convert_layout(chosen, gl.SliceLayout(1, SCORES))

    scale = score_scale(queries)
    position = (context + (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))) // GROUP)[:, None]
    key = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
    row_max = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    sums = _sum_in_thread(gl.zeros([ROWS, TILE], gl.float32, SCORES))
    unset = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    acc = gl.zeros([ROWS, HEAD_DIM], gl.float32, OUTPUT)
    end = bounds[3]
    # Three runs of tiles: the diagonal, those that every row sees in full, and the window's edge.
    for run in gl.static_range(3 if WINDOW else 2):
        for step in range(end - bounds[3 - run], end - bounds[2 - run]):
            k = _acquire(k_ring, step)
            scores = hopper.warpgroup_mma(q, k.permute((1, 0)), unset, use_acc=False)
            _release(k_ring, step)
            if run != 1:
                first_key = (end - 1 - step) * TILE
                scores = hide_keys(scores, key, position - first_key, end_key - first_key, WINDOW, CAUSAL)
            taking = None if selection is None else (chosen >> (end - 1 - step) & 1) != 0
            weights, decay, row_max, _ = softmax_step(scores, scale, row_max, 0.0, taking)
            sums *= gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout))[:, None]
            sums += _sum_in_thread(weights)
            p = gl.convert_layout(weights.to(v_ring[0].dtype), WEIGHTS, assert_trivial=True)
            acc *= gl.convert_layout(decay, ROW, assert_trivial=True)[:, None]
            acc = hopper.warpgroup_mma(p, _acquire(v_ring, step), acc)
            _release(v_ring, step)

    row = first_row + gl.arange(0, ROWS, ROW)
    row_max, row_sum = gl.convert_layout(row_max, ROW), gl.convert_layout(gl.sum(sums, 1), ROW)
    token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
    channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, OUTPUT))[None, :]
    store_rows(to, partials, (acc, row_max, row_sum), token, head, row < num_rows, channel, HEAD_DIM)


@gluon.jit(do_not_specialize=(*VARYING, "min_tokens"))
def paged_attention_prefill(
    queries,
    keys,
    values,
    to,
    partials,
    table_ptr,
    seq_lens_ptr,
    num_requests,
    num_splits,
    stride_table,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    WINDOW: gl.constexpr,
    CAUSAL: gl.constexpr,
    UNMASKED_TILES: gl.constexpr,
    PROGRAM_ROWS: gl.constexpr,
    TILE: gl.constexpr,
    STAGES: gl.constexpr,
    STRIDE_TOKEN: gl.constexpr,
    min_tokens,
    selection,
):
    """Serves the requests of at least `min_tokens` tokens and leaves the others.

    A `selection` is `(ids, stride_token, stride_head, end_position)`, where `ids[token, KV head]` lists the 16 tiles,
    out of the first 64, that a token attends to. Tokens from `end_position` on are left too.
    """
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    kv_head, request, first_token, first_row, num_rows, context = locate_rows(
        queries.cu_seqlens, seq_lens_ptr, num_requests, lanes, KV_HEADS, GROUP, PROGRAM_ROWS
    )
    if selection is not None:
        num_rows = gl.minimum(num_rows, (selection[3] - context) * GROUP)
    if first_row >= num_rows or num_rows < min_tokens * GROUP:
        return
    seen, bounds = locate_keys(
        first_row, num_rows, context, num_splits, GROUP, PROGRAM_ROWS, TILE, WINDOW, CAUSAL, UNMASKED_TILES
    )
    CONSUMERS: gl.constexpr = PROGRAM_ROWS // ROWS
    Q_TYPE: gl.constexpr = queries.q.dtype.element_ty
    CACHE_TYPE: gl.constexpr = keys.data.dtype.element_ty
    V_TYPE: gl.constexpr = gl.float16 if CACHE_TYPE.is_fp8() else CACHE_TYPE
    rings = (
        _allocate_ring(Q_TYPE, CACHE_TYPE, STAGES, TILE, HEAD_DIM, CONSUMERS),
        _allocate_ring(V_TYPE, CACHE_TYPE, STAGES, TILE, HEAD_DIM, CONSUMERS),
    )
    q_tiles = gl.allocate_shared_memory(Q_TYPE, [CONSUMERS, ROWS, HEAD_DIM], _shared_layout(Q_TYPE, HEAD_DIM))
    k_ptr = keys.data + kv_head.to(gl.int64) * keys.stride_head
    v_ptr = values.data + kv_head.to(gl.int64) * values.stride_head
    table_ptr += request.to(gl.int64) * stride_table
    rows = kv_head, first_token, first_row, num_rows, context
    work = rings, q_tiles, queries, to, partials, selection, rows, seen[1], bounds
    cache = k_ptr, v_ptr, table_ptr, keys.stride_page
    SHAPE: gl.constexpr = (GROUP, WINDOW, CAUSAL)
    if CONSUMERS == 3:
        gl.warp_specialize(
            [
                (_consume, (work, SHAPE, 0)),
                (_consume, (work, SHAPE, 1)),
                (_consume, (work, SHAPE, 2)),
                (_produce, (rings, cache, seen, bounds[0], bounds[3], STRIDE_TOKEN, PAGE_SIZE)),
            ],
            worker_num_warps=[4, 4, 4],
            worker_num_regs=[160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (work, SHAPE, 0)),
                (_consume, (work, SHAPE, 1)),
                (_produce, (rings, cache, seen, bounds[0], bounds[3], STRIDE_TOKEN, PAGE_SIZE)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[232, 40],
        )
