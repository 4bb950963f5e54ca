"""MiniMax-M3's sparse planning."""

from collections.abc import Sequence
from functools import partial

import torch

from profile_run.kernels.constants import FP8
from profile_run.kernels.m3 import Batch, M3Config, block_scores, build_k2q, hand_off, plan_blocks, select_blocks
from profile_run.kernels.m3.config import TOPK
from profile_run.profiler.benchmarks.case import Case, Trial
from profile_run.profiler.workloads.m3_costs import m3_costs
from profile_run.profiler.workloads.m3_inputs import index_inputs, shuffled_batch

HEADS = 4


def _prefill(tokens: int, width: int | None = None) -> tuple[Batch, torch.Tensor]:
    batch = shuffled_batch([tokens], [tokens], "cuda")
    return batch, torch.randn(HEADS, width or batch.max_blocks, tokens, device="cuda")


def _select(tokens: int, width: int | None = None) -> Trial:
    batch, scores = _prefill(tokens, width)
    return Trial(
        lambda: select_blocks(scores, batch.n_valid, head_major=True),
        bytes=4 * HEADS * (int(batch.n_valid.sum()) + tokens * TOPK),
    )


def _k2q(tokens: int) -> Trial:
    batch, scores = _prefill(tokens)
    q2k = hand_off(select_blocks(scores, batch.n_valid, head_major=True))
    sizes = {"num_rows": batch.total_blocks, "max_blocks": batch.max_blocks}
    return Trial(lambda: build_k2q(q2k, batch.cu_seqlens_q, batch.cu_seqlens_k, **sizes), bytes=2 * q2k.nbytes)


def _plan(query_lens: Sequence[int], seq_lens: Sequence[int], tp: int = 1, scores_only: bool = False) -> Trial:
    config = M3Config(tp_size=tp)
    batch = shuffled_batch(query_lens, seq_lens, "cuda")
    index_q, cache = index_inputs(batch, config.num_kv_heads, FP8)
    return Trial(
        partial(block_scores, index_q, cache, batch.block_table, batch.cu_seqlens_q, batch.seq_lens)
        if scores_only
        else partial(plan_blocks, index_q, cache, batch),
        **vars(m3_costs(config, query_lens, seq_lens, 1)["block_scores"]),
    )


_RAGGED = [3001, 517, 4099, 64, 1250]

CASES = [
    Case("select-8k", partial(_select, 8192)),
    Case("select-8k-padded", partial(_select, 8192, 128)),
    Case("select-32k", partial(_select, 32768)),
    Case("k2q-8k", partial(_k2q, 8192)),
    Case("scores-8k", partial(_plan, [8192], [8192], scores_only=True)),
    Case("plan-8k", partial(_plan, [8192], [8192])),
    Case("plan-8k-tp4", partial(_plan, [8192], [8192], tp=4)),
    Case("plan-ragged", partial(_plan, _RAGGED, [5 * tokens for tokens in _RAGGED])),
    Case("plan-mixed", partial(_plan, [4096, *[1] * 63], [8192] * 64)),
    Case("plan-128k", partial(_plan, [131072], [131072])),
    Case("plan-decode-64x8k", partial(_plan, [1] * 64, [8192] * 64)),
    Case("plan-decode-1x128k", partial(_plan, [1], [131072])),
]
