"""What all the layers of one forward pass need to know about its requests."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from profile_run.kernels.checks import INT32, check_tensor
from profile_run.kernels.m3.config import BLOCK_SIZE
from profile_run.kernels.ragged import cdiv, locate_tokens

Phase = Literal["prefill", "mixed", "decode"]
MAX_DECODE_TOKENS = 32  # a request with context and at most this many new tokens is generating, drafts included


@dataclass(frozen=True)
class Batch:
    """The tensors are int32 and on the device. A CUDA graph may be replayed after they are changed in place, as long
    as `max_blocks` and `total_blocks` still bound the longest request's blocks and the sum over the requests.
    """

    phase: Phase
    max_blocks: int
    total_blocks: int
    block_table: torch.Tensor  # [requests, blocks]
    cu_seqlens_q: torch.Tensor  # [requests + 1]
    cu_seqlens_k: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests], new tokens included
    requests: torch.Tensor  # [tokens]: the request that a token belongs to
    positions: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens]: page * 128 + offset
    n_valid: torch.Tensor  # [tokens]: the blocks that a token can see


def make_batch(query_lens: Sequence[int], seq_lens: Sequence[int], block_table: torch.Tensor) -> Batch:
    """Describe requests that add `query_lens` tokens to reach `seq_lens`. Call it once a step, outside any graph."""
    device = block_table.device
    check_tensor("block_table", block_table, (len(query_lens), "blocks"), INT32, dense_axes=1)
    if len(seq_lens) != len(query_lens):
        raise ValueError(f"seq_lens: expected {len(query_lens)} lengths, got {len(seq_lens)}")
    capacity = block_table.shape[1] * BLOCK_SIZE
    requests = list(zip(query_lens, seq_lens, strict=True))
    for new, length in requests:
        if not 0 <= new <= length <= capacity:
            raise ValueError(f"expected 0 <= query length <= sequence length <= {capacity}, got {new} and {length}")

    def on_device(values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    generating = {new <= MAX_DECODE_TOKENS and new < length for new, length in requests if new}
    blocks = [cdiv(length, BLOCK_SIZE) for length in seq_lens]
    cu_seqlens_q = on_device([0, *itertools.accumulate(query_lens)])
    lengths = on_device(seq_lens)
    request, positions = locate_tokens(cu_seqlens_q, lengths, sum(query_lens))
    return Batch(
        phase="mixed" if len(generating) == 2 else "decode" if True in generating else "prefill",
        max_blocks=max(blocks, default=0),
        total_blocks=sum(blocks),
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=on_device([0, *itertools.accumulate(seq_lens)]),
        seq_lens=lengths,
        requests=request,
        positions=positions,
        slots=block_table[request, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        n_valid=positions // BLOCK_SIZE + 1,
    )
