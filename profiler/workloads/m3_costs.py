"""The least work of each stage of one MiniMax-M3 sparse layer."""

from collections.abc import Sequence

import numpy as np

from profile_run.kernels.m3 import M3Config
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM, TOPK
from profile_run.profiler.workloads import Cost
from profile_run.profiler.workloads.costs import gemm_cost, product_cost


def m3_costs(
    config: M3Config, query_lens: Sequence[int], seq_lens: Sequence[int], element_size: int
) -> dict[str, Cost]:
    """`element_size` is that of the caches."""
    tokens, heads, kv_heads = sum(query_lens), config.num_heads, config.num_kv_heads
    positions = np.concatenate([np.arange(end - new, end) for new, end in zip(query_lens, seq_lens, strict=True)])
    full_blocks = positions // BLOCK_SIZE
    scored = kv_heads * int(full_blocks.sum())
    attended_keys = int((np.minimum(full_blocks, TOPK - 1) * BLOCK_SIZE + positions % BLOCK_SIZE + 1).sum())
    keys_read = sum(min(length, new * TOPK * BLOCK_SIZE) for new, length in zip(query_lens, seq_lens, strict=True))
    selection_bytes = 4 * tokens * kv_heads * TOPK
    head_bytes = HEAD_DIM * element_size
    return {
        "qkv_proj": gemm_cost(tokens, config.hidden_size, config.packed_width),
        "producer": Cost(tokens * config.packed_width * (2 + element_size)),
        "block_scores": product_cost(
            (tokens * kv_heads + sum(seq_lens)) * head_bytes, 2 * scored * BLOCK_SIZE * HEAD_DIM, element_size
        ),
        "selector": Cost(4 * scored + selection_bytes),
        "k2q": Cost(2 * selection_bytes),
        "sparse_attention": product_cost(
            tokens * heads * (head_bytes + 2 * HEAD_DIM) + 2 * keys_read * kv_heads * head_bytes,
            4 * attended_keys * heads * HEAD_DIM,
            element_size,
        ),
        "o_proj": gemm_cost(tokens, heads * HEAD_DIM, config.hidden_size),
    }
