"""The step of `step.py` on Hopper, in Gluon.

The state streams through shared memory in blocks of rows, which are independent, so fetching overlaps the arithmetic
and several programs fit on a multiprocessor. The tokens' vectors wait in shared memory too.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from profile_run.kernels.kda.gates import BY_REQUEST, find_slot
from profile_run.kernels.kda.layouts import indices
from profile_run.kernels.kda.tokens import (
    advance_windows,
    delta_rule,
    load_history,
    load_inputs,
    locate_updates,
    record_draft,
    store_outputs,
    token_vectors,
)

_ROWS = gl.constexpr(64)
_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# A row lies within eight threads, so a sum over it takes three shuffles.
_BLOCK = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
_ALONG_KEYS = gl.constexpr(gl.SliceLayout(0, _BLOCK.value))
_ALONG_VALUES = gl.constexpr(gl.SliceLayout(1, _BLOCK.value))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _share(vector):
    return gl.allocate_shared_memory(gl.float32, vector.shape, _PLAIN, vector)


@gluon.jit
def _unset(SIZE: gl.constexpr):
    return gl.allocate_shared_memory(gl.float32, [SIZE], _PLAIN)


@gluon.jit
def _part(shared, block):
    return shared._reinterpret(gl.float32, [shared.shape[0] // _ROWS, _ROWS], _PLAIN).index(block)


@gluon.jit
def _prefetch_256_bytes(pointers):
    code: gl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], 256;"
    gl.inline_asm_elementwise(code, "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit(do_not_specialize=BY_REQUEST)
def kda_step_hopper(
    projected,
    strides,
    beta_ptr,
    stride_beta,
    weights,
    eps,
    out_ptr,
    conv_ptr,
    pool_ptr,
    drafts,
    slots_ptr,
    has_state_ptr,
    num_slots,
    stride_conv,
    stride_pool,
    SHAPE: gl.constexpr,
):
    DIM: gl.constexpr = SHAPE.dim
    DRAFTS: gl.constexpr = SHAPE.drafts
    TOKENS: gl.constexpr = SHAPE.tokens
    # Programs may start while the kernel before this one drains, and let the next do likewise.
    gdc_wait()
    gdc_launch_dependents()
    request, head = gl.program_id(0) // SHAPE.heads, gl.program_id(0) % SHAPE.heads
    slot, exists, continues = find_slot(slots_ptr, has_state_ptr, request, num_slots)
    channel = gl.arange(0, DIM, _VECTOR)
    column = head * DIM + channel
    conv_ptr += slot * stride_conv
    # The small loads go first, so that they do not queue behind the state.
    inputs = load_inputs(projected, strides, beta_ptr, stride_beta, weights, channel, SHAPE)
    history = load_history(conv_ptr, drafts, slot, column, continues, SHAPE)
    records = ()
    for i in gl.static_range(3 * DRAFTS):
        records += (_unset(DIM),)
        async_copy.async_copy_global_to_shared(
            records[i], locate_updates(drafts, slot, SHAPE) + i * DIM + channel, mask=continues
        )
    pool_ptr += slot * stride_pool + head * (DIM * DIM)
    second_block_ptr = pool_ptr + _ROWS * DIM + channel * _ROWS
    row, key = indices(_ROWS, DIM, _BLOCK)
    pool_ptr += row * DIM + key
    fetched = gl.allocate_shared_memory(gl.float32, [_ROWS, DIM], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    async_copy.async_copy_global_to_shared(fetched, pool_ptr, mask=continues)
    async_copy.commit_group()
    if TOKENS == 1 and continues:
        _prefetch_256_bytes(second_block_ptr)

    windows = advance_windows(history, inputs[0], conv_ptr, drafts, slot, column, exists, SHAPE)
    # Nothing needs the state after the last draft, so that token only takes two products with the state before it.
    APPLIED: gl.constexpr = max(TOKENS - 1, 1)
    vectors, last_overlap = token_vectors(inputs, windows, SHAPE)
    shared = ()  # k, q, v and then u, o, decay
    for t in gl.static_range(TOKENS):
        decay, k, q, v, beta = vectors[t]
        if t < APPLIED:
            shared += ((_share(k), _share(q), _share(v), _unset(DIM), _share(decay)),)
        else:
            shared += ((_share(k * decay), _share(q * decay), _unset(DIM), _unset(DIM)),)

    for block in range(DIM // _ROWS):
        async_copy.wait_group(0)
        state = fetched.load(_BLOCK)
        if block + 1 < DIM // _ROWS:
            async_copy.async_copy_global_to_shared(fetched, pool_ptr + (block + 1) * _ROWS * DIM, mask=continues)
        async_copy.commit_group()
        for i in gl.static_range(DRAFTS):
            if i < history[2]:
                state *= records[3 * i].load(_ALONG_KEYS)[None, :]
                change = _part(records[3 * i + 2], block).load(_ALONG_VALUES)
                state += change[:, None] * records[3 * i + 1].load(_ALONG_KEYS)[None, :]
        results = ()
        for t in gl.static_range(TOKENS):
            keys = shared[t][0].load(_ALONG_KEYS)
            if t < APPLIED:
                values = _part(shared[t][2], block).load(_ALONG_VALUES)
                state, result = delta_rule(state, shared[t][4].load(_ALONG_KEYS), keys, values, vectors[t][4])
            else:
                result = gl.sum(state * keys[None, :], 1)
            if t == 0:
                gl.store(pool_ptr + block * _ROWS * DIM, state, mask=exists, cache_modifier=".cs")
            results += ((result, gl.sum(state * shared[t][1].load(_ALONG_KEYS)[None, :], 1)),)
        for t in gl.static_range(TOKENS):
            if t > 0:
                _part(shared[t][2], block).store(results[t][0])
            _part(shared[t][3], block).store(results[t][1])

    outputs = ()
    for t in gl.static_range(TOKENS):
        decay, k, q, v, beta = vectors[t]
        u, o = shared[t][2].load(_VECTOR), shared[t][3].load(_VECTOR)
        if t == APPLIED:
            u = (v - u) * beta
            o += u * last_overlap
        else:
            decay, k = shared[t][4].load(_VECTOR), shared[t][0].load(_VECTOR)  # cheaper than holding them
        if t > 0:
            record_draft((decay, k, u), drafts, slot, channel, exists, t - 1, SHAPE)
        outputs += (o,)
    store_outputs(out_ptr, inputs, outputs, eps, channel, SHAPE)
