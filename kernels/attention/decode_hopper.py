"""One token's attention on Hopper, in Gluon: a stream of keys at memory bandwidth.

A program takes up to 16 query heads of one token and KV head, which fill the rows of an `mma.sync` tile. Each of its
warps has its own keys and its own running softmax, so the loop shares nothing but the copies; the warps' results are
merged once, at the end. The caller says where keys lie, which lets sparse attention use the same loop.
"""

# Triton builds tuples by concatenation, which mypy takes for a change of type.
# mypy: disable-error-code="assignment, var-annotated"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from profile_run.kernels.attention.paging import VARYING, first_visible, score_scale, split_tiles
from profile_run.kernels.attention.softmax import fit_float16, softmax_step, store_rows

ROWS = gl.constexpr(16)


@gluon.jit
def _tile_keys(KEYS: gl.constexpr, LAYOUT: gl.constexpr):
    """The index within a tile of each warp's keys, `[warps, KEYS]`."""
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return warp[:, None] * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _copy_tile(rings, stage, k_ptr, v_ptr, offset, used, COPY: gl.constexpr):
    """Keys that are not `used` arrive as zeros: unused cache may hold NaN, which a weight of zero would not cancel."""
    channel = gl.arange(0, rings[0].shape[3], gl.SliceLayout(0, gl.SliceLayout(1, COPY)))[None, :][:, None, :]
    offsets = offset[:, :, None] + channel
    async_copy.async_copy_global_to_shared(rings[0].index(stage), k_ptr + offsets, mask=used[:, :, None])
    async_copy.async_copy_global_to_shared(rings[1].index(stage), v_ptr + offsets, mask=used[:, :, None])
    async_copy.commit_group()


@gluon.jit
def _load_values(tile, OPERAND: gl.constexpr):
    """Values as an operand. FP8 ones come widened, with the even channels first and the odd ones after them.

    `ldmatrix` transposes only 16-bit elements, so FP8 is read as pairs of channels and pulled apart in registers.
    """
    if tile.dtype.is_fp8():
        WARPS: gl.constexpr = tile.shape[0]
        KEYS: gl.constexpr = tile.shape[1]
        PAIRS: gl.constexpr = tile.shape[2] // 2
        SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(8, tile.layout.per_phase, tile.layout.max_phase, [2, 1, 0])
        pairs = tile._reinterpret(gl.int16, [WARPS, KEYS, PAIRS], SWIZZLE).load(OPERAND)
        even, odd = gl.inline_asm_elementwise(
            "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;"
            " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }",
            "=r,=r,r",
            [pairs],
            (gl.float16, gl.float16),
            is_pure=True,
            pack=2,
        )
        values = gl.join(even, odd).permute(0, 1, 3, 2).reshape(WARPS, KEYS, 2 * PAIRS)
        return gl.convert_layout(values, OPERAND, assert_trivial=True)
    else:
        return tile.load(OPERAND)


@gluon.jit
def attend_one_token(
    q_ptr,
    stride_q_head,
    num_heads,
    scale,
    k_ptr,
    v_ptr,
    FIND_KEYS: gl.constexpr,
    where,
    start,
    end,
    to,
    partials,
    token,
    first_head,
    HEAD_DIM: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
):
    """Attend to the tiles `start` to `end` and store the rows.

    `FIND_KEYS(where, tile, key, wanted)` gives the cache offset of each `key` of a tile, and whether it is visible.
    """
    WARPS: gl.constexpr = gl.num_warps()
    CACHE_TYPE: gl.constexpr = k_ptr.dtype.element_ty
    VECTOR: gl.constexpr = 128 // CACHE_TYPE.primitive_bitwidth
    CHUNKS: gl.constexpr = min(HEAD_DIM // VECTOR, 8)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    COPY: gl.constexpr = gl.BlockedLayout([1, 1, VECTOR], [1, 32 // CHUNKS, CHUNKS], [WARPS, 1, 1], [2, 1, 0])
    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(VECTOR, 8 // CHUNKS, CHUNKS, [2, 1, 0])
    rings = (
        gl.allocate_shared_memory(CACHE_TYPE, [STAGES, WARPS, KEYS, HEAD_DIM], SWIZZLE),
        gl.allocate_shared_memory(CACHE_TYPE, [STAGES, WARPS, KEYS, HEAD_DIM], SWIZZLE),
    )
    copied_key = _tile_keys(KEYS, gl.SliceLayout(2, COPY))
    found = ()
    for i in gl.static_range(STAGES):
        found += (FIND_KEYS(where, start + i, copied_key, start + i < end),)

    Q: gl.constexpr = gl.DotOperandLayout(0, MMA, VECTOR // 4)
    q_head = gl.minimum(gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, Q))), num_heads - 1)
    q_channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, gl.SliceLayout(1, Q)))
    q_offsets = q_head[None, :][:, :, None] * stride_q_head + q_channel[None, :][:, None, :]
    q = gl.load(q_ptr + q_offsets + gl.zeros([WARPS, ROWS, HEAD_DIM], gl.int32, Q))
    for i in gl.static_range(STAGES - 1):
        _copy_tile(rings, i, k_ptr, v_ptr, found[i][0], found[i][1], COPY)
    offset, used = found[STAGES - 1]
    if CACHE_TYPE.is_fp8():
        if q.dtype == gl.bfloat16:
            q, scale = fit_float16(q, gl.max(gl.max(gl.max(gl.abs(q.to(gl.float32)), 2), 1), 0), scale)
        q = q.to(gl.float16)

    key = _tile_keys(KEYS, gl.SliceLayout(1, MMA))
    row_max = gl.full([WARPS, ROWS], -float("inf"), gl.float32, gl.SliceLayout(2, MMA))
    row_sum = gl.zeros_like(row_max)
    acc = gl.zeros([WARPS, ROWS, HEAD_DIM], gl.float32, MMA)
    for tile in range(start, end):
        _, visible = FIND_KEYS(where, tile, key, True)
        async_copy.wait_group(STAGES - 2)
        _copy_tile(rings, (tile - start + STAGES - 1) % STAGES, k_ptr, v_ptr, offset, used, COPY)
        offset, used = FIND_KEYS(where, tile + STAGES, copied_key, tile + STAGES < end)
        stage = (tile - start) % STAGES
        k = rings[0].index(stage).permute((0, 2, 1)).load(gl.DotOperandLayout(1, MMA, VECTOR // 4))
        scores = mma_v2(q, k.to(q.dtype), gl.zeros([WARPS, ROWS, KEYS], gl.float32, MMA))
        scores = gl.where(visible[:, None, :], scores, -float("inf"))
        weights, decay, row_max, row_sum = softmax_step(scores, scale, row_max, row_sum)
        weights = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        v = _load_values(rings[1].index(stage), gl.DotOperandLayout(1, MMA, 2))
        acc = mma_v2(weights, v, acc * decay[:, :, None])
    async_copy.wait_group(0)
    rings[0]._keep_alive()
    rings[1]._keep_alive()

    # Merge the warps in a layout where each thread holds all of their values for its channels.
    if CACHE_TYPE.is_fp8():
        acc = acc.reshape(WARPS, ROWS, 2, HEAD_DIM // 2).permute(0, 1, 3, 2).reshape(WARPS, ROWS, HEAD_DIM)
    MERGE: gl.constexpr = gl.BlockedLayout([WARPS, 1, 4], [1, 2, 16], [1, WARPS, 1], [2, 1, 0])
    row_max = gl.convert_layout(row_max, gl.SliceLayout(2, MERGE))
    row_sum = gl.convert_layout(row_sum, gl.SliceLayout(2, MERGE))
    top = gl.max(row_max, 0)
    share = gl.exp2(row_max - gl.where(top == -float("inf"), 0.0, top)[None, :])
    acc = gl.sum(gl.convert_layout(acc, MERGE) * share[:, :, None], 0)
    ROW: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(0, MERGE))
    row = gl.arange(0, ROWS, ROW)
    top, row_sum = gl.convert_layout(top, ROW), gl.convert_layout(gl.sum(row_sum * share, 0), ROW)
    channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, gl.SliceLayout(0, MERGE)))[None, :]
    store_rows(to, partials, (acc, top, row_sum), token, first_head + row, row < num_heads, channel, HEAD_DIM)


@gluon.jit
def _find_paged_keys(where, tile, key, wanted):
    table_ptr, first_key, end_key, stride_page, stride_token, page_size = where
    key = (tile * key.numel + key).to(gl.uint32)
    visible = (key >= first_key) & (key < end_key) & wanted
    page = gl.load(table_ptr + key // page_size.to(gl.uint32), mask=visible, other=0)
    # Widen before multiplying: page * stride passes 2**31 on a large cache.
    return page.to(gl.int64) * stride_page + (key % page_size.to(gl.uint32)).to(gl.int64) * stride_token, visible


@gluon.jit(do_not_specialize=VARYING)
def paged_attention_decode(
    queries,
    keys,
    values,
    to,
    partials,
    table_ptr,
    seq_lens_ptr,
    num_splits,
    stride_table,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    WINDOW: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
):
    """Serves the requests of one token and leaves the others. Partial results are indexed by request."""
    PARTS: gl.constexpr = (GROUP + ROWS - 1) // ROWS
    part = gl.program_id(0) % PARTS
    kv_head = gl.program_id(0) // PARTS % KV_HEADS
    request = gl.program_id(0) // (PARTS * KV_HEADS)
    token = gl.load(queries.cu_seqlens + request)
    end_key = gl.load(seq_lens_ptr + request)
    if gl.load(queries.cu_seqlens + request + 1) - token != 1:
        return
    first_key = first_visible(end_key - 1, WINDOW)
    start, end = split_tiles(first_key, end_key, gl.program_id(1), num_splits, KEYS * gl.num_warps())
    first_head = kv_head * GROUP + part * ROWS
    table_ptr += request.to(gl.int64) * stride_table
    attend_one_token(
        queries.q + token.to(gl.int64) * queries.stride_token + first_head.to(gl.int64) * queries.stride_head,
        queries.stride_head,
        gl.minimum(GROUP - part * ROWS, ROWS),
        score_scale(queries),
        keys.data + kv_head.to(gl.int64) * keys.stride_head,
        values.data + kv_head.to(gl.int64) * values.stride_head,
        _find_paged_keys,
        (table_ptr, first_key, end_key, keys.stride_page, keys.stride_token, PAGE_SIZE),
        start,
        end,
        to,
        partials,
        token if num_splits == 1 else request,
        first_head,
        HEAD_DIM,
        KEYS,
        STAGES,
    )
