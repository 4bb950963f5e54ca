"""Multi-head latent attention without rotation, on PyTorch's own attention.

The cache has one row for each token: the normalised latent, then the key part that all heads share. Prefill expands the
latents into keys and values. Generation folds that expansion into the query and the output, and reads the rows
as they are.
"""

import torch
from torch import nn
from torch.nn import functional

from profile_run.kernels.k3.batch import KimiBatch
from profile_run.kernels.k3.config import KimiConfig, Rank
from profile_run.kernels.kda.projections import linear
from profile_run.kernels.stage import stage

_LATENT_EPS = 1e-6


def rms_norm(width: int, eps: float) -> nn.RMSNorm:
    return nn.RMSNorm(width, eps, dtype=torch.bfloat16).requires_grad_(False)


class MlaLayer(nn.Module):
    def __init__(self, config: KimiConfig, rank: Rank) -> None:
        super().__init__()
        self.config = config
        self.num_heads = heads = rank.share("num_attention_heads", config.num_attention_heads)
        hidden, latent, key = config.hidden_size, config.kv_lora_rank, config.qk_nope_head_dim + config.qk_rope_head_dim
        self.scale = key**-0.5
        if config.q_lora_rank is None:
            self.q_proj = linear(hidden, heads * key)
        else:
            self.q_a_proj = linear(hidden, config.q_lora_rank)
            self.q_a_layernorm = rms_norm(config.q_lora_rank, _LATENT_EPS)
            self.q_b_proj = linear(config.q_lora_rank, heads * key)
        self.kv_a_proj_with_mqa = linear(hidden, latent + config.qk_rope_head_dim)
        self.kv_a_layernorm = rms_norm(latent, _LATENT_EPS)
        self.kv_b_proj = linear(latent, heads * (config.qk_nope_head_dim + config.v_head_dim))
        self.g_proj = linear(hidden, heads * config.v_head_dim) if config.mla_use_output_gate else None
        self.o_proj = linear(heads * config.v_head_dim, hidden)

    def allocate_cache(self, num_slots: int, max_length: int) -> torch.Tensor:
        return self.kv_b_proj.weight.new_zeros(num_slots, max_length, self.kv_a_proj_with_mqa.out_features)

    @stage("mla")
    def forward(self, x: torch.Tensor, cache: torch.Tensor, batch: KimiBatch) -> torch.Tensor:
        config = self.config
        with stage("in_proj"):
            q = self.q_proj(x) if config.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
            q = q.unflatten(1, (self.num_heads, -1))
            latent, shared = self.kv_a_proj_with_mqa(x).split([config.kv_lora_rank, config.qk_rope_head_dim], dim=1)
            cache[batch.slots, batch.positions] = torch.cat([self.kv_a_layernorm(latent), shared], dim=1)
        with stage("attention"):
            out, start = x.new_empty(len(x), self.num_heads, config.v_head_dim), 0
            for slot, context, tokens in batch.prefill:
                if tokens:
                    rows = slice(start, start + tokens)
                    out[rows] = self._prefill(q[rows], cache[slot, : context + tokens])
                start += tokens
            if start < len(x):
                out[start:] = self._generate(q[start:], cache, batch)
        with stage("o_proj"):
            return self.o_proj(out.flatten(1) if self.g_proj is None else out.flatten(1) * self.g_proj(x).sigmoid())

    def _prefill(self, q: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        config = self.config
        expanded = self.kv_b_proj(rows[:, : config.kv_lora_rank]).unflatten(1, (self.num_heads, -1))
        own, values = expanded.split([config.qk_nope_head_dim, config.v_head_dim], dim=2)
        keys = torch.cat([own, rows[:, None, config.kv_lora_rank :].expand(-1, self.num_heads, -1)], dim=2)
        mask = None
        if len(q) < len(rows):
            from torch.nn.attention.bias import causal_lower_right  # imports the compiler, which takes seconds

            mask = causal_lower_right(len(q), len(rows))
        q, keys, values = (tensor.transpose(0, 1)[None] for tensor in (q, keys, values))
        out = functional.scaled_dot_product_attention(q, keys, values, mask, is_causal=mask is None, scale=self.scale)
        return out[0].transpose(0, 1)

    def _generate(self, q: torch.Tensor, cache: torch.Tensor, batch: KimiBatch) -> torch.Tensor:
        config, slots = self.config, batch.kda.generating.slots
        own, latent = config.qk_nope_head_dim, config.kv_lora_rank
        to_keys, to_values = self.kv_b_proj.weight.unflatten(0, (self.num_heads, -1)).split(
            [own, config.v_head_dim], dim=1
        )
        q = torch.cat([torch.einsum("thd,hdl->thl", q[..., :own], to_keys), q[..., own:]], dim=2)
        positions = batch.positions[batch.kda.prefill_tokens :].view(len(slots), -1)
        key = torch.arange(batch.max_length, device=q.device)
        # Repeat the last row, so that nothing an earlier request left in the slot is read: a masked NaN still spreads.
        places = slots[:, None].long() * cache.shape[1] + torch.minimum(key, positions[:, -1:])
        rows = cache.flatten(0, 1).index_select(0, places.flatten()).view(len(slots), 1, batch.max_length, -1)
        visible = key <= positions.repeat_interleave(self.num_heads, dim=1)[:, None, :, None]
        mixed = functional.scaled_dot_product_attention(
            q.view(len(slots), 1, -1, q.shape[2]), rows, rows[..., :latent], visible, scale=self.scale
        )
        return torch.einsum("thl,hvl->thv", mixed.reshape(len(q), self.num_heads, latent), to_values)
