"""Random paged attention calls, shared by the benchmarks and the tests so that what is timed is verified."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from profile_run.profiler.workloads import Cost, Device
from profile_run.profiler.workloads.costs import product_cost
from profile_run.profiler.workloads.paged import random_values, shuffled_table


def attention_arguments(
    query_lens: Sequence[int],
    seq_lens: Sequence[int],
    device: Device,
    *,
    heads: tuple[int, int] = (64, 4),
    head_dim: int = 128,
    page_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = None,
    window: int = 0,
) -> dict[str, Any]:
    """The keywords of a causal `unified_attention` call. FP8 tensors come with descales."""
    table, num_pages = shuffled_table(seq_lens, page_size, device)
    q = random_values((sum(query_lens), heads[0], head_dim), dtype, device)
    k, v = (random_values((num_pages, page_size, heads[1], head_dim), cache_dtype or dtype, device) for _ in range(2))

    def descale(tensor: torch.Tensor, value: float) -> torch.Tensor | None:
        return torch.tensor([value], device=device) if tensor.element_size() == 1 else None

    return {
        "q": q,
        "k": k,
        "v": v,
        "out": torch.empty_like(q, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype),
        "cu_seqlens_q": torch.tensor([0, *itertools.accumulate(query_lens)], dtype=torch.int32, device=device),
        "max_seqlen_q": max(query_lens),
        "seqused_k": torch.tensor(seq_lens, dtype=torch.int32, device=device),
        "max_seqlen_k": max(seq_lens),
        "softmax_scale": head_dim**-0.5,
        "causal": True,
        "window_size": (window - 1, 0) if window else (-1, -1),
        "block_table": table,
        "softcap": 0,
        "q_descale": descale(q, 0.75),
        "k_descale": descale(k, 1.5),
        "v_descale": descale(v, 0.25),
    }


def attention_cost(
    query_lens: Sequence[int],
    seq_lens: Sequence[int],
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    element_size: int,
    window: int = 0,
) -> Cost:
    pairs = keys = 0
    for new, length in zip(query_lens, seq_lens, strict=True):
        reach = window or length
        pairs += sum(min(visible, reach) for visible in range(length - new + 1, length + 1))
        keys += min(length, reach + new - 1)
    size = head_dim * (sum(query_lens) * heads * (element_size + 2) + 2 * keys * kv_heads * element_size)
    return product_cost(size, 4 * pairs * heads * head_dim, element_size)
