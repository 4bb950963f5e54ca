"""Random MiniMax-M3 inputs, shared by the workload, the benchmarks and the tests so that what is timed is verified."""

from collections.abc import Sequence

import torch

from profile_run.kernels.m3 import Batch, make_batch
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM
from profile_run.kernels.ragged import cdiv

Device = torch.device | str


def random_values(shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32 if dtype == torch.float32 else torch.bfloat16, device=device).to(
        dtype
    )


def shuffled_batch(query_lens: Sequence[int], seq_lens: Sequence[int], device: Device) -> Batch:
    """A batch whose requests use `total_blocks` pages in random order."""
    blocks = [cdiv(length, BLOCK_SIZE) for length in seq_lens]
    pages = torch.randperm(sum(blocks), dtype=torch.int32).split(blocks)
    return make_batch(query_lens, seq_lens, torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device))


def index_inputs(batch: Batch, num_heads: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Index queries and an index cache for the batch."""
    device = batch.positions.device
    return (
        random_values((len(batch.positions), num_heads, HEAD_DIM), dtype, device),
        random_values((batch.total_blocks, 1, BLOCK_SIZE, HEAD_DIM), dtype, device),
    )
