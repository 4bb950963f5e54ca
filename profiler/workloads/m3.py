"""MiniMax-M3's sparse layers, up to the plan: the projection GEMMs, the index cache and sparse planning.

Attention is left out, so the output projection takes the layer's queries as its input.
"""

import functools

import torch

from profile_run.kernels.m3 import Batch, plan_blocks
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM
from profile_run.kernels.stage import stage
from profile_run.profiler.catalog import Shape
from profile_run.profiler.workloads import Results, Step, Switches
from profile_run.profiler.workloads.m3_inputs import Device, random_values, shuffled_batch

HIDDEN_SIZE, NUM_HEADS, NUM_KV_HEADS = 6144, 64, 4
FP8 = torch.float8_e4m3fn


def build(shape: Shape, device: Device) -> dict[str, Step]:
    num_heads, num_kv_heads = NUM_HEADS // shape.tp, max(NUM_KV_HEADS // shape.tp, 1)
    widths = [heads * HEAD_DIM for heads in (num_heads, 2 * num_kv_heads, num_kv_heads, 1)]

    def weight(outputs: int, inputs: int) -> torch.Tensor:
        return random_values((outputs, inputs), torch.bfloat16, device).mul_(inputs**-0.5)

    weights = [(weight(sum(widths), HIDDEN_SIZE), weight(HIDDEN_SIZE, widths[0])) for _ in range(shape.layers)]

    def forward(hidden: torch.Tensor, caches: list[torch.Tensor], batch: Batch, switches: Switches) -> Results:
        results = {}
        for number, ((qkv_weight, o_weight), cache) in enumerate(zip(weights, caches, strict=True)):
            with stage(f"layer_{number}"):
                with stage("qkv_proj"):
                    q, _, index_q, index_k = (hidden @ qkv_weight.T).split(widths, dim=1)
                with stage("index_cache"):
                    index_q = index_q.to(FP8).view(-1, num_kv_heads, HEAD_DIM)
                    cache.view(torch.uint8).view(-1, HEAD_DIM)[batch.slots] = index_k.to(FP8).view(torch.uint8)
                plan = plan_blocks(index_q, cache, batch, **switches)
                with stage("o_proj"):
                    hidden = q @ o_weight.T
            results[f"layer {number} selection"] = plan.selected
        return results | {"hidden": hidden}

    def step(query_lens: list[int], seq_lens: list[int], graph: bool) -> Step:
        batch = shuffled_batch(query_lens, seq_lens, device)
        hidden = random_values((sum(query_lens), HIDDEN_SIZE), torch.bfloat16, device)
        caches = [random_values((batch.total_blocks, 1, BLOCK_SIZE, HEAD_DIM), FP8, device) for _ in weights]
        return Step(functools.partial(forward, hidden, caches, batch), graph)

    return {
        "prefill": step([shape.tokens], [shape.tokens], graph=False),
        "decode": step([1] * shape.batch, [shape.context] * shape.batch, graph=True),
    }
