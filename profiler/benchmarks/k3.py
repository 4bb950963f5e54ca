"""Kimi's KDA, attention residual, experts and FP8 linear layers, at K3's sizes."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

import torch

from profile_run.kernels.k3 import KIMI_K3, Fp8Linear, attention_residual, choose_experts, routed_experts
from profile_run.kernels.k3.activation import gated_activation
from profile_run.kernels.k3.mxfp4 import dequantize
from profile_run.kernels.kda import chunked_recurrence, commit_drafts, fused_step, make_batch, output_norm_, short_conv
from profile_run.kernels.kda.projections import InputProjections
from profile_run.profiler.benchmarks.case import Call, Case, Trial
from profile_run.profiler.workloads.k3_costs import attn_res_cost, experts_cost, fp8_linear_cost, kda_costs
from profile_run.profiler.workloads.k3_inputs import (
    normal,
    random_mixer,
    random_mlps,
    random_pools,
    random_projected,
    random_routing,
)

DIM, HIDDEN = KIMI_K3.head_dim, KIMI_K3.hidden_size
_normal = partial(normal, device="cuda")


def _prefill(lengths: Sequence[int], heads: int, lower_bound: float | None = -5.0, conv: bool = False) -> Trial:
    q, k, v, f, _, beta = random_projected(sum(lengths), heads, DIM, "cuda")
    conv_weight, decay, _ = random_mixer(heads, DIM, lower_bound, "cuda")
    pools = random_pools(len(lengths), heads, DIM, "cuda")
    batch = make_batch(lengths, range(len(lengths)), [True] * len(lengths), "cuda")
    costs = kda_costs(sum(lengths), len(lengths), heads, DIM)
    if conv:
        return Trial(partial(short_conv, q, k, v, conv_weight, pools.conv, *batch[:2]), **vars(costs["conv"]))
    q, k, v, f = (each.contiguous() for each in (q, k, v, f))  # as the convolution and `f_b` leave them
    run = partial(chunked_recurrence, q, k, v, f, beta, decay, pools.recurrent, *batch[:2])
    return Trial(run, **vars(costs["recurrence"]))


def _step(requests: int, rows: int, heads: int) -> Trial:
    """After a verify, the requests have accepted each possible number of drafts equally often."""
    projected = random_projected(requests * rows, heads, DIM, "cuda")
    pools = random_pools(requests, heads, DIM, "cuda", max_drafts=rows - 1)
    generating = make_batch([], range(requests), [True] * requests, "cuda").generating
    if rows > 1:
        pools.accept(generating.slots, generating.slots % rows)
    run = partial(fused_step, projected, *random_mixer(heads, DIM, -5.0, "cuda"), pools, generating)
    return Trial(run, **vars(kda_costs(requests * rows, requests, heads, DIM)["fused_step"]))


def _commit(requests: int, heads: int) -> Trial:
    """There are no drafts to apply, but the states move all the same."""
    pools = random_pools(requests, heads, DIM, "cuda", max_drafts=2)
    slots = torch.arange(requests, dtype=torch.int32, device="cuda")
    return Trial(partial(commit_drafts, pools, slots), bytes=2 * pools.recurrent.nbytes)


def _output_norm(tokens: int, heads: int) -> Trial:
    o, gate = _normal(2, tokens, heads * DIM)
    run = partial(output_norm_, o, gate, random_mixer(heads, DIM, None, "cuda")[2])
    return Trial(run, **vars(kda_costs(tokens, 1, heads, DIM)["output_norm"]))


def _projections(tokens: int, heads: int = 12) -> Trial:
    """The six matrices that read the input; `f_b` follows them either way."""
    with torch.device("cuda"):
        projections = InputProjections(HIDDEN, heads, DIM, full_rank_gate=True)
    projections.finalize()
    x, size = _normal(tokens, HIDDEN), sum((projections.wide | projections.narrow).values()) * HIDDEN
    peers = {"six cuBLAS GEMMs": partial(projections.first_level, x, fused=False)}
    return Trial(partial(projections.first_level, x, fused=True), 2 * size, 2 * tokens * size, peers=peers)


def _attn_res(tokens: int, snapshots: int) -> Trial:
    rows = _normal(snapshots + 1, tokens, HIDDEN)
    key_weight, query, norm_weight = _normal(HIDDEN), _normal(HIDDEN) * HIDDEN**-0.5, _normal(HIDDEN)
    peers: dict[str, Call] = {}
    if find_spec("fla"):
        from fla.ops.attnres import fused_attnres

        peers["fla"] = partial(fused_attnres, query, rows.unbind(), key_weight, norm_weight, 1e-5)
    run = partial(attention_residual, rows[-1], rows[:-1], key_weight, query, 1e-5, norm_weight=norm_weight)
    return Trial(run, **vars(attn_res_cost(tokens, HIDDEN, snapshots)), peers=peers)


def _router(tokens: int) -> Trial:
    logits, bias = torch.randn(tokens + 1, KIMI_K3.num_experts, device="cuda").split([tokens, 1])
    choices = KIMI_K3.num_experts_per_token
    peers = {"torch.topk": lambda: (logits.sigmoid() + bias).topk(choices)}
    return Trial(partial(choose_experts, logits, bias[0], choices), bytes=logits.nbytes, peers=peers)


def _activation(tokens: int, width: int) -> Trial:
    gate_up = _normal(tokens, 2 * width)
    return Trial(partial(gated_activation, gate_up, KIMI_K3.activation()), bytes=3 * gate_up.nbytes // 2)


def _experts(tokens: int, mxfp4: bool, local: int = 112, inner: int = 3072) -> Trial:
    """One of eight ranks. The peer gets BF16 weights and rows already sorted, and is spared the weighted sum."""
    width, total, activation = 3584, KIMI_K3.num_experts, KIMI_K3.activation()
    x, routing = _normal(tokens, width), random_routing(tokens, total, KIMI_K3.num_experts_per_token, "cuda")
    gate_up, down = random_mlps(local, width, inner, mxfp4, "cuda")
    counts = torch.bincount(routing.experts.flatten(), minlength=total)[:local]
    rows, ends = _normal(int(counts.sum()), width), counts.cumsum(0).int()
    first, second = (
        values
        if scales is None
        else torch.stack([dequantize(*each).bfloat16() for each in zip(values, scales, strict=True)])
        for values, scales in (gate_up, down)
    )

    def grouped_mm() -> torch.Tensor:
        return torch._grouped_mm(gated_activation(torch._grouped_mm(rows, first.mT, ends), activation), second.mT, ends)

    return Trial(
        partial(routed_experts, x, routing, gate_up, down, activation, num_experts=total),
        **vars(experts_cost(tokens, counts, gate_up, down)),
        peers={"torch._grouped_mm": grouped_mm},
    )


def _fp8(tokens: int, outputs: int = 6144) -> Trial:
    x, weight = _normal(tokens, HIDDEN), _normal(outputs, HIDDEN)
    peers = {"cuBLAS in BF16": lambda: x @ weight.T}
    return Trial(partial(Fp8Linear(weight), x), **vars(fp8_linear_cost(tokens, *weight.shape)), peers=peers)


CASES = [
    Case("kda-prefill-8k-h96", partial(_prefill, [8192], 96), flush_cache=True),
    Case("kda-prefill-8k-h12", partial(_prefill, [8192], 12), flush_cache=True),
    Case("kda-prefill-ragged-h12", partial(_prefill, [3001, 517, 4099, 64, 1250, 7], 12), flush_cache=True),
    Case("kda-prefill-8k-h32-softplus", partial(_prefill, [8192], 32, None), flush_cache=True),
    Case("kda-prefill-5001-h48", partial(_prefill, [5001], 48), flush_cache=True),
    Case("kda-prefill-5001-h24", partial(_prefill, [5001], 24), flush_cache=True),
    Case("kda-prefill-128k-h12", partial(_prefill, [131072], 12), flush_cache=True),
    Case("kda-prefill-333-h12", partial(_prefill, [333], 12)),
    Case("kda-prefill-100x77-h12", partial(_prefill, [77] * 100, 12), flush_cache=True),
    Case("kda-conv-8k-h12", partial(_prefill, [8192], 12, conv=True)),
    Case("kda-conv-ragged-h24", partial(_prefill, [3001, 517, 2, 1250], 24, conv=True)),
    Case("kda-output-norm-5001-h24", partial(_output_norm, 5001, 24)),
    Case("kda-decode-64-h96", partial(_step, 64, 1, 96)),
    Case("kda-decode-64-h12", partial(_step, 64, 1, 12)),
    Case("kda-decode-1-h12", partial(_step, 1, 1, 12)),
    Case("kda-decode-19-h48", partial(_step, 19, 1, 48)),
    Case("kda-verify-64x3-h12", partial(_step, 64, 3, 12)),
    Case("kda-verify-37x5-h24", partial(_step, 37, 5, 24)),
    Case("kda-commit-37-h24", partial(_commit, 37, 24)),
    Case("kda-proj-verify-192", partial(_projections, 192)),
    Case("kda-proj-verify-1", partial(_projections, 1)),
    Case("kda-proj-verify-111-h24", partial(_projections, 111, 24)),
    Case("k3-attn-res-8k-n8", partial(_attn_res, 8192, 8)),
    Case("k3-attn-res-64-n8", partial(_attn_res, 64, 8)),
    Case("k3-attn-res-3001-n1", partial(_attn_res, 3001, 1)),
    Case("k3-attn-res-192-n8", partial(_attn_res, 192, 8)),
    Case("k3-attn-res-1-n3", partial(_attn_res, 1, 3)),
    Case("k3-router-5001", partial(_router, 5001)),
    Case("k3-router-1", partial(_router, 1)),
    Case("k3-activation-5001", partial(_activation, 5001, 4224)),
    Case("k3-moe-8k-mxfp4", partial(_experts, 8192, True)),
    Case("k3-moe-8k-bf16", partial(_experts, 8192, False)),
    Case("k3-moe-64-mxfp4", partial(_experts, 64, True)),
    Case("k3-moe-64-bf16", partial(_experts, 64, False)),
    Case("k3-moe-1k-mxfp4", partial(_experts, 1000, True)),
    Case("k3-moe-5k-mxfp4", partial(_experts, 5000, True)),
    Case("k3-moe-1-mxfp4", partial(_experts, 1, True)),
    Case("k3-moe-64-mxfp4-cut", partial(_experts, 64, True, 896, 384)),
    Case("k3-fp8-8k", partial(_fp8, 8192)),
    Case("k3-fp8-192", partial(_fp8, 192)),
    Case("k3-fp8-64", partial(_fp8, 64)),
    Case("k3-fp8-1", partial(_fp8, 1)),
    Case("k3-fp8-1001-h24", partial(_fp8, 1001, 12288)),
    Case("k3-fp8-192-shared", partial(_fp8, 192, 1536)),
]
