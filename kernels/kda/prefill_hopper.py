"""All of prefill's recurrence on Hopper, as one kernel in Gluon.

A program takes one run of one head. Two warpgroups hold the state and do the scan of `scan.py`, while two more
prepare the chunks ahead of them, so nothing passes through global memory between the two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from profile_run.kernels.kda.chunks import CHUNK, QUARTER
from profile_run.kernels.kda.chunks_hopper import (
    factor_chunks,
    fetch_and_solve_chunks,
    gate_chunk,
    left_and_right,
    start_product,
)
from profile_run.kernels.kda.gates import find_slot
from profile_run.kernels.kda.layouts import copy_indices, indices
from profile_run.kernels.kda.rings_hopper import (
    DIM,
    PART,
    STAGES,
    VECTOR,
    WIDE_ROWS,
    allocate_rings,
    fetch,
    signal,
    wait_for,
)
from profile_run.kernels.kda.segments import FROM_IDENTITY, VARYING, entering_state, locate_run

WARPS = 8
_STATE, _PROBED, _TOKENS = (
    gl.constexpr(gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, columns, 16]))
    for columns in (DIM.value, 2 * CHUNK.value, CHUNK.value)
)
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))


@gluon.jit
def _left(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(x.to(gl.bfloat16), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def _load_decay(decays, stage):
    """The first row of each of its two parts."""
    rows = decays._reinterpret(gl.float32, [decays.shape[0] * QUARTER, PART], VECTOR)
    left = rows.index(2 * stage * QUARTER).load(gl.SliceLayout(0, _PROBED))
    right = rows.index((2 * stage + 1) * QUARTER).load(gl.SliceLayout(0, _PROBED))
    both = gl.reshape(gl.permute(gl.join(left, right), (1, 0)), (DIM,))
    return gl.convert_layout(both, gl.SliceLayout(0, _STATE), assert_trivial=True)


@gluon.jit
def _scan_chunk(state, ready, solved, values, chunk):
    """The state after the chunk, and the chunk's output."""
    probes, keys, decays, mixes = ready
    stage = chunk % STAGES
    wait_for(solved, chunk)
    # K and Q share a product, because one with 32 columns takes as long as one with 64.
    probed = start_product(_left(state, _PROBED), probes.index(stage))
    state *= _load_decay(decays, stage)[None, :]
    async_copy.wait_group(0)
    v = values.permute((1, 0)).load(_TOKENS)
    foreseen, carried = left_and_right(hopper.warpgroup_mma_wait(0, [probed]), _TOKENS)
    u = start_product(_left(v.to(gl.float32) - foreseen, _TOKENS), mixes.index(stage).slice(0, CHUNK))
    u = hopper.warpgroup_mma_wait(0, [u])
    out = start_product(_left(u, _TOKENS), mixes.index(stage).slice(CHUNK, CHUNK))
    state = hopper.warpgroup_mma(_left(u, _STATE), keys.index(stage), state, is_async=True)
    out, state = hopper.warpgroup_mma_wait(0, [out, state])
    return state, gl.permute((out + carried).to(gl.bfloat16), (1, 0))


@gluon.jit
def _gate_and_scan_chunks(rings, decay, tokens, count, kind, ends, WIDTH: gl.constexpr, LOWER_BOUND: gl.constexpr):
    """The scan leaves these warps time and registers to spare between its chunks, in which they gate a later one."""
    inputs, ready, signals = rings
    fetched, gated, _factored, solved = signals
    dt_bias_ptr, a_log = decay
    v_ptr, stride_v, out_ptr = tokens
    pool_ptr, continues, end_ptr, kept = ends
    values = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, DIM], WIDE_ROWS)
    num_values = gl.where(kind == FROM_IDENTITY, 0, count)
    fetch(values, v_ptr, stride_v, 0, num_values)
    async_copy.commit_group()
    bias = gl.load(dt_bias_ptr + gl.arange(0, DIM, _LANES))
    biases = gl.allocate_shared_memory(gl.float32, [DIM], VECTOR, bias)
    row, channel = indices(DIM, DIM, _STATE)
    state = entering_state(pool_ptr + row * DIM + channel, continues, kind, row, channel)
    token, column = copy_indices(CHUNK, DIM)
    for chunk in range(1 - STAGES, gl.cdiv(count, CHUNK)):
        ahead = chunk + (STAGES - 1)
        if ahead * CHUNK < count:
            wait_for(fetched, ahead)
            gate_chunk(inputs, ahead, count, biases, a_log, LOWER_BOUND)
            signal(gated, ahead)
        if chunk >= 0:
            state, out = _scan_chunk(state, ready, solved, values, chunk)
            fetch(values, v_ptr, stride_v, chunk + 1, num_values)
            async_copy.commit_group()
            staged = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, DIM], WIDE_ROWS, out)
            position = chunk * CHUNK + token
            rows_ptr = out_ptr + position.to(gl.int64) * WIDTH + column
            gl.store(rows_ptr, staged.load(rows_ptr.type.layout), mask=position < count)
    async_copy.wait_group(0)
    gl.store(end_ptr + row * DIM + channel, state, mask=kept)


@gluon.jit(do_not_specialize=VARYING)
def kda_prefill_hopper(
    q_ptr,
    k_ptr,
    v_ptr,
    f_ptr,
    beta_ptr,
    a_log_ptr,
    dt_bias_ptr,
    stride_q,
    stride_k,
    stride_v,
    stride_f,
    stride_beta,
    has_state_ptr,
    out_ptr,
    reads_ptr,
    ends_ptr,
    pool_ptr,
    cu_seqlens_ptr,
    slots_ptr,
    num_requests,
    num_slots,
    length,
    stride_slot,
    HEADS: gl.constexpr,
    LOWER_BOUND: gl.constexpr,
):
    WIDTH: gl.constexpr = HEADS * DIM
    run, head = gl.program_id(0) // HEADS, gl.program_id(0) % HEADS
    lanes = gl.arange(0, 32, _LANES)
    request, kind, _, start, count, place = locate_run(cu_seqlens_ptr, num_requests, length, run, lanes)
    if count < 0:
        return
    slot, exists, continues = find_slot(slots_ptr, has_state_ptr, request, num_slots)
    start, column = start.to(gl.int64), head * DIM
    pool_ptr += slot * stride_slot + column * DIM
    end_ptr = gl.where(place < 0, pool_ptr, ends_ptr + (place * WIDTH + column) * DIM)
    out_ptr = gl.where(kind == FROM_IDENTITY, reads_ptr, out_ptr) + start * WIDTH + column
    v_ptr += start * stride_v + column
    pointers = (
        k_ptr + start * stride_k + column,
        q_ptr + start * stride_q + column,
        f_ptr + start * stride_f + column,
        beta_ptr + start * stride_beta + head,
    )
    strides, ends = (stride_k, stride_q, stride_f, stride_beta), (pool_ptr, continues, end_ptr, exists | (place >= 0))
    decay, tokens = (dt_bias_ptr + column, gl.load(a_log_ptr + head)), (v_ptr, stride_v, out_ptr)
    rings = allocate_rings()
    gl.warp_specialize(
        [
            (_gate_and_scan_chunks, (rings, decay, tokens, count, kind, ends, WIDTH, LOWER_BOUND)),
            (factor_chunks, (rings, count)),
            (fetch_and_solve_chunks, (rings, pointers, strides, count)),
        ],
        [4, 4],
        [96, 80],  # registers; the scan gets the other 168, and with under 160 its products would be serialised
    )
