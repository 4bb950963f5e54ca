"""Random Kimi inputs, shared by the benchmarks and the tests so that what is timed is verified."""

import math

import torch

from profile_run.kernels.k3.grouped_gemm import ExpertWeights, random_experts
from profile_run.kernels.k3.router import Routing
from profile_run.kernels.kda.gates import Decay
from profile_run.kernels.kda.norm import OutputNorm
from profile_run.kernels.kda.pools import CONV_WIDTH, Pools
from profile_run.kernels.kda.step import Projected
from profile_run.profiler.workloads import Device
from profile_run.profiler.workloads.paged import random_values


def normal(*shape: int, device: Device) -> torch.Tensor:
    return random_values(shape, torch.bfloat16, device)


def random_projected(num_tokens: int, num_heads: int, head_dim: int, device: Device) -> Projected:
    """Columns of one matrix, as the stacked projection leaves them."""
    widths = [num_heads * head_dim] * 5 + [num_heads]
    return Projected(
        *normal(num_tokens, sum(widths) + -num_heads % 16, device=device)[:, : sum(widths)].split(widths, dim=1)
    )


def random_mixer(
    num_heads: int, head_dim: int, lower_bound: float | None, device: Device
) -> tuple[torch.Tensor, Decay, OutputNorm]:
    """A convolution, a decay and a norm. The decays range from a memory of one token to one of thousands."""
    width = num_heads * head_dim
    a_log = torch.empty(num_heads, device=device).uniform_(0, math.log(4))
    decay = Decay(a_log, torch.empty(width, device=device).uniform_(-8, 1), lower_bound)
    norm = OutputNorm(torch.rand(head_dim, device=device) + 0.5, 1e-5)
    return normal(CONV_WIDTH, 3 * width, device=device) / 2, decay, norm


def random_pools(num_slots: int, num_heads: int, head_dim: int, device: Device, max_drafts: int = 0) -> Pools:
    """States of unit size, which show a mistake in carrying them that small ones would hide."""
    pools = Pools.allocate(num_slots, num_heads, head_dim, device, max_drafts=max_drafts)
    pools.conv.normal_()
    pools.recurrent.normal_()
    return pools


def random_routing(num_tokens: int, num_experts: int, num_choices: int, device: Device) -> Routing:
    scores, experts = torch.rand(num_tokens, num_experts, device=device).topk(num_choices)
    return Routing(experts.int(), scores.softmax(1))


def random_mlps(
    num_experts: int, width: int, inner: int, mxfp4: bool, device: Device
) -> tuple[ExpertWeights, ExpertWeights]:
    with torch.device(device):
        return random_experts(num_experts, 2 * inner, width, mxfp4), random_experts(num_experts, width, inner, mxfp4)
