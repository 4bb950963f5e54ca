"""Sparse attention on Hopper, in Gluon.

The block-major kernel's loop touches shared memory only through the tensor cores. Queries go from
memory straight into the registers of a matrix operand, and results straight out of the accumulators. A thread's
registers there hold 4 bytes out of every 16, where a fast access needs 16 in a row, so the channels are taken in
another order, and the page is stored in that order once for all of an item's queries.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from profile_run.kernels.attention.decode_hopper import attend_one_token
from profile_run.kernels.attention.prefill_hopper import row_layout
from profile_run.kernels.attention.softmax import softmax_step, store_partials
from profile_run.kernels.m3.attention_portable import find_page, locate_token
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM, TOPK
from profile_run.kernels.m3.work_items import find_slots, load_selections, read_item

_BLOCK_SIZE = gl.constexpr(BLOCK_SIZE)
_HEAD_DIM = gl.constexpr(HEAD_DIM)
_TOPK = gl.constexpr(TOPK)
_ROWS = gl.constexpr(64)


@gluon.jit
def _reorder(tile, UNIT: gl.constexpr):
    """Transpose each run of 16 units of a row as a 4 × 4 matrix. Doing it twice restores the row."""
    ROWS: gl.constexpr = tile.shape[0]
    return tile.reshape(ROWS, _HEAD_DIM // (16 * UNIT), 4, 4, UNIT).permute(0, 1, 3, 2, 4).reshape(ROWS, _HEAD_DIM)


@gluon.jit
def _stage_page(shared, page_ptr, num_keys):
    """Keys past `num_keys` become zeros: unused cache may hold NaN, which a weight of zero would not cancel."""
    RUN: gl.constexpr = 512 // shared.dtype.primitive_bitwidth
    COPY: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // _HEAD_DIM, _HEAD_DIM // RUN], [4, 1], [1, 0])
    key = gl.arange(0, _BLOCK_SIZE, gl.SliceLayout(1, COPY))[:, None]
    channel = gl.arange(0, _HEAD_DIM, gl.SliceLayout(0, COPY))[None, :]
    tile = gl.load(page_ptr + key * _HEAD_DIM + channel, mask=key < num_keys, other=0.0)
    if shared.dtype == gl.bfloat16 and tile.dtype.is_fp8():
        tile = tile.to(gl.float16).to(gl.float32)  # the direct conversion would share the softmax's exponential unit
    shared.store(_reorder(tile.to(shared.dtype), RUN // 16))


@gluon.jit
def _load_queries(q_ptr, token, head, HEADS: gl.constexpr):
    """As 32-bit words: narrower elements would each take a register of their own across the loop."""
    WORDS: gl.constexpr = _HEAD_DIM * q_ptr.dtype.element_ty.primitive_bitwidth // 32
    LAYOUT: gl.constexpr = row_layout(4, WORDS)
    row = gl.convert_layout(token.to(gl.int64) * HEADS + head, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    words_ptr = q_ptr.to(gl.pointer_type(gl.int32))
    return gl.load(words_ptr + row[:, None] * WORDS + gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit
def _load_selections(selected, token, kv_head, slots):
    return load_selections(selected, gl.convert_layout(token, gl.SliceLayout(1, slots.type.layout)), kv_head, slots)


@gluon.jit
def _unpack(words, dtype: gl.constexpr):
    parts = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))
    if dtype.is_fp8():
        parts = gl.join(parts.to(gl.int8), (parts >> 8).to(gl.int8))
    return parts.to(dtype, bitcast=True).reshape(_ROWS, _HEAD_DIM)


@gluon.jit(do_not_specialize=("chunk_start", "stride_entries"))
def m3_attention_by_block_hopper(
    q_ptr,
    cache,
    selected,
    q_indices_ptr,
    items_ptr,
    counters_ptr,
    partials,
    scale,
    chunk_start,
    stride_entries,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
):
    cache_ptr, stride_page, stride_plane = cache
    Q_TYPE: gl.constexpr = q_ptr.dtype.element_ty
    V_TYPE: gl.constexpr = gl.float16 if cache_ptr.dtype.element_ty.is_fp8() else cache_ptr.dtype.element_ty
    BITS: gl.constexpr = Q_TYPE.primitive_bitwidth
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _BLOCK_SIZE, 256 // BITS])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _HEAD_DIM, 16])
    STORE: gl.constexpr = row_layout(8, _HEAD_DIM)
    SLOTS: gl.constexpr = row_layout(4, _TOPK)
    ROW: gl.constexpr = gl.SliceLayout(1, STORE)
    k = gl.allocate_shared_memory(Q_TYPE, [_BLOCK_SIZE, _HEAD_DIM], gl.NVMMASharedLayout(128, BITS))
    v = gl.allocate_shared_memory(V_TYPE, [_BLOCK_SIZE, _HEAD_DIM], gl.NVMMASharedLayout(128, 16))
    row = gl.arange(0, _ROWS, ROW)
    slots = gl.arange(0, _TOPK, gl.SliceLayout(0, SLOTS))[None, :]
    key = gl.arange(0, _BLOCK_SIZE, gl.SliceLayout(0, SCORES))[None, :]
    TOKENS: gl.constexpr = _ROWS // GROUP

    item = gl.atomic_add(counters_ptr + 1, 1, sem="relaxed")
    while item < gl.load(counters_ptr):
        kv_head, block, page, low, high, first_token, first_position, num_keys = read_item(items_ptr, item)
        entries_ptr = q_indices_ptr + kv_head.to(gl.int64) * stride_entries
        head = kv_head * GROUP + row % GROUP
        # Queries and their selections are loaded a tile ahead, and their indices two.
        query = gl.load(entries_ptr + gl.minimum(low + row // GROUP, high - 1))
        next_query = gl.load(entries_ptr + gl.minimum(low + TOKENS + row // GROUP, high - 1))
        on_diagonal = first_position + gl.load(entries_ptr + low) < _BLOCK_SIZE - 1
        # Widen before multiplying: page * stride passes 2**31 on a large cache.
        page_ptr = cache_ptr + page.to(gl.int64) * stride_page + kv_head * (_BLOCK_SIZE * _HEAD_DIM)
        _stage_page(k, page_ptr, num_keys)
        _stage_page(v, page_ptr + stride_plane, num_keys)
        hopper.fence_async_shared()
        words = _load_queries(q_ptr, first_token + query, head, HEADS)
        selections = _load_selections(selected, first_token + query, kv_head, slots)

        for start in range(low, high, TOKENS):
            q = _reorder(_unpack(words, Q_TYPE), 32 // BITS)
            q = gl.convert_layout(q, gl.DotOperandLayout(0, SCORES, 32 // BITS), assert_trivial=True)
            unset = gl.zeros([_ROWS, _BLOCK_SIZE], gl.float32, SCORES)
            scores = hopper.warpgroup_mma(q, k.permute((1, 0)), unset, use_acc=False)
            # Left to itself, ptxas starts these loads while their registers are in use, or only once they are needed.
            gl.thread_barrier()
            words = _load_queries(q_ptr, first_token + next_query, head, HEADS)
            later_query = gl.load(entries_ptr + gl.minimum(start + 2 * TOKENS + row // GROUP, high - 1))
            slot = gl.convert_layout(find_slots(selections, block, slots), ROW)
            selections = _load_selections(selected, first_token + next_query, kv_head, slots)
            gl.thread_barrier()
            if on_diagonal:
                position = gl.convert_layout(first_position + query, gl.SliceLayout(1, SCORES))
                scores = gl.where(key <= position[:, None], scores, -float("inf"))
            weights, _, row_max, row_sum = softmax_step(scores, scale, -float("inf"), 0.0)
            # Never true. Without it ptxas puts off the sums, and spills the weights to finish them later.
            weights = gl.where((key < 1) & (row_sum < 0)[:, None], 0.0, weights)
            weights = gl.convert_layout(weights.to(V_TYPE), gl.DotOperandLayout(0, OUTPUT, 2), assert_trivial=True)
            acc = hopper.warpgroup_mma(weights, v, gl.zeros([_ROWS, _HEAD_DIM], gl.float32, OUTPUT), use_acc=False)
            acc = gl.convert_layout(_reorder(acc, 2), STORE, assert_trivial=True)
            rows = acc, gl.convert_layout(row_max, ROW), gl.convert_layout(row_sum, ROW)
            live, channel = start + row // GROUP < high, gl.arange(0, _HEAD_DIM, gl.SliceLayout(0, STORE))[None, :]
            store_partials(
                partials, rows, first_token + query - chunk_start, head, live, channel, slot, _TOPK, _HEAD_DIM
            )
            query, next_query = next_query, later_query
        item = gl.atomic_add(counters_ptr + 1, 1, sem="relaxed")


@gluon.jit
def _find_selected_keys(where, tile, key, wanted):
    selection, stride_page = where
    TILES_PER_BLOCK: gl.constexpr = _BLOCK_SIZE // key.numel
    page, num_keys = find_page(selection, tile // TILES_PER_BLOCK, wanted)
    key += tile % TILES_PER_BLOCK * key.numel
    return page.to(gl.int64) * stride_page + key * _HEAD_DIM, key < num_keys


@gluon.jit(do_not_specialize=("stride_table",))
def m3_attention_by_token_hopper(
    q_ptr,
    cache,
    selected,
    table_ptr,
    requests_ptr,
    positions_ptr,
    to,
    partials,
    scale,
    stride_table,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
):
    cache_ptr, stride_page, stride_plane = cache
    token, kv_head, selection = locate_token(
        selected, table_ptr, requests_ptr, positions_ptr, stride_table, HEADS // GROUP
    )
    k_ptr = cache_ptr + kv_head * (_BLOCK_SIZE * _HEAD_DIM)
    split = gl.program_id(1)
    share = _TOPK * _BLOCK_SIZE // (KEYS * gl.num_warps()) // gl.num_programs(1)
    attend_one_token(
        q_ptr + (token.to(gl.int64) * HEADS + kv_head * GROUP) * _HEAD_DIM,
        _HEAD_DIM,
        GROUP,
        scale,
        k_ptr,
        k_ptr + stride_plane,
        _find_selected_keys,
        (selection, stride_page),
        split * share,
        (split + 1) * share,
        to,
        partials,
        token,
        kv_head * GROUP,
        _HEAD_DIM,
        KEYS,
        STAGES,
    )
