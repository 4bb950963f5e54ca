"""Random MiniMax-M3 inputs, shared by the workload, the benchmarks and the tests so that what is timed is verified."""

from collections.abc import Sequence
from typing import Any

import torch

from profile_run.kernels.m3 import Batch, make_batch, rope_table, select_blocks
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM
from profile_run.profiler.workloads import Device
from profile_run.profiler.workloads.paged import random_values, shuffled_table


def shuffled_batch(query_lens: Sequence[int], seq_lens: Sequence[int], device: Device) -> Batch:
    """A batch whose requests use `total_blocks` pages in random order."""
    return make_batch(query_lens, seq_lens, shuffled_table(seq_lens, BLOCK_SIZE, device)[0])


def index_inputs(batch: Batch, num_heads: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Index queries and an index cache for the batch."""
    device = batch.positions.device
    return (
        random_values((len(batch.positions), num_heads, HEAD_DIM), dtype, device),
        random_values((batch.total_blocks, 1, BLOCK_SIZE, HEAD_DIM), dtype, device),
    )


def producer_arguments(batch: Batch, heads: int, kv_heads: int, dtype: torch.dtype) -> dict[str, Any]:
    """The keywords of a `produce` call."""
    device, pages = batch.positions.device, batch.total_blocks
    norms = random_values((2, 2, HEAD_DIM), torch.bfloat16, device) / 4
    return {
        "packed": random_values((len(batch.positions), (heads + 3 * kv_heads + 1) * HEAD_DIM), torch.bfloat16, device),
        "norm_weights": norms[0].unbind(),
        "index_norm_weights": norms[1].unbind(),
        "kv_cache": random_values((pages, 2, kv_heads, BLOCK_SIZE, HEAD_DIM), dtype, device),
        "index_cache": random_values((pages, 1, BLOCK_SIZE, HEAD_DIM), dtype, device),
        "cos_sin": rope_table(batch.max_blocks * BLOCK_SIZE, 5e6, device),
        "positions": batch.positions,
        "slots": batch.slots,
    }


def attention_inputs(
    batch: Batch, heads: int, kv_heads: int, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries, a cache, and a selection from random scores."""
    device, tokens = batch.positions.device, len(batch.positions)
    scores = torch.randn(kv_heads, batch.max_blocks, tokens, device=device)
    return (
        random_values((tokens, heads, HEAD_DIM), dtype, device),
        random_values((batch.total_blocks, 2, kv_heads, BLOCK_SIZE, HEAD_DIM), cache_dtype or dtype, device),
        select_blocks(scores, batch.n_valid, head_major=batch.phase == "prefill"),
    )
