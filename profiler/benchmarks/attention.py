"""Unified paged attention, with 64 query heads and 4 KV heads of size 128, or one rank's share."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from profile_run.kernels.attention import unified_attention
from profile_run.kernels.card import card_of
from profile_run.kernels.constants import FP8
from profile_run.profiler.benchmarks.case import Call, Case, Trial
from profile_run.profiler.workloads.attention_inputs import attention_arguments, attention_cost

BF16 = torch.bfloat16


def _flash_attention_3(arguments: dict[str, Any]) -> dict[str, Call]:
    """The same call through vLLM's FlashAttention-3, if that is installed. It needs a Hopper, and one dtype."""
    q = arguments["q"]
    if not (find_spec("vllm") and card_of(q.device).hopper and q.dtype == arguments["k"].dtype):
        return {}
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    per_head = (len(arguments["seqused_k"]), arguments["k"].shape[2])
    descales = {
        name: value.expand(per_head) for name, value in arguments.items() if "descale" in name and value is not None
    }
    return {"FlashAttention-3": partial(flash_attn_varlen_func, **arguments | descales, fa_version=3)}


def _case(
    name: str,
    queries: list[int],
    keys: list[int],
    dtype: torch.dtype,
    *,
    tp: int = 1,
    spread: float = 1,
    page_size: int = 16,
    window: int = 0,
    head_dim: int = 128,
    cache_dtype: torch.dtype | None = None,
) -> Case:
    """`spread` is about the standard deviation of the logits."""

    def build() -> Trial:
        heads = 64 // tp, max(4 // tp, 1)
        arguments = attention_arguments(
            queries,
            keys,
            "cuda",
            heads=heads,
            head_dim=head_dim,
            page_size=page_size,
            dtype=dtype,
            cache_dtype=cache_dtype,
            window=window,
        )
        arguments["softmax_scale"] *= spread
        cost = attention_cost(queries, keys, *heads, head_dim, element_size=dtype.itemsize, window=window)
        return Trial(partial(unified_attention, **arguments), **vars(cost), peers=_flash_attention_3(arguments))

    return Case(f"attn-{name}", build, flush_cache=max(queries) > 64)


_RAGGED = [61440, 300, 9000, 2500, 31000, 120, 700, 15000] * 4

CASES = [
    _case("prefill-8k-bf16", [8192], [8192], BF16),
    _case("prefill-8k-fp8", [8192], [8192], FP8),
    _case("prefill-60k-bf16", [8192], [61440], BF16),
    _case("prefill-60k-fp8", [8192], [61440], FP8),
    _case("decode-32x60k-bf16", [1] * 32, [61440] * 32, BF16),
    _case("decode-32x60k-fp8", [1] * 32, [61440] * 32, FP8),
    _case("decode-128x8k-fp8", [1] * 128, [8192] * 128, FP8),
    _case("decode-8x2k-bf16", [1] * 8, [2048] * 8, BF16),
    _case("prefill-8k-bf16-page64", [8192], [8192], BF16, page_size=64),
    _case("prefill-8k-fp8-page128", [8192], [8192], FP8, page_size=128),
    _case("prefill-8k-bf16-window1k", [8192], [8192], BF16, window=1024),
    _case("prefill-8k-bf16-peaked", [8192], [8192], BF16, spread=6),
    _case("prefill-8k-fp8-peaked", [8192], [8192], FP8, spread=6),
    _case("prefill-8k-fp8-cache", [8192], [8192], BF16, cache_dtype=FP8),
    _case("prefill-5001-bf16-d64", [5001], [5001], BF16, head_dim=64),
    _case("prefill-5001-bf16-d256", [5001], [5001], BF16, tp=4, head_dim=256),
    _case("prefill-777-bf16", [777], [777], BF16),
    _case("prefill-ragged-bf16-tp2", [3001, 517, 4099, 64, 1250], [3001, 2585, 20495, 320, 1250], BF16, tp=2),
    _case("prefill-8k-fp8-tp8", [8192], [8192], FP8, tp=8),
    _case("prefill-128k-fp8-tp4", [8192], [131072], FP8, tp=4),
    _case("prefill-100of60k-bf16", [100], [61440], BF16),
    _case("mixed-fp8", [2048, *[1] * 32], [8192, *_RAGGED], FP8),
    _case("verify-32x4-fp8", [4] * 32, [8192] * 32, FP8),
    _case("decode-ragged-fp8", [1] * 32, _RAGGED, FP8),
    _case("decode-1x128k-bf16", [1], [131072], BF16),
    _case("decode-1x128k-fp8-tp8", [1], [131072], FP8, tp=8),
    _case("decode-37x5001-bf16-tp4", [1] * 37, [5001] * 37, BF16, tp=4),
    _case("decode-37x5001-bf16-d64", [1] * 37, [5001] * 37, BF16, head_dim=64),
    _case("decode-37x5001-bf16-d256", [1] * 37, [5001] * 37, BF16, tp=4, head_dim=256),
    _case("decode-128x8k-fp8-page128", [1] * 128, [8192] * 128, FP8, page_size=128),
    _case("decode-128x8k-bf16-window1k", [1] * 128, [8192] * 128, BF16, window=1024),
]
