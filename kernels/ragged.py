"""Tiles over a ragged batch, found on the device so that a CUDA graph can replay with other lengths.

A tile never spans two requests. Request `s` owns the tiles from `first_row(s) // TILE + s` up to the next request's
first, so it has at least one, and at most one of them is empty.
"""

import torch
import triton
import triton.language as tl


def cdiv(dividend: int, divisor: int) -> int:
    """`triton.cdiv` without its microsecond of call overhead."""
    return -(-dividend // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def locate_tokens(cu_seqlens: torch.Tensor, seq_lens: torch.Tensor, num_tokens: int) -> tuple[torch.Tensor, ...]:
    """Each new token's request and its position there, as int32. `seq_lens` includes the new tokens."""
    token = torch.arange(num_tokens, dtype=torch.int32, device=cu_seqlens.device)
    request = torch.searchsorted(cu_seqlens[1:], token, right=True, out_int32=True)
    return request, token + (seq_lens - cu_seqlens[1:])[request]


def count_tiles(num_rows: int, num_requests: int, tile: int) -> int:
    """How many tiles cover any batch of that many rows and requests."""
    return num_rows // tile + num_requests


@triton.jit
def first_tile(first_row, request, TILE: tl.constexpr):
    return first_row // TILE + request


@triton.jit
def locate_tile(cu_seqlens_ptr, num_requests, tile, lanes, TILE: tl.constexpr, ROWS_PER_TOKEN: tl.constexpr = 1):
    """The tile's request, the request's first token and token count, and the tile's first row within the request.

    `lanes` is an `arange` of as many requests as are searched at once; a Gluon caller has to choose its layout.
    """
    request = 0
    for start in range(1, num_requests, lanes.shape[0]):
        others = start + lanes
        exists = others < num_requests
        first_tiles = first_tile(tl.load(cu_seqlens_ptr + others, mask=exists, other=0) * ROWS_PER_TOKEN, others, TILE)
        request += tl.sum((exists & (first_tiles <= tile)).to(tl.int32))
    first_token = tl.load(cu_seqlens_ptr + request)
    num_tokens = tl.load(cu_seqlens_ptr + request + 1) - first_token
    first_row = (tile - first_tile(first_token * ROWS_PER_TOKEN, request, TILE)) * TILE
    return request, first_token, num_tokens, first_row
