"""The least work of Kimi's kernels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from profile_run.kernels.k3 import Fp8Linear, KimiModel, Routing
from profile_run.kernels.k3.grouped_gemm import ExpertWeights
from profile_run.kernels.k3.moe import Moe
from profile_run.kernels.kda import KdaLayer
from profile_run.profiler.workloads import Cost


def kda_costs(tokens: int, requests: int, heads: int, dim: int) -> dict[str, Cost]:
    """Prefill runs the first three stages; decode and verify run the last."""
    activation, states = 2 * tokens * heads * dim, 4 * requests * heads * dim * dim
    return {
        "conv": Cost(6 * activation),
        "recurrence": Cost(5 * activation + 2 * states),
        "output_norm": Cost(3 * activation),
        "fused_step": Cost(6 * activation + 2 * states),
    }


def attn_res_cost(tokens: int, width: int, snapshots: int, *, update: bool = False) -> Cost:
    return Cost(2 * tokens * width * (snapshots + 2 + 2 * update))


def experts_cost(tokens: int, counts: torch.Tensor, gate_up: ExpertWeights, down: ExpertWeights) -> Cost:
    """`counts` says how many tokens chose each local expert. One that nobody chose is not read."""
    width, inner = down.values.shape[-2], gate_up.values.shape[-2] // 2
    expert_bytes = sum(tensor[0].nbytes for tensor in (*gate_up, *down) if tensor is not None)
    size = int(counts.count_nonzero()) * expert_bytes + 4 * tokens * width
    return Cost(size, bf16_flops=6 * int(counts.sum()) * width * inner)


def fp8_linear_cost(tokens: int, outputs: int, inputs: int) -> Cost:
    return Cost(outputs * inputs + 2 * tokens * (outputs + inputs), fp8_flops=2 * tokens * outputs * inputs)


def k3_costs(
    model: KimiModel, routings: Mapping[str, Routing], tokens: int, requests: int, *, prefill: bool
) -> dict[str, Cost]:
    """Over all the layers of a step that only prefills or only generates. `routings` go by their router's path."""
    found: dict[str, list[Cost]] = defaultdict(list)
    found["attn_res"] += _residual_costs(model, tokens)
    for path, module in model.named_modules():
        if isinstance(module, KdaLayer):
            for name, cost in kda_costs(tokens, requests, module.config.num_heads, module.config.head_dim).items():
                if (name != "fused_step") == prefill:
                    found[name].append(cost)
        elif isinstance(module, Moe):
            counts = torch.bincount(routings[f"{path}.gate"].experts.flatten(), minlength=model.config.num_experts)
            local = counts[module.local_experts.start : module.local_experts.stop]
            found["choose_experts"].append(Cost(4 * tokens * len(counts)))
            found["experts"].append(experts_cost(tokens, local, module.gate_up.weights, module.down.weights))
        elif isinstance(module, Fp8Linear):
            found["fp8_linear"].append(fp8_linear_cost(tokens, *module.weight.T.shape))
    return {name: sum(costs, Cost(0)) for name, costs in found.items()}


def _residual_costs(model: KimiModel, tokens: int) -> Iterator[Cost]:
    """Two mixes a layer and one at the end. Each adds an update, except the first and those after a snapshot."""
    width, snapshots = model.config.hidden_size, 0
    for number, layer in enumerate(model.layers):
        yield attn_res_cost(tokens, width, snapshots, update=number > 0)
        snapshots += bool(layer.starts_block)
        yield attn_res_cost(tokens, width, snapshots, update=not layer.starts_block)
    yield attn_res_cost(tokens, width, snapshots, update=True)
