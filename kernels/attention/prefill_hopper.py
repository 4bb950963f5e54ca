"""Paged attention for many queries on Hopper, in Gluon, with specialised warps.

One warpgroup walks the page table and fills rings of key and value tiles in shared memory. The others take 64 rows
each and alternate between the tensor cores and the softmax, out of step with one another, so that both stay busy.
They take and return tiles while a product is running. Tiles are visited from the diagonal backwards. A program may take
several KV heads in turn, with the rings kept full.

A softmax may subtract any number that keeps its weights in range, so most tiles skip the search for their maximum and
the rescaling of earlier results: they use the maximum found last. A tile whose weights then come out too large is
done again the usual way. That maximum is never above the true one, so nothing more underflows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from profile_run.kernels.attention.paging import VARYING, hide_keys, locate_keys, locate_rows, score_scale
from profile_run.kernels.attention.rings_hopper import acquire, allocate_ring, produce, release, shared_layout
from profile_run.kernels.attention.softmax import fit_float16, store_rows

ROWS = gl.constexpr(64)
_NO_MAXIMUM = gl.constexpr(-3e38)  # finite, so that a hidden key's weight is zero and not NaN


@gluon.constexpr_function
def row_layout(vector, width):
    """The rows of a warpgroup's matrix operand, with `vector` neighbouring columns in each thread."""
    columns = [1 << bit for bit in range(width.bit_length() - 1)]
    registers = [[0, c] for c in columns if c < vector] + [[8, 0]] + [[0, c] for c in columns if c >= 4 * vector]
    lanes = [[0, vector], [0, 2 * vector], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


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
        for step in range((bounds[3] - bounds[0]) * rows[5]):
            for i in gl.static_range(2):
                acquire(rings[i], step)
                release(rings[i], step)


@gluon.jit
def _copied_rows(rows, GROUP: gl.constexpr, COPY: gl.constexpr):
    """Each row's token and head within its group. Rows past the last repeat it."""
    first_token, first_row, num_rows = rows
    row = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, COPY)), num_rows - 1)
    return (first_token + row // GROUP).to(gl.int64), row % GROUP


@gluon.jit
def _load_queries(queries, rows, kv_head, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr):
    COPY: gl.constexpr = row_layout(128 // queries.q.dtype.element_ty.primitive_bitwidth, HEAD_DIM)
    token, head = _copied_rows(rows, GROUP, COPY)
    offset = token * queries.stride_token + (kv_head * GROUP + head).to(gl.int64) * queries.stride_head
    return gl.load(queries.q + offset[:, None] + gl.arange(0, HEAD_DIM, gl.SliceLayout(0, COPY))[None, :])


@gluon.jit
def _share_queries(q, loaded, scale, ROW: gl.constexpr):
    """Returns the scale of their scores, which is a scalar unless each row had to be fitted to float16."""
    if q.dtype != loaded.dtype:
        loaded, scale = fit_float16(loaded, gl.max(gl.abs(loaded.to(gl.float32)), 1)[:, None], scale)
        scale = gl.convert_layout(scale.reshape(ROWS), ROW, assert_trivial=True)
    q.store(loaded)
    return scale


@gluon.jit
def _load_chosen(selection, rows, kv_head, GROUP: gl.constexpr):
    """A bit for each tile that a row attends to."""
    COPY: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    token, _ = _copied_rows(rows, GROUP, COPY)
    ids_ptr = selection[0] + token * selection[1] + kv_head.to(gl.int64) * selection[2]
    ids = gl.load(ids_ptr[:, None] + gl.arange(0, 16, gl.SliceLayout(0, COPY))[None, :]).to(gl.int64)
    return gl.reduce_or(gl.where((ids >= 0) & (ids < 64), 1 << ids, 0), 1)


@gluon.jit
def _hide_keys(scores, first_row, context, end_key, SHAPE: gl.constexpr):
    """Bits 1 and 2 of a key come from the thread. Without them it is a constant, and needs no register."""
    position = context + (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))) // SHAPE[0]
    key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return hide_keys(scores, key & ~6, position[:, None] - (key & 6), end_key - (key & 6), SHAPE[1], SHAPE[2])


@gluon.jit
def _in_range(sums, dtype: gl.constexpr, INDEX: gl.constexpr):
    """Whether all the warpgroup's weights, which add up to `sums`, suit that type. NaN does not.

    A barrier does this in one instruction, where a reduction goes through shared memory twice. Gluon cannot make a
    scalar of a tensor any other way, so two pieces of assembly share a predicate. The vote marks it as uniform.
    """
    LIMIT: gl.constexpr = 2.0**15 if dtype == gl.float16 else 2.0**40
    OPEN: gl.constexpr = "{ .reg .pred any; setp.gtu.f32 any, $2, $4; setp.gtu.or.f32 any, $3, $4, any;"
    CLOSE: gl.constexpr = (
        "bar.red.or.pred any, $1, 128, any; vote.sync.any.pred any, any, -1; selp.s32 $0, 1, 0, any; }"
    )
    gl.inline_asm_elementwise(OPEN, "=r,=r,r,r,r,r", [sums, gl.to_tensor(LIMIT)], gl.int32, is_pure=False, pack=2)
    barrier = gl.to_tensor(15 - INDEX)  # Triton numbers its own from 0
    return gl.inline_asm_elementwise(CLOSE, "=r,r", [barrier], gl.int32, is_pure=False, pack=1) == 0


@gluon.jit
def _attend(work, SHAPE: gl.constexpr, INDEX: gl.constexpr):
    rings, q_tiles, queries, to, partials, selection, rows, end_key, bounds = work
    GROUP: gl.constexpr = SHAPE[0]
    WINDOW: gl.constexpr = SHAPE[1]
    k_ring, v_ring = rings
    first_head, first_token, first_row, num_rows, context, num_heads = rows
    TILE: gl.constexpr = k_ring[0].shape[1]
    HEAD_DIM: gl.constexpr = k_ring[0].shape[2]
    STAGES: gl.constexpr = k_ring[0].shape[0]
    # Tiles that are widened into a ring of two come just in time, so they cannot be taken early or returned late.
    AHEAD: gl.constexpr = STAGES > 2 or len(v_ring) == 3
    SCORES: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, TILE, 256 // q_tiles.dtype.primitive_bitwidth]
    )
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUTPUT, 2)
    STORE: gl.constexpr = row_layout(4, HEAD_DIM)
    ROW: gl.constexpr = gl.SliceLayout(1, STORE)
    first_row += INDEX * ROWS
    own_rows = first_token, first_row, num_rows

    q = q_tiles.index(INDEX)
    common_scale = score_scale(queries)
    unset = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    step, holding_values = 0, False
    for kv_head in range(first_head, first_head + num_heads):
        loaded = _load_queries(queries, own_rows, kv_head, GROUP, HEAD_DIM)
        scale = _share_queries(q, loaded, common_scale, gl.SliceLayout(1, SCORES))
        hopper.fence_async_shared()
        gl.thread_barrier()
        if selection is not None:
            chosen = gl.convert_layout(_load_chosen(selection, own_rows, kv_head, GROUP), gl.SliceLayout(1, SCORES))
        row_max = gl.full([ROWS], _NO_MAXIMUM, gl.float32, gl.SliceLayout(1, SCORES))
        sums = _sum_in_thread(unset)
        acc = gl.zeros([ROWS, HEAD_DIM], gl.float32, OUTPUT)
        tile = bounds[3] - 1
        exact_from = tile - 1  # the first tile alone may show a row too few keys to go by
        if AHEAD:
            acquire(k_ring, step, tile >= bounds[0])
        # Three runs of tiles: the diagonal, those that every row sees in full, and the window's edge.
        for run in gl.static_range(3 if WINDOW else 2):
            while tile >= bounds[2 - run]:
                if not AHEAD:
                    acquire(k_ring, step)
                k = k_ring[0].index(step % STAGES).permute((1, 0))
                scores = hopper.warpgroup_mma(q, k, unset, use_acc=False, is_async=True)
                if AHEAD:
                    release(v_ring, step + (STAGES - 1), holding_values)
                    acquire(v_ring, step)
                scores = hopper.warpgroup_mma_wait(0, [scores])
                if run != 1:
                    scores = _hide_keys(scores, first_row, context - tile * TILE, end_key - tile * TILE, SHAPE)
                ignoring = False if selection is None else (chosen >> tile & 1) == 0
                accepted = tile >= exact_from
                if accepted:
                    new_max = gl.where(ignoring, row_max, gl.maximum(row_max, gl.max(scores, 1) * scale))
                    decay, row_max = gl.exp2(row_max - new_max), new_max
                    sums *= gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout))[:, None]
                    acc *= gl.convert_layout(decay, gl.SliceLayout(1, OUTPUT), assert_trivial=True)[:, None]
                factor = scale[:, None] if len(scale.shape) else scale
                weights = gl.exp2(scores * factor - gl.where(ignoring, float("inf"), row_max)[:, None])
                added = _sum_in_thread(weights)
                p = gl.convert_layout(weights.to(v_ring[0].dtype), WEIGHTS, assert_trivial=True)
                if not accepted:
                    accepted = _in_range(added, p.dtype, INDEX)
                holding_values = accepted
                if accepted:
                    v = v_ring[0].index(step % STAGES)
                    if AHEAD:
                        acc = hopper.warpgroup_mma(p, v, acc, is_async=True)
                        release(k_ring, step)
                        acquire(k_ring, step + 1, tile > bounds[0])
                        acc, p = hopper.warpgroup_mma_wait(0, [acc, p])
                    else:
                        release(k_ring, step)
                        acquire(v_ring, step)
                        acc = hopper.warpgroup_mma(p, v, acc)
                        release(v_ring, step)
                    sums += added
                    step += 1
                    tile -= 1
                else:
                    exact_from = tile

        row = first_row + gl.arange(0, ROWS, ROW)
        stored = gl.convert_layout(acc, STORE)  # so that each store fills whole sectors
        results = stored, gl.convert_layout(row_max, ROW), gl.convert_layout(gl.sum(sums, 1), ROW)
        token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
        channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, STORE))[None, :]
        store_rows(to, partials, results, token, head, row < num_rows, channel, HEAD_DIM)


@gluon.jit(do_not_specialize=(*VARYING, "min_tokens", "heads_per_program"))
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
    heads_per_program,
    selection,
):
    """Serves the requests of at least `min_tokens` tokens and leaves the others. `heads_per_program` counts KV heads.

    A `selection` is `(ids, stride_token, stride_head, end_position)`, where `ids[token, KV head]` lists the 16 tiles,
    out of the first 64, that a token attends to. Tokens from `end_position` on are left too.
    """
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    kv_head, request, first_token, first_row, num_rows, context = locate_rows(
        queries.cu_seqlens, seq_lens_ptr, num_requests, lanes, KV_HEADS // heads_per_program, GROUP, PROGRAM_ROWS
    )
    kv_head *= heads_per_program
    if selection is not None:
        num_rows = gl.minimum(num_rows, (selection[3] - context) * GROUP)
    if first_row >= num_rows or num_rows < min_tokens * GROUP:
        return
    seen, bounds = locate_keys(
        first_row, num_rows, context, num_splits, GROUP, PROGRAM_ROWS, TILE, WINDOW, CAUSAL, UNMASKED_TILES
    )
    CONSUMERS: gl.constexpr = PROGRAM_ROWS // ROWS
    CACHE_TYPE: gl.constexpr = keys.data.dtype.element_ty
    V_TYPE: gl.constexpr = gl.float16 if CACHE_TYPE.is_fp8() else CACHE_TYPE
    Q_TYPE: gl.constexpr = CACHE_TYPE if queries.q.dtype.element_ty.is_fp8() else V_TYPE
    rings = (
        allocate_ring(Q_TYPE, CACHE_TYPE, STAGES, TILE, HEAD_DIM, CONSUMERS),
        allocate_ring(V_TYPE, CACHE_TYPE, STAGES, TILE, HEAD_DIM, CONSUMERS),
    )
    q_tiles = gl.allocate_shared_memory(Q_TYPE, [CONSUMERS, ROWS, HEAD_DIM], shared_layout(Q_TYPE, HEAD_DIM))
    k_ptr = keys.data + kv_head.to(gl.int64) * keys.stride_head
    v_ptr = values.data + kv_head.to(gl.int64) * values.stride_head
    table_ptr += request.to(gl.int64) * stride_table
    rows = kv_head, first_token, first_row, num_rows, context, heads_per_program
    work = rings, q_tiles, queries, to, partials, selection, rows, seen[1], bounds
    cache = (k_ptr, v_ptr), table_ptr, keys.stride_page, keys.stride_head, heads_per_program
    SHAPE: gl.constexpr = (GROUP, WINDOW, CAUSAL)
    if CONSUMERS == 3:
        gl.warp_specialize(
            [
                (_consume, (work, SHAPE, 0)),
                (_consume, (work, SHAPE, 1)),
                (_consume, (work, SHAPE, 2)),
                (produce, (rings, cache, seen, bounds[0], bounds[3], STRIDE_TOKEN, PAGE_SIZE)),
            ],
            worker_num_warps=[4, 4, 4],
            worker_num_regs=[160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (work, SHAPE, 0)),
                (_consume, (work, SHAPE, 1)),
                (produce, (rings, cache, seen, bounds[0], bounds[3], STRIDE_TOKEN, PAGE_SIZE)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[232, 40],
        )
