"""Attention over several sets of keys is the softmax-weighted sum of the attention over each."""

import torch
import triton
import triton.language as tl

from profile_run.kernels.attention.softmax import Destination, Partials, softmax_step, store_output
from profile_run.kernels.operator import launch
from profile_run.kernels.ragged import cdiv, next_power_of_2

_FEW_SPLITS, _MANY_SPLITS = 16, 64  # that a program reads at once
_BYTES_PER_SPLIT = 2048  # of one program: 16 for each of its threads, which then add their splits without shuffles


@triton.jit
def merge_rows(partials, to, entry, token, head, live, num_splits, SHAPE: tl.constexpr, HAS_GAPS: tl.constexpr):
    """Merge the splits of each (`entry`, `head`) of the partials into that head of `token`.

    With `HAS_GAPS`, a split whose maximum is −inf was never written and is not read.
    """
    HEADS: tl.constexpr = SHAPE[0]
    HEAD_DIM: tl.constexpr = SHAPE[1]
    CHANNELS: tl.constexpr = SHAPE[2]
    SPLITS: tl.constexpr = SHAPE[3]
    ROWS: tl.constexpr = head.shape[0]
    first = entry.to(tl.int64) * num_splits * HEADS + head
    channel = tl.arange(0, CHANNELS)[None, :]
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, num_splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :]
        index = first[:, None] + split * HEADS
        wanted = (split < num_splits) & live[:, None]
        maxima = tl.load(partials.maxima + index, mask=wanted, other=-float("inf"))
        if HAS_GAPS:
            wanted = maxima != -float("inf")
        inside = wanted[:, :, None] & (channel < HEAD_DIM)[None, :, :]
        shares = tl.load(partials.acc + index[:, :, None] * HEAD_DIM + channel[None, :, :], mask=inside, other=0.0)
        sums = tl.load(partials.sums + index, mask=wanted, other=0.0)
        weights, decay, row_max, _ = softmax_step(maxima, 1.0, row_max, row_sum)
        row_sum = row_sum * decay + tl.sum(weights * sums, 1)
        acc = acc * decay[:, None] + tl.sum(weights[:, :, None] * shares.to(tl.float32), 1)
    store_output(to, (acc, row_max, row_sum), token, head, live, channel, HEAD_DIM)


@triton.jit(do_not_specialize=("num_rows", "num_splits", "num_requests"))
def attention_merge(
    partials,
    to,
    cu_seqlens_q_ptr,
    num_rows,
    num_splits,
    num_requests,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    BY_REQUEST: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < num_rows
    entry, head = row // SHAPE[0], row % SHAPE[0]
    token = entry
    if BY_REQUEST:
        end = tl.load(cu_seqlens_q_ptr + entry + 1, mask=live, other=0)
        token = tl.load(cu_seqlens_q_ptr + entry, mask=live, other=0)
        live &= end - token == 1
    elif cu_seqlens_q_ptr is not None:
        live &= token < tl.load(cu_seqlens_q_ptr + num_requests)
    merge_rows(partials, to, entry, token, head, live, num_splits, SHAPE, False)


def merge_tile(partials: Partials) -> tuple[tuple[int, int, int, int], int]:
    """`merge_rows`' `SHAPE`, and how many rows a program should give it."""
    _, _, heads, head_dim = partials.acc.shape
    channels = next_power_of_2(head_dim)
    return (heads, head_dim, channels, _FEW_SPLITS), max(_BYTES_PER_SPLIT // (channels * partials.acc.itemsize), 1)


def allocate_partials(out: torch.Tensor, tokens: int, splits: int, dtype: torch.dtype = torch.float32) -> Partials:
    """Room for the splits of that many tokens of `out`: none if there is only one split."""
    _, heads, head_dim = out.shape
    shape = (tokens if splits > 1 else 0, splits, heads)
    maxima, sums = (out.new_empty(shape, dtype=torch.float32) for _ in range(2))
    return Partials(out.new_empty((*shape, head_dim), dtype=dtype), maxima, sums, heads)


def merge_partials(
    partials: Partials, to: Destination, *, cu_seqlens_q: torch.Tensor | None = None, by_request: bool = False
) -> None:
    """With `cu_seqlens_q`, tokens past the last request are left alone. With `by_request` too, the partials are a
    request's, not a token's, and only the requests of one token are merged. Without tokens, this only compiles.
    """
    entries, splits, heads, _ = partials.acc.shape
    shape, rows = merge_tile(partials)
    sizes = (entries * heads, splits, 0 if cu_seqlens_q is None else len(cu_seqlens_q) - 1)
    arguments, many = (partials, to, cu_seqlens_q, *sizes), by_request and splits > 2 * _FEW_SPLITS
    launch(attention_merge, (0 if many else cdiv(entries * heads, rows),), *arguments, shape, rows, by_request)
    if by_request:  # a few long requests have many splits, and too few rows to share among programs
        launch(attention_merge, (many * entries * heads,), *arguments, (*shape[:3], _MANY_SPLITS), 1, True)
