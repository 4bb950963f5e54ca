"""The scan of `scan.py` on Hopper, in Gluon.

Its time is the chain state -> U -> state, once a chunk. So a warpgroup of its own fetches the chunks and writes
their outputs, and the decay is applied while the tensor cores work on that chain.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from profile_run.kernels.kda.chunks import CHUNK
from profile_run.kernels.kda.gates import find_slot
from profile_run.kernels.kda.scan import VARYING, locate_rows

_MOVER_WARPS = gl.constexpr(4)


@gluon.jit
def _tile(WIDTH: gl.constexpr, HEIGHT: gl.constexpr = CHUNK):
    """The rows and columns of a BF16 `[HEIGHT, WIDTH]` tile, 16 bytes to a thread."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [gl.num_warps(), 1], [1, 0])
    return gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _move_chunks(rings, factors_ptr, mixes_ptr, decays_ptr, v_ptr, stride_v, out_ptr, stride_out, num_tokens):
    probes, keys, mixes, decays, values, full, empty = rings
    STAGES: gl.constexpr = values.shape[0]
    DIM: gl.constexpr = keys.shape[2]
    token, channel = _tile(DIM)
    keys_ptr = factors_ptr + (2 * CHUNK + token) * DIM + channel
    token, channel = _tile(DIM, 2 * CHUNK)
    probes_ptr = factors_ptr + token * DIM + channel
    token, other = _tile(CHUNK)
    mixes_ptr += token * CHUNK + other
    decays_ptr += gl.arange(0, DIM, gl.BlockedLayout([1], [32], [_MOVER_WARPS], [0]))
    token, row = _tile(values.shape[2])
    v_ptr += token.to(gl.int64) * stride_v + row
    out_ptr += token * stride_out + row
    for chunk in range(gl.cdiv(num_tokens, CHUNK) + STAGES):
        stage, tokens_left = chunk % STAGES, num_tokens - chunk * CHUNK
        mbarrier.wait(empty.index(stage), (chunk // STAGES + 1) % 2)
        if chunk >= STAGES:
            gl.store(out_ptr, values.index(stage).load(out_ptr.type.layout), mask=token < tokens_left + STAGES * CHUNK)
            out_ptr += CHUNK * stride_out
        if tokens_left > 0:
            async_copy.async_copy_global_to_shared(values.index(stage), v_ptr, mask=token < tokens_left)
            async_copy.async_copy_global_to_shared(probes.index(stage), probes_ptr)
            async_copy.async_copy_global_to_shared(keys.index(stage), keys_ptr)
            for i in gl.static_range(2):
                async_copy.async_copy_global_to_shared(mixes.index(2 * stage + i), mixes_ptr + i * CHUNK * CHUNK)
            async_copy.async_copy_global_to_shared(decays.index(stage), decays_ptr)
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
        probes_ptr += 3 * CHUNK * DIM
        keys_ptr += 3 * CHUNK * DIM
        mixes_ptr += 2 * CHUNK * CHUNK
        decays_ptr += DIM
        v_ptr += CHUNK * stride_v.to(gl.int64)


@gluon.jit
def _carry_state(rings, pool_ptr, exists, continues, num_tokens):
    probes, keys, mixes, decays, values, full, empty = rings
    STAGES: gl.constexpr = values.shape[0]
    ROWS: gl.constexpr = values.shape[2]
    DIM: gl.constexpr = keys.shape[2]
    WIDE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [ROWS // 16, 1], [16, DIM, 16])
    NARROW: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [ROWS // 16, 1], [16, CHUNK, 16])
    BOTH: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [ROWS // 16, 1], [16, 2 * CHUNK, 16])
    pool_ptr += (
        gl.arange(0, ROWS, gl.SliceLayout(1, WIDE))[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, WIDE))[None, :]
    )
    state = gl.load(pool_ptr, mask=continues, other=0.0)
    unset = gl.zeros([ROWS, CHUNK], gl.float32, NARROW)
    stage, phase = 0, 0
    for _ in range(0, num_tokens, CHUNK):
        mbarrier.wait(full.index(stage), phase)
        solve, scores = mixes.index(2 * stage).permute((1, 0)), mixes.index(2 * stage + 1).permute((1, 0))
        decay = decays.index(stage).load(gl.SliceLayout(0, WIDE))
        rounded = gl.convert_layout(state.to(gl.bfloat16), gl.DotOperandLayout(0, BOTH, 2))
        # W and Q share a product, because one with 32 columns takes as long as one with 64.
        probed = gl.zeros([ROWS, 2 * CHUNK], gl.float32, BOTH)
        probed = hopper.warpgroup_mma(
            rounded, probes.index(stage).permute((1, 0)), probed, use_acc=False, is_async=True
        )
        u = hopper.warpgroup_mma(values.index(stage).permute((1, 0)), solve, unset, use_acc=False, is_async=True)
        state *= decay[None, :]
        u, probed = hopper.warpgroup_mma_wait(0, [u, probed])
        correction, carried = gl.split(gl.permute(gl.reshape(probed, (ROWS, 2, CHUNK)), (0, 2, 1)))
        u = (u + gl.convert_layout(correction, NARROW)).to(gl.bfloat16)
        out = hopper.warpgroup_mma(
            gl.convert_layout(u, gl.DotOperandLayout(0, NARROW, 2)), scores, unset, use_acc=False, is_async=True
        )
        state = hopper.warpgroup_mma(
            gl.convert_layout(u, gl.DotOperandLayout(0, WIDE, 2)), keys.index(stage), state, is_async=True
        )
        out = hopper.warpgroup_mma_wait(1, [out]) + gl.convert_layout(carried, NARROW)
        values.index(stage).permute((1, 0)).store(out.to(gl.bfloat16))  # the output takes the place of V
        state = hopper.warpgroup_mma_wait(0, [state])
        mbarrier.arrive(empty.index(stage))
        stage, phase = gl.where(stage == STAGES - 1, 0, stage + 1), phase ^ (stage == STAGES - 1)
    gl.store(pool_ptr, state, mask=exists)


@gluon.jit(do_not_specialize=VARYING)
def kda_scan_hopper(
    factors_ptr,
    mixes_ptr,
    decays_ptr,
    v_ptr,
    out_ptr,
    pool_ptr,
    cu_seqlens_ptr,
    slots_ptr,
    has_state_ptr,
    num_slots,
    num_chunks,
    stride_v,
    stride_out,
    stride_slot,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
):
    request, first_row, first_token, num_tokens, record = locate_rows(cu_seqlens_ptr, num_chunks, HEADS, DIM, ROWS)
    slot, exists, continues = find_slot(slots_ptr, has_state_ptr, request, num_slots)
    probes = gl.allocate_shared_memory(gl.bfloat16, [STAGES, 2 * CHUNK, DIM], gl.NVMMASharedLayout(128, 16))  # W over Q
    keys = gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, DIM], gl.NVMMASharedLayout(128, 16))
    mixes = gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, CHUNK, CHUNK], gl.NVMMASharedLayout(64, 16))
    decays = gl.allocate_shared_memory(gl.float32, [STAGES, DIM], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    values = gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, ROWS], gl.NVMMASharedLayout(128, 16))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 32 * _MOVER_WARPS)
        mbarrier.init(empty.index(stage), 1)

    rings = probes, keys, mixes, decays, values, full, empty
    pool_ptr += slot * stride_slot + first_row * DIM
    out_ptr += first_token * stride_out + first_row
    v_ptr += first_token * stride_v + first_row
    factors_ptr += record * (3 * CHUNK * DIM)
    mixes_ptr += record * (2 * CHUNK * CHUNK)
    gl.warp_specialize(
        [
            (_carry_state, (rings, pool_ptr, exists, continues, num_tokens)),
            (
                _move_chunks,
                (
                    rings,
                    factors_ptr,
                    mixes_ptr,
                    decays_ptr + record * DIM,
                    v_ptr,
                    stride_v,
                    out_ptr,
                    stride_out,
                    num_tokens,
                ),
            ),
        ],
        [_MOVER_WARPS],
        [88],
    )
