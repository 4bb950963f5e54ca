"""One tensor-parallel rank of Kimi Linear or Kimi K3. Modules are named as in a checkpoint."""

from typing import NamedTuple, cast

import torch
from torch import nn

from profile_run.kernels.checks import check_range, check_tensor
from profile_run.kernels.k3.attn_res import attention_residual, attention_residual_reference
from profile_run.kernels.k3.batch import KimiBatch
from profile_run.kernels.k3.config import KimiConfig, Rank
from profile_run.kernels.k3.fp8 import BLOCK, swap_for_fp8
from profile_run.kernels.k3.mla import MlaLayer, rms_norm
from profile_run.kernels.k3.moe import AllReduce, Mlp, Moe
from profile_run.kernels.kda import KdaLayer, Pools
from profile_run.kernels.kda.projections import InputProjections, linear
from profile_run.kernels.ragged import cdiv
from profile_run.kernels.stage import stage

Cache = Pools | torch.Tensor
WHOLE_MODEL = Rank()
_OUTPUT_LAYERS = ".o_proj", ".down_proj", ".routed_expert_up_proj"
_FP8_LAYERS = (
    *(f"self_attn.{name}_proj" for name in ("projections.qkvg", "q_a", "q_b", "g", "o")),
    *(f"block_sparse_moe.{name}_proj" for name in ("routed_expert_down", "routed_expert_up")),
    *(f"block_sparse_moe.shared_experts.{name}_proj" for name in ("gate_up", "down")),
)


class Fusions(NamedTuple):
    """The lossless fusions."""

    fused_verify: bool = True
    fused_prefill: bool | None = None  # None follows TLLM_KDA_ENABLE_FUSED_PREFILL_PROJ
    fused_attn_res: bool = True
    fused_activation: bool = True


DEFAULT_FUSIONS = Fusions()


class _Residual:
    """The residual stream. The last sublayer's output waits in `update`, to be added by the kernel that reads next."""

    def __init__(self, embedded: torch.Tensor, config: KimiConfig, fused: bool) -> None:
        self.running, self.update = embedded, cast(torch.Tensor | None, None)
        self._eps, self._mix = config.rms_norm_eps, attention_residual if fused else attention_residual_reference
        blocks = cdiv(config.num_hidden_layers, config.attn_res_block_size) if config.attn_res_block_size else 0
        self._bank, self._snapshots = embedded.new_empty(blocks, *embedded.shape), 0

    def read(self, owner: nn.Module, prefix: str, norm: nn.RMSNorm) -> torch.Tensor:
        """The normalised input of a sublayer. `owner` has the mix's weights as `<prefix>_res_norm` and `_res_proj`."""
        key_weight = query = norm.weight  # with no snapshots they have no effect
        if self._snapshots:
            key_weight, query = (
                getattr(owner, f"{prefix}_res_norm").weight,
                getattr(owner, f"{prefix}_res_proj").weight[0],
            )
        snapshots = self._bank[: self._snapshots]
        return self._mix(
            self.running, snapshots, key_weight, query, self._eps, update=self.update, norm_weight=norm.weight
        )

    def write(self, output: torch.Tensor, *, new_block: bool = False) -> None:
        if new_block:
            with stage("snapshot"):
                self._bank[self._snapshots] = self.running
            self._snapshots += 1
            self.running, self.update = output, None
        else:
            self.update = output


def _add_mix(owner: nn.Module, prefix: str, config: KimiConfig) -> None:
    if config.attn_res_block_size:
        owner.add_module(f"{prefix}_res_norm", rms_norm(config.hidden_size, config.rms_norm_eps))
        owner.add_module(f"{prefix}_res_proj", linear(config.hidden_size, 1))


class Layer(nn.Module):
    def __init__(self, config: KimiConfig, rank: Rank, number: int) -> None:
        super().__init__()
        self.starts_block = config.attn_res_block_size is not None and number % config.attn_res_block_size == 0
        self.input_layernorm = rms_norm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = rms_norm(config.hidden_size, config.rms_norm_eps)
        _add_mix(self, "self_attention", config)
        _add_mix(self, "mlp", config)
        self.self_attn = MlaLayer(config, rank) if number + 1 in config.full_attn_layers else KdaLayer(config.kda(rank))
        self.block_sparse_moe = None if number < config.first_k_dense_replace else Moe(config, rank)
        if self.block_sparse_moe is None:
            self.mlp = Mlp(
                config.hidden_size, rank.share("intermediate_size", config.intermediate_size), config.activation()
            )

    def forward(
        self, residual: _Residual, cache: Cache, batch: KimiBatch, fusions: Fusions, all_reduce: AllReduce
    ) -> None:
        x = residual.read(self, "self_attention", self.input_layernorm)
        if isinstance(self.self_attn, KdaLayer):
            out = self.self_attn(
                x, cache, batch.kda, fused_verify=fusions.fused_verify, fused_prefill=fusions.fused_prefill
            )
        else:
            out = self.self_attn(x, cache, batch)
        residual.write(all_reduce(out), new_block=self.starts_block)
        x = residual.read(self, "mlp", self.post_attention_layernorm)
        if self.block_sparse_moe is None:
            with stage("mlp"):
                residual.write(all_reduce(self.mlp(x)))
        else:
            residual.write(self.block_sparse_moe(x, all_reduce, fused=fusions.fused_activation))


class KimiModel(nn.Module):
    """Built on the default device, with random weights; `load_model` gives one with a checkpoint's.

    `all_reduce` sums a tensor over the ranks. Without it a rank uses its own part, which suits timing and nothing else.
    """

    def __init__(self, config: KimiConfig, rank: Rank = WHOLE_MODEL, all_reduce: AllReduce | None = None) -> None:
        super().__init__()
        self.config, self.rank, self.all_reduce = config, rank, all_reduce or (lambda part: part)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, dtype=torch.bfloat16)
        self.embed_tokens.requires_grad_(False)
        self.layers = nn.ModuleList(Layer(config, rank, number) for number in range(config.num_hidden_layers))
        _add_mix(self, "output_attn", config)
        self.norm = rms_norm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = linear(config.hidden_size, rank.share("vocab_size", config.vocab_size))
        # As in training, or each random layer would enlarge the roundings of those before it.
        for path, module in self.layers.named_modules():
            if isinstance(module, nn.Linear) and path.endswith(_OUTPUT_LAYERS):
                module.weight.mul_((2 * config.num_hidden_layers) ** -0.5)

    def finalize(self) -> None:
        """Stack each KDA layer's projections. It allocates, so it cannot wait for a graph's capture."""
        for module in list(self.modules()):
            if isinstance(module, KdaLayer):
                module.finalize()

    def use_fp8_weights(self) -> None:
        """Swap the large linear layers for `Fp8Linear`, for good. One whose sizes are no multiples of 128 stays."""
        for layer in self.layers:
            for module in list(layer.modules()):
                if isinstance(module, InputProjections):
                    module.pack()
            for path, module in list(layer.named_modules()):
                if (
                    path in _FP8_LAYERS
                    and isinstance(module, nn.Linear)
                    and not any(size % BLOCK for size in module.weight.shape)
                ):
                    parent, _, name = path.rpartition(".")
                    swap_for_fp8(owner := layer.get_submodule(parent), name)
                    if isinstance(owner, InputProjections):
                        owner.drop_wide()

    def allocate_caches(self, num_slots: int, max_length: int, *, max_drafts: int = 0) -> list[Cache]:
        """One for each layer. `max_length` includes drafts."""
        return [
            module.allocate_pools(num_slots, max_drafts=max_drafts)
            if isinstance(module, KdaLayer)
            else module.allocate_cache(num_slots, max_length)
            for module in self.modules()
            if isinstance(module, KdaLayer | MlaLayer)
        ]

    @staticmethod
    def accept(caches: list[Cache], batch: KimiBatch, counts: torch.Tensor) -> None:
        """After a verify, say how many drafts each generating request keeps. The next contexts must count them too."""
        for cache in caches:
            if isinstance(cache, Pools):
                cache.accept(batch.kda.generating.slots, counts)

    def forward(
        self, tokens: torch.Tensor, caches: list[Cache], batch: KimiBatch, fusions: Fusions = DEFAULT_FUSIONS
    ) -> torch.Tensor:
        """The normalised hidden state of every token. `lm_head` turns rows of it into this rank's run of the logits."""
        check_tensor("tokens", tokens, batch.positions.shape, (torch.int32, torch.int64), self.norm.weight.device)
        check_range("caches", len(caches), len(self.layers), len(self.layers))
        for cache in caches:
            check_range(
                "highest slot", batch.num_slots - 1, -1, len(cache.conv if isinstance(cache, Pools) else cache) - 1
            )
            if isinstance(cache, torch.Tensor):
                check_range("longest request", batch.max_length, 0, cache.shape[1])
        with stage("embedding"):
            residual = _Residual(self.embed_tokens(tokens), self.config, fusions.fused_attn_res)
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            with stage(f"layer_{number}"):
                layer(residual, cache, batch, fusions, self.all_reduce)
        return residual.read(self, "output_attn", self.norm)
