"""Kimi K3 and Kimi Linear around their KDA layers: attention residual, MoE, MLA, the model and its checkpoint."""

from profile_run.kernels.k3.activation import Activation
from profile_run.kernels.k3.attn_res import attention_residual
from profile_run.kernels.k3.batch import KimiBatch, make_kimi_batch
from profile_run.kernels.k3.checkpoint import load_model
from profile_run.kernels.k3.config import KIMI_K3, KIMI_LINEAR, KimiConfig, Rank
from profile_run.kernels.k3.experts import routed_experts
from profile_run.kernels.k3.fp8 import Fp8Linear, swap_for_fp8
from profile_run.kernels.k3.grouped_gemm import ExpertWeights
from profile_run.kernels.k3.model import Fusions, KimiModel
from profile_run.kernels.k3.router import Routing, choose_experts
from profile_run.kernels.k3.shards import CheckpointError

__all__ = [
    "KIMI_K3",
    "KIMI_LINEAR",
    "Activation",
    "CheckpointError",
    "ExpertWeights",
    "Fp8Linear",
    "Fusions",
    "KimiBatch",
    "KimiConfig",
    "KimiModel",
    "Rank",
    "Routing",
    "attention_residual",
    "choose_experts",
    "load_model",
    "make_kimi_batch",
    "routed_experts",
    "swap_for_fp8",
]
