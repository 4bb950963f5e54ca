"""How the score kernels divide a batch: into tiles of (token, head) rows, and a tile's blocks into shares."""

import triton
import triton.language as tl

from profile_run.kernels.m3.config import BLOCK_SIZE, TOPK
from profile_run.kernels.ragged import locate_tile

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_TOPK = tl.constexpr(TOPK)
MIN_SHARE = tl.constexpr(4)  # blocks
VARYING = ("num_requests", "num_blocks", "num_splits", "stride_table", "num_tokens")


@triton.jit
def locate_share(
    cu_seqlens_q_ptr,
    seq_lens_ptr,
    num_requests,
    num_blocks,
    num_splits,
    lanes,
    HEADS: tl.constexpr,
    OWN_BLOCK: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """This program's rows, and its blocks `start` to `end`; those from `diagonal` on need the causal mask."""
    # Late queries see the most blocks. Starting them first leaves the short programs to level the load at the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    request, first_token, num_tokens, first_row = locate_tile(
        cu_seqlens_q_ptr, num_requests, program // num_splits, lanes, ROWS, HEADS
    )
    num_rows = num_tokens * HEADS
    context = tl.load(seq_lens_ptr + request) - num_tokens
    last_position = context + (tl.minimum(first_row + ROWS, num_rows) - 1) // HEADS
    # Clamp to the buffer: the lengths on the device may have outgrown what the host sized it for.
    blocks = tl.minimum((last_position + (_BLOCK_SIZE if OWN_BLOCK else 0)) // _BLOCK_SIZE, num_blocks)
    if not SHORT_ROWS:
        blocks = tl.where(last_position < _TOPK * _BLOCK_SIZE, 0, blocks)
    shares = tl.maximum(tl.minimum(num_splits, blocks // MIN_SHARE), 1)
    share = program % num_splits
    start = blocks * share // shares
    end = tl.where((first_row < num_rows) & (share < shares), blocks * (share + 1) // shares, start)
    diagonal = end
    if OWN_BLOCK:
        diagonal = tl.minimum(tl.maximum((context + first_row // HEADS + 1) // _BLOCK_SIZE, start), end)
    return request, first_token, first_row, num_rows, context, start, diagonal, end
