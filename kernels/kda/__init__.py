"""Kimi Delta Attention (KDA), the linear attention of Kimi Linear and Kimi K3."""

from profile_run.kernels.kda.conv import short_conv
from profile_run.kernels.kda.gates import Decay
from profile_run.kernels.kda.layer import KdaConfig, KdaLayer
from profile_run.kernels.kda.norm import OutputNorm, output_norm_
from profile_run.kernels.kda.pools import Batch, Pools, Requests, make_batch
from profile_run.kernels.kda.prefill import chunked_recurrence
from profile_run.kernels.kda.step import Projected, commit_drafts, fused_step

__all__ = [
    "Batch",
    "Decay",
    "KdaConfig",
    "KdaLayer",
    "OutputNorm",
    "Pools",
    "Projected",
    "Requests",
    "chunked_recurrence",
    "commit_drafts",
    "fused_step",
    "make_batch",
    "output_norm_",
    "short_conv",
]
