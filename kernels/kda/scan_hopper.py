"""All of prefill's recurrence on Hopper, as one kernel in Gluon.

A program takes one run of one head. Two warpgroups hold the state and do the scan of `scan.py`, while the warps of
`chunks_hopper.py` prepare the chunks ahead of them, so nothing passes through global memory between the two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from profile_run.kernels.kda.chunks import CHUNK, QUARTER
from profile_run.kernels.kda.chunks_hopper import factor_chunks, gate_and_solve_chunks, left_and_right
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
_REGS = gl.constexpr(104)
_FEW_REGS = gl.constexpr(88)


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
def _start(left, right):
    LAYOUT: gl.constexpr = left.type.layout.parent
    unset = gl.zeros([DIM, gl.constexpr(right.shape[0])], gl.float32, LAYOUT)
    return hopper.warpgroup_mma(left, right.permute((1, 0)), unset, use_acc=False, is_async=True)


@gluon.jit
def _carry_state(ready, v_ptr, stride_v, out_ptr, count, kind, ends, WIDTH: gl.constexpr):
    probes, keys, decays, mixes, solved, scanned = ready
    pool_ptr, continues, end_ptr, kept = ends
    values = gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, DIM], WIDE_ROWS)
    num_values = gl.where(kind == FROM_IDENTITY, 0, count)
    for early in gl.static_range(2):
        fetch(values.index(early), v_ptr, stride_v, early, num_values)
        async_copy.commit_group()
    row, channel = indices(DIM, DIM, _STATE)
    state = entering_state(pool_ptr + row * DIM + channel, continues, kind, row, channel)
    token, column = copy_indices(CHUNK, DIM)
    for chunk in range(gl.cdiv(count, CHUNK)):
        stage = chunk % STAGES
        rounded = _left(state, _PROBED)
        wait_for(solved, chunk)
        # K and Q share a product, because one with 32 columns takes as long as one with 64.
        probed = _start(rounded, probes.index(stage))
        state *= _load_decay(decays, stage)[None, :]
        async_copy.wait_group(1)
        v = values.index(chunk % 2).permute((1, 0)).load(_TOKENS)
        foreseen, carried = left_and_right(hopper.warpgroup_mma_wait(0, [probed]), _TOKENS)
        u = _start(_left(v.to(gl.float32) - foreseen, _TOKENS), mixes.index(stage).slice(0, CHUNK))
        u = hopper.warpgroup_mma_wait(0, [u])
        out = _start(_left(u, _TOKENS), mixes.index(stage).slice(CHUNK, CHUNK))
        state = hopper.warpgroup_mma(_left(u, _STATE), keys.index(stage), state, is_async=True)
        fetch(values.index(chunk % 2), v_ptr, stride_v, chunk + 2, num_values)
        async_copy.commit_group()
        out, state = hopper.warpgroup_mma_wait(0, [out, state])
        out = gl.permute((out + carried).to(gl.bfloat16), (1, 0))
        staged = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, DIM], WIDE_ROWS, out)
        signal(scanned, chunk)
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
    num_cuts,
    stride_slot,
    HEADS: gl.constexpr,
    LOWER_BOUND: gl.constexpr,
):
    WIDTH: gl.constexpr = HEADS * DIM
    run, head = gl.program_id(0) // HEADS, gl.program_id(0) % HEADS
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    request, kind, _, start, count, place = locate_run(cu_seqlens_ptr, num_requests, length, num_cuts, run, lanes)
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
    a_log, rings = gl.load(a_log_ptr + head), allocate_rings()
    gl.warp_specialize(
        [
            (_carry_state, (rings[2], v_ptr, stride_v, out_ptr, count, kind, ends, WIDTH)),
            (factor_chunks, (rings, count)),
            (gate_and_solve_chunks, (rings, pointers, strides, dt_bias_ptr + column, a_log, count, LOWER_BOUND)),
        ],
        [4, 4],
        [_REGS, _FEW_REGS],  # which leaves the scan the 160 registers that it needs
    )
