"""The sizes of Kimi Linear and Kimi K3, and one rank's share of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from profile_run.kernels.checks import check_range
from profile_run.kernels.k3.activation import Activation
from profile_run.kernels.k3.router import MAX_CHOICES
from profile_run.kernels.kda.layer import KdaConfig
from profile_run.kernels.kda.pools import CONV_WIDTH


@dataclass(frozen=True)
class Rank:
    """One of `size` tensor-parallel ranks. Each expert is cut `expert_tp` ways, so by default experts stay whole."""

    size: int = 1
    index: int = 0
    expert_tp: int = 1

    def __post_init__(self) -> None:
        check_range("size", self.size, 1)
        check_range("index", self.index, 0, self.size - 1)
        if self.expert_tp < 1 or self.size % self.expert_tp:
            raise ValueError(f"expert_tp: expected a divisor of {self.size}, got {self.expert_tp}")

    def share(self, name: str, total: int, parts: int | None = None) -> int:
        parts = parts or self.size
        if total % parts:
            raise ValueError(f"{name}: expected a multiple of {parts} to share among the ranks, got {total}")
        return total // parts

    def experts(self, total: int) -> range:
        count = self.share("num_experts", total, self.size // self.expert_tp)
        first = self.index // self.expert_tp * count
        return range(first, first + count)


@dataclass(frozen=True)
class KimiConfig:
    """The fields take their names from `config.json`. Layers are counted from 1, as they are there."""

    hidden_size: int
    num_hidden_layers: int
    vocab_size: int
    full_attn_layers: tuple[int, ...]  # MLA; the others are KDA
    num_heads: int  # of KDA
    head_dim: int
    intermediate_size: int
    num_experts: int
    num_experts_per_token: int
    num_shared_experts: int
    moe_intermediate_size: int
    num_attention_heads: int
    q_lora_rank: int | None = None
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    mla_use_output_gate: bool = False
    use_full_rank_gate: bool = False
    gate_lower_bound: float | None = None
    first_k_dense_replace: int = 1
    routed_expert_hidden_size: int | None = None
    latent_moe_use_norm: bool = False
    routed_scaling_factor: float = 1.0
    moe_renormalize: bool = True
    hidden_act: str = "silu"
    activation_situ_beta: float | None = None
    activation_situ_linear_beta: float | None = None
    attn_res_block_size: int | None = None
    rms_norm_eps: float = 1e-5
    mxfp4_experts: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and name != "gate_lower_bound":
                check_range(name, value, 0 if name in ("first_k_dense_replace", "num_shared_experts") else 1)
        for layer in self.full_attn_layers:
            check_range("full_attn_layers", layer, 1, self.num_hidden_layers)
        check_range("num_experts_per_token", self.num_experts_per_token, 1, min(self.num_experts, MAX_CHOICES))
        if (self.routed_expert_hidden_size is not None) != self.latent_moe_use_norm:
            raise ValueError("a latent MoE needs both routed_expert_hidden_size and latent_moe_use_norm, got only one")
        if self.hidden_act not in ("silu", "situ"):
            raise ValueError(f"hidden_act: expected silu or situ, got {self.hidden_act}")
        if self.hidden_act == "situ" and self.activation_situ_beta is None:
            raise ValueError("activation_situ_beta: expected a positive number for situ, got None")
        if not self.rms_norm_eps > 0:
            raise ValueError(f"rms_norm_eps: expected a positive number, got {self.rms_norm_eps}")
        self.activation()
        self.kda(Rank())

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """From the contents of a checkpoint's `config.json`."""
        try:
            fields = {**fields.get("text_config", fields)}
            fields |= fields.pop("linear_attn_config")
            config, kda_layers = msgspec.convert(fields, cls), sorted(fields["kda_layers"])
        except KeyError as error:
            raise ValueError(f"expected the field {error}, got none") from None
        except (AttributeError, TypeError, msgspec.ValidationError) as error:
            raise ValueError(str(error)) from None
        if sorted([*kda_layers, *config.full_attn_layers]) != list(range(1, config.num_hidden_layers + 1)):
            raise ValueError("expected every layer in exactly one of kda_layers and full_attn_layers")
        fixed = {
            "short_conv_kernel_size": CONV_WIDTH,
            "num_expert_group": 1,
            "moe_layer_freq": 1,
            "moe_router_activation_func": "sigmoid",
            "mla_use_nope": True,
        }
        for name, value in fixed.items():
            if fields.get(name, value) != value:
                raise ValueError(f"{name}: expected {value}, got {fields[name]}")
        return config

    def truncated(self, num_layers: int) -> Self:
        check_range("layers", num_layers, 1, self.num_hidden_layers)
        kept = tuple(layer for layer in self.full_attn_layers if layer <= num_layers)
        return replace(self, num_hidden_layers=num_layers, full_attn_layers=kept)

    def activation(self) -> Activation:
        situ = self.hidden_act == "situ"
        return Activation(self.activation_situ_beta, self.activation_situ_linear_beta) if situ else Activation()

    def kda(self, rank: Rank) -> KdaConfig:
        heads = rank.share("num_heads", self.num_heads)
        return KdaConfig(
            self.hidden_size, heads, self.head_dim, self.use_full_rank_gate, self.gate_lower_bound, self.rms_norm_eps
        )


KIMI_LINEAR = KimiConfig(
    hidden_size=2304,
    num_hidden_layers=27,
    vocab_size=163840,
    full_attn_layers=(*range(4, 27, 4), 27),
    num_heads=32,
    head_dim=128,
    intermediate_size=9216,
    num_experts=256,
    num_experts_per_token=8,
    num_shared_experts=1,
    moe_intermediate_size=1024,
    num_attention_heads=32,
    routed_scaling_factor=2.446,
)

KIMI_K3 = KimiConfig(
    hidden_size=7168,
    num_hidden_layers=93,
    vocab_size=163840,
    full_attn_layers=(*range(4, 93, 4), 93),
    num_heads=96,
    head_dim=128,
    intermediate_size=33792,
    num_experts=896,
    num_experts_per_token=16,
    num_shared_experts=2,
    moe_intermediate_size=3072,
    num_attention_heads=96,
    q_lora_rank=1536,
    mla_use_output_gate=True,
    use_full_rank_gate=True,
    gate_lower_bound=-5.0,
    routed_expert_hidden_size=3584,
    latent_moe_use_norm=True,
    hidden_act="situ",
    activation_situ_beta=4.0,
    activation_situ_linear_beta=25.0,
    attn_res_block_size=12,
    mxfp4_experts=True,
)
