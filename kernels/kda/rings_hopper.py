"""The shared memory through which the warps of Hopper's prefill hand chunks on, and how they wait for each other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from profile_run.kernels.kda.chunks import CHUNK, HALF, QUARTER
from profile_run.kernels.kda.layouts import copy_indices

DIM = gl.constexpr(128)
PART = gl.constexpr(64)  # the channels in a swizzled row
STAGES = gl.constexpr(3)
WIDE_ROWS = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_NARROW_ROWS = gl.constexpr(gl.NVMMASharedLayout(64, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_EQUAL_ROWS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # which leaves the first in order


@gluon.jit
def _ring(dtype: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [STAGES, ROWS, COLUMNS], WIDE_ROWS if COLUMNS == DIM else _NARROW_ROWS)


@gluon.jit
def _signals(ARRIVALS: gl.constexpr = 1):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def allocate_rings():
    """The inputs, what the scan gets, and a signal for each of: fetched, gated, factored and solved.

    Nothing signals that a stage is free. A chunk is gated by the scan's own warps, after they finish the chunk that had
    its stage, and it is fetched by the warps that were the last to read that one's inputs.
    """
    k_over_q, logits = _ring(gl.bfloat16, 2 * CHUNK, DIM), _ring(gl.bfloat16, CHUNK, DIM)
    scales = gl.allocate_shared_memory(gl.float32, [STAGES, 2 * CHUNK], VECTOR)
    probes, keys = _ring(gl.bfloat16, 2 * CHUNK, DIM), _ring(gl.bfloat16, CHUNK, DIM)  # the three factors
    decays = gl.allocate_shared_memory(gl.float32, [STAGES * DIM // PART, QUARTER, PART], _EQUAL_ROWS)
    mixes = _ring(gl.bfloat16, 2 * CHUNK, CHUNK)  # T over P
    inputs = k_over_q, logits, _ring(gl.bfloat16, HALF, DIM), scales
    return inputs, (probes, keys, decays, mixes), (_signals(128), _signals(), _signals(), _signals())


@gluon.jit
def part_of(ring, stage, part, dtype: gl.constexpr = gl.bfloat16):
    """Some channels of a stage. Unlike a slice, they can be chosen in a loop that is not unrolled."""
    PARTS: gl.constexpr = DIM // PART
    return ring._reinterpret(dtype, [ring.shape[0] * PARTS, ring.shape[1], PART], WIDE_ROWS).index(stage * PARTS + part)


@gluon.jit
def wait_for(signals, chunk):
    mbarrier.wait(signals.index(chunk % STAGES), chunk // STAGES & 1)


@gluon.jit
def signal(signals, chunk):
    gl.thread_barrier()
    mbarrier.arrive(signals.index(chunk % STAGES))


@gluon.jit
def fetch(shared, pointer, stride, chunk, count):
    """Start copying a chunk's rows. Those from `count` on become zeros."""
    token, channel = copy_indices(CHUNK, DIM)
    token += chunk * CHUNK
    async_copy.async_copy_global_to_shared(shared, pointer + token.to(gl.int64) * stride + channel, mask=token < count)
