"""MiniMax-M3's sparse attention layers, with FP8 caches.

The MoE between them is left out, so every layer reads the same input. They also share one cache: a layer's weights
are several times the L2, so none finds another's keys there.
"""

import copy
from collections.abc import Sequence

import torch

from profile_run.kernels.m3 import Batch, Caches, M3Config, M3SparseAttention, make_batch, rope_table
from profile_run.kernels.m3.config import BLOCK_SIZE
from profile_run.profiler.catalog import Shape
from profile_run.profiler.workloads import Cost, Device, Request, Results, Stack, Step, Switches
from profile_run.profiler.workloads.m3_costs import m3_costs
from profile_run.profiler.workloads.paged import DISTINCT_LAYERS, page_pool, random_values, unzip


def stack(shape: Shape, device: Device) -> Stack:
    config = M3Config(tp_size=shape.tp)
    distinct = [M3SparseAttention(config, device=device) for _ in range(min(shape.layers, DISTINCT_LAYERS))]
    layers = [copy.copy(distinct[number % DISTINCT_LAYERS]) for number in range(shape.layers)]
    for number, layer in enumerate(layers):
        layer.stage_name = f"layer_{number}"
    pages = page_pool(shape, BLOCK_SIZE, device)
    caches = Caches(*(random_values(c.shape, c.dtype, device) for c in layers[0].allocate_caches(pages.numel())))
    cos_sin = rope_table(pages.shape[1] * BLOCK_SIZE, config.rope_theta, device)
    hidden = random_values((shape.tokens + shape.batch, config.hidden_size), torch.bfloat16, device)

    def prepare(requests: Sequence[Request]) -> Batch:
        rows, query_lens, seq_lens = unzip(requests)
        return make_batch(query_lens, seq_lens, pages[rows])

    def forward(batch: Batch, switches: Switches) -> Results:
        tokens = hidden[: len(batch.positions)]
        results: Results = {}
        for number, layer in enumerate(layers):
            q, index_q, _, output = layer.run(tokens, caches, batch, cos_sin, **switches)
            if number in (0, len(layers) - 1):
                results |= {f"Q {number}": q, f"index-Q {number}": index_q, f"output {number}": output}
        return results

    def costs(requests: Sequence[Request]) -> dict[str, Cost]:
        return {name: cost.times(shape.layers) for name, cost in m3_costs(config, *unzip(requests)[1:], 1).items()}

    return Stack(prepare, forward, costs)


def build(shape: Shape, device: Device) -> dict[str, Step]:
    """A whole prompt; its last quarter beside a decode batch; and the decode batch alone."""
    layers = stack(shape, device)
    decodes = [Request(row, 1, shape.context) for row in range(shape.batch)]
    return {
        "prefill": layers.step([Request(shape.batch, shape.tokens, shape.tokens)]),
        "mixed": layers.step([Request(shape.batch, max(shape.tokens // 4, 1), shape.tokens), *decodes]),
        "decode": layers.step(decodes, graph=True),
    }
