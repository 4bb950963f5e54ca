"""The feed-forward layers: a dense MLP, and the MoE with its shared experts.

    MoE(x) = up(RMSNorm(sum_e weight_e MLP_e(down(x)))) + MLP_shared(x)

Kimi Linear's experts work at full width, without `down`, the norm and `up`.
"""

from collections.abc import Callable

import torch
from torch import nn

from profile_run.kernels.k3.activation import Activation, gated_activation
from profile_run.kernels.k3.config import KimiConfig, Rank
from profile_run.kernels.k3.experts import check_expert_sizes, routed_experts
from profile_run.kernels.k3.grouped_gemm import ExpertWeights, random_experts
from profile_run.kernels.k3.mla import rms_norm
from profile_run.kernels.k3.router import Routing, choose_experts
from profile_run.kernels.kda.projections import frozen, linear
from profile_run.kernels.stage import stage

AllReduce = Callable[[torch.Tensor], torch.Tensor]


class Mlp(nn.Module):
    def __init__(self, hidden_size: int, inner_size: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.gate_up_proj = linear(hidden_size, 2 * inner_size)
        self.down_proj = linear(inner_size, hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(gated_activation(self.gate_up_proj(x), self.activation))


class Router(nn.Module):
    def __init__(self, config: KimiConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = linear(config.hidden_size, config.num_experts).weight
        self.e_score_correction_bias = frozen(torch.zeros(config.num_experts, dtype=torch.float32))

    @stage("router")
    def forward(self, x: torch.Tensor) -> Routing:
        # Products of BF16 values are exact in float32, so asking for a float32 result is as good as widening first.
        logits = torch.mm(x, self.weight.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ self.weight.float().T
        config = self.config
        return choose_experts(
            logits,
            self.e_score_correction_bias,
            config.num_experts_per_token,
            renormalize=config.moe_renormalize,
            scale=config.routed_scaling_factor,
        )


class ExpertMatrices(nn.Module):
    """One matrix of every local expert."""

    def __init__(self, weights: ExpertWeights) -> None:
        super().__init__()
        self.values = frozen(weights.values)
        self.scales = None if weights.scales is None else frozen(weights.scales)

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.values, self.scales)


class Moe(nn.Module):
    def __init__(self, config: KimiConfig, rank: Rank) -> None:
        super().__init__()
        self.config, self.activation = config, config.activation()
        self.local_experts = rank.experts(config.num_experts)
        width = config.routed_expert_hidden_size or config.hidden_size
        inner = rank.share("moe_intermediate_size", config.moe_intermediate_size, rank.expert_tp)
        check_expert_sizes(width, inner)
        self.gate = Router(config)
        self.gate_up = ExpertMatrices(random_experts(len(self.local_experts), 2 * inner, width, config.mxfp4_experts))
        self.down = ExpertMatrices(random_experts(len(self.local_experts), width, inner, config.mxfp4_experts))
        if config.latent_moe_use_norm:
            self.routed_expert_down_proj = linear(config.hidden_size, width)
            self.routed_expert_norm = rms_norm(width, config.rms_norm_eps)
            self.routed_expert_up_proj = linear(width, config.hidden_size)
        shared = rank.share("the shared experts' size", config.num_shared_experts * config.moe_intermediate_size)
        self.shared_experts = Mlp(config.hidden_size, shared, self.activation) if shared else None

    @stage("moe")
    def forward(self, x: torch.Tensor, all_reduce: AllReduce, *, fused: bool = True) -> torch.Tensor:
        routing, latent = self.gate(x), self.config.latent_moe_use_norm
        with stage("latent_down"):
            narrow = self.routed_expert_down_proj(x) if latent else x
        local = {"first_expert": self.local_experts.start, "num_experts": self.config.num_experts}
        # The norm is not linear, so the ranks' parts must be added before it.
        out = all_reduce(
            routed_experts(
                narrow, routing, self.gate_up.weights, self.down.weights, self.activation, fused=fused, **local
            )
        )
        if latent:
            with stage("latent_up"):
                out = self.routed_expert_up_proj(self.routed_expert_norm(out))
        if self.shared_experts is not None:
            with stage("shared_experts"):
                out += all_reduce(self.shared_experts(x))
        return out
