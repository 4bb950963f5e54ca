"""MiniMax-M3's producer and sparse attention."""

from collections.abc import Sequence
from functools import partial

import torch

from profile_run.kernels.constants import FP8
from profile_run.kernels.m3 import M3Config, plan_from, produce, sparse_attention
from profile_run.profiler.benchmarks.case import Case, Trial
from profile_run.profiler.workloads.m3_costs import m3_costs
from profile_run.profiler.workloads.m3_inputs import attention_inputs, producer_arguments, shuffled_batch

BF16 = torch.bfloat16


def _producer(tokens: int, tp: int = 1) -> Trial:
    config = M3Config(tp_size=tp)
    arguments = producer_arguments(
        shuffled_batch([tokens], [tokens], "cuda"), config.num_heads, config.num_kv_heads, FP8
    )
    return Trial(partial(produce, **arguments), **vars(m3_costs(config, [tokens], [tokens], 1)["producer"]))


def _attention(query_lens: Sequence[int], seq_lens: Sequence[int], dtype: torch.dtype = FP8, tp: int = 1) -> Trial:
    """From the selection on, so K2Q is included."""
    config = M3Config(tp_size=tp)
    batch = shuffled_batch(query_lens, seq_lens, "cuda")
    q, cache, selected = attention_inputs(batch, config.num_heads, config.num_kv_heads, dtype)
    cost = m3_costs(config, query_lens, seq_lens, dtype.itemsize)["sparse_attention"]
    return Trial(lambda: sparse_attention(q, cache, plan_from(selected, batch), batch), **vars(cost))


def _prefill(name: str, query_lens: list[int], seq_lens: list[int], dtype: torch.dtype = FP8, tp: int = 1) -> Case:
    return Case(f"sparse-{name}", partial(_attention, query_lens, seq_lens, dtype, tp), flush_cache=True)


_RAGGED = [3001, 517, 4099, 64, 1250]

CASES = [
    Case("producer-8k", partial(_producer, 8192)),
    Case("producer-256", partial(_producer, 256)),
    Case("producer-8k-tp8", partial(_producer, 8192, tp=8)),
    _prefill("prefill-8k-bf16", [8192], [8192], BF16),
    _prefill("prefill-8k-fp8", [8192], [8192]),
    _prefill("prefill-32k-fp8", [32768], [32768]),
    _prefill("prefill-2k-fp8", [2048], [2048]),
    _prefill("prefill-128k-fp8", [131072], [131072]),
    _prefill("prefill-8k-fp8-tp4", [8192], [8192], tp=4),
    _prefill("prefill-8k-fp8-tp8", [8192], [8192], tp=8),
    _prefill("prefill-ragged-fp8", _RAGGED, [5 * tokens for tokens in _RAGGED]),
    _prefill("mixed-fp8", [2048, *[1] * 64], [8192] * 65),
    Case("sparse-decode-64x8k-fp8", partial(_attention, [1] * 64, [8192] * 64)),
    Case("sparse-decode-64x8k-bf16", partial(_attention, [1] * 64, [8192] * 64, BF16)),
    Case("sparse-decode-64x8k-fp8-tp8", partial(_attention, [1] * 64, [8192] * 64, tp=8)),
    Case("sparse-decode-1x128k-fp8", partial(_attention, [1], [131072])),
    Case("sparse-verify-16x4-fp8", partial(_attention, [4] * 16, [8192] * 16)),
]
