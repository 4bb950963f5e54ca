"""A KDA layer, or one tensor-parallel rank's heads of it."""

import math
import os
from dataclasses import dataclass

import torch
from torch import nn

from profile_run.kernels.checks import BF16, check_range, check_tensor
from profile_run.kernels.kda.conv import short_conv
from profile_run.kernels.kda.gates import HEAD_DIMS, Decay, check_lower_bound
from profile_run.kernels.kda.norm import OutputNorm, output_norm_
from profile_run.kernels.kda.pools import CONV_WIDTH, Batch, Pools
from profile_run.kernels.kda.prefill import chunked_recurrence
from profile_run.kernels.kda.projections import InputProjections, frozen, linear
from profile_run.kernels.kda.step import commit_drafts, fused_step
from profile_run.kernels.stage import stage

FUSED_PREFILL_VARIABLE = "TLLM_KDA_ENABLE_FUSED_PREFILL_PROJ"


@dataclass(frozen=True)
class KdaConfig:
    hidden_size: int
    num_heads: int  # on this rank
    head_dim: int = 128
    full_rank_gate: bool = False
    lower_bound: float | None = None
    eps: float = 1e-5

    def __post_init__(self) -> None:
        check_range("hidden_size", self.hidden_size, 1)
        check_range("num_heads", self.num_heads, 1)
        check_lower_bound(self.lower_bound)
        if self.head_dim not in HEAD_DIMS:
            raise ValueError(f"head_dim: expected 64 or 128, got {self.head_dim}")


class KdaLayer(nn.Module):
    """Built on the default device, with random weights. Call `finalize` once the real ones are in place."""

    def __init__(self, config: KdaConfig) -> None:
        super().__init__()
        self.config = config
        width = config.num_heads * config.head_dim
        self.projections = InputProjections(
            config.hidden_size, config.num_heads, config.head_dim, config.full_rank_gate
        )
        self.conv_weight = frozen(torch.empty(CONV_WIDTH, 3 * width, dtype=torch.bfloat16).uniform_(-0.5, 0.5))
        self.a_log = frozen(torch.empty(config.num_heads, dtype=torch.float32).uniform_(1, 16).log_())
        self.dt_bias = frozen(torch.empty(width, dtype=torch.float32).uniform_(math.log(0.001), math.log(0.1)))
        self.norm_weight = frozen(torch.ones(config.head_dim, dtype=torch.float32))
        self.o_proj = linear(width, config.hidden_size)

    def finalize(self) -> None:
        self.projections.finalize()

    def allocate_pools(self, num_slots: int, *, max_drafts: int = 0) -> Pools:
        return Pools.allocate(
            num_slots, self.config.num_heads, self.config.head_dim, self.a_log.device, max_drafts=max_drafts
        )

    @property
    def mixer(self) -> tuple[torch.Tensor, Decay, OutputNorm]:
        """The weights between the projections, as the kernels take them."""
        decay = Decay(self.a_log, self.dt_bias, self.config.lower_bound)
        return self.conv_weight, decay, OutputNorm(self.norm_weight, self.config.eps)

    @stage("kda")
    def forward(
        self,
        x: torch.Tensor,
        pools: Pools,
        batch: Batch,
        *,
        fused_verify: bool = True,
        fused_prefill: bool | None = None,
    ) -> torch.Tensor:
        """This rank's part of the output for BF16 `x[tokens, hidden_size]`.

        The stacked projection serves a batch with prefill tokens if `fused_prefill`, which defaults to whether
        TLLM_KDA_ENABLE_FUSED_PREFILL_PROJ is 1, and any other batch if `fused_verify`.
        """
        check_tensor("x", x, ("tokens", self.config.hidden_size), BF16, self.a_log.device)
        split, prefill = batch.prefill_tokens, batch.prefill
        check_range("prefill tokens", split, 0, x.shape[0])
        if fused_prefill is None:
            fused_prefill = os.environ.get(FUSED_PREFILL_VARIABLE) == "1"
        with stage("in_proj"):
            projected = self.projections(x, fused_prefill if split else fused_verify)
        conv_weight, decay, norm = self.mixer
        outputs = []
        # Generation goes first: it may still refuse its rows, and then no pool has been touched.
        if split < x.shape[0] or batch.generating.slots.numel() or not prefill.slots.numel():
            rows = projected.rows(split, x.shape[0] - split) if split else projected
            outputs.append(fused_step(rows, conv_weight, decay, norm, pools, batch.generating))
        if prefill.slots.numel():
            q, k, v, f, gate, beta = projected.rows(0, split) if outputs else projected
            if pools.drafts:
                commit_drafts(pools, prefill.slots)
            q, k, v = short_conv(q, k, v, conv_weight, pools.conv, prefill, batch.cu_seqlens)
            o = chunked_recurrence(q, k, v, f, beta, decay, pools.recurrent, prefill, batch.cu_seqlens)
            output_norm_(o, gate, norm)
            outputs.insert(0, o)
        with stage("o_proj"):
            return self.o_proj(outputs[0] if len(outputs) == 1 else torch.cat(outputs))
