"""Qwen3-VL-235B's attention in FP8, between its real projection GEMMs.

As in the `m3` workload, every layer reads the same input and they share one cache. Norms and RoPE are left out.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear

from profile_run.kernels.attention import unified_attention
from profile_run.kernels.constants import FP8
from profile_run.kernels.ragged import locate_tokens
from profile_run.kernels.stage import stage
from profile_run.profiler.catalog import Shape
from profile_run.profiler.workloads import Cost, Device, Request, Results, Stack, Step, Switches
from profile_run.profiler.workloads.attention_inputs import attention_cost
from profile_run.profiler.workloads.costs import gemm_cost
from profile_run.profiler.workloads.paged import DISTINCT_LAYERS, page_pool, random_values, unzip

HIDDEN_SIZE, HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 4096, 64, 4, 128, 16


@dataclass(frozen=True)
class Inputs:
    cu_seqlens_q: torch.Tensor
    max_seqlen_q: int
    seqused_k: torch.Tensor
    max_seqlen_k: int
    block_table: torch.Tensor
    slots: torch.Tensor


def stack(shape: Shape, device: Device) -> Stack:
    heads, kv_heads = HEADS // shape.tp, max(KV_HEADS // shape.tp, 1)
    q_width, width = heads * HEAD_DIM, (heads + 2 * kv_heads) * HEAD_DIM
    weights = [
        [random_values(size, torch.bfloat16, device).mul_(size[1] ** -0.5) for size in sizes]
        for sizes in [((width, HIDDEN_SIZE), (HIDDEN_SIZE, q_width))] * min(shape.layers, DISTINCT_LAYERS)
    ]
    pages = page_pool(shape, PAGE_SIZE, device)
    cache = random_values((pages.numel(), PAGE_SIZE, 2, kv_heads, HEAD_DIM), FP8, device)
    k, v = cache.unbind(2)
    cache_rows = cache.view(pages.numel() * PAGE_SIZE, -1).view(torch.int64)
    hidden = random_values((shape.tokens + shape.batch, HIDDEN_SIZE), torch.bfloat16, device)
    options = {"softmax_scale": HEAD_DIM**-0.5, "causal": True, "window_size": (-1, -1), "softcap": 0}
    options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.ones(1, device=device))

    def prepare(requests: Sequence[Request]) -> Inputs:
        rows, query_lens, seq_lens = unzip(requests)
        cu_seqlens_q, seqused_k = (
            torch.tensor(values, dtype=torch.int32, device=device)
            for values in ([0, *itertools.accumulate(query_lens)], seq_lens)
        )
        request, position = locate_tokens(cu_seqlens_q, seqused_k, sum(query_lens))
        table = pages[rows]
        slots = table[request, position // PAGE_SIZE].long() * PAGE_SIZE + position % PAGE_SIZE
        return Inputs(cu_seqlens_q, max(query_lens), seqused_k, max(seq_lens), table, slots)

    def forward(inputs: Inputs, switches: Switches) -> Results:
        tokens, results = hidden[: len(inputs.slots)], {}
        arguments: dict[str, Any] = {**vars(inputs), **options, **switches}
        del arguments["slots"]
        for number in range(shape.layers):
            qkv_weight, o_weight = weights[number % DISTINCT_LAYERS]
            with stage(f"layer_{number}"):
                with stage("qkv_proj"):
                    qkv = linear(tokens, qkv_weight)
                with stage("cache_write"):
                    qkv = qkv.to(FP8)
                    cache_rows.index_copy_(0, inputs.slots, qkv[:, q_width:].view(torch.int64))
                attended = hidden.new_empty((len(tokens), heads, HEAD_DIM))
                unified_attention(qkv[:, :q_width].unflatten(1, (heads, HEAD_DIM)), k, v, attended, **arguments)
                with stage("o_proj"):
                    output = linear(attended.flatten(1), o_weight)
            if number in (0, shape.layers - 1):
                results[f"output {number}"] = output
        return results

    def costs(requests: Sequence[Request]) -> dict[str, Cost]:
        _, query_lens, seq_lens = unzip(requests)
        each = {
            "qkv_proj": gemm_cost(sum(query_lens), HIDDEN_SIZE, width),
            "attention": attention_cost(query_lens, seq_lens, heads, kv_heads, HEAD_DIM, element_size=1),
            "o_proj": gemm_cost(sum(query_lens), q_width, HIDDEN_SIZE),
        }
        return {name: cost.times(shape.layers) for name, cost in each.items()}

    return Stack(prepare, forward, costs)


def build(shape: Shape, device: Device) -> dict[str, Step]:
    """The last chunk of a prompt of `context` tokens, or a whole one if `tokens` is no less; and a decode batch."""
    layers = stack(shape, device)
    return {
        "prefill": layers.step([Request(shape.batch, shape.tokens, max(shape.tokens, shape.context))]),
        "decode": layers.step([Request(row, 1, shape.context) for row in range(shape.batch)], graph=True),
    }
