"""One MiniMax-M3 sparse attention layer: projection, producer, planning, attention and output projection."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.nn import Parameter
from torch.nn.functional import linear

from profile_run.kernels.checks import check_tensor
from profile_run.kernels.constants import FP8
from profile_run.kernels.m3.attention import sparse_attention
from profile_run.kernels.m3.batch import Batch
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM, M3Config
from profile_run.kernels.m3.planning import Plan, plan_blocks
from profile_run.kernels.m3.producer import produce, produce_index, produce_main
from profile_run.kernels.mxfp8 import widen_mxfp8
from profile_run.kernels.stage import stage


class Caches(NamedTuple):
    kv: torch.Tensor  # [pages, 2, kv_heads, 128, 128]
    index_k: torch.Tensor  # [pages, 1, 128, 128]


class Activations(NamedTuple):
    q: torch.Tensor
    index_q: torch.Tensor
    plan: Plan
    output: torch.Tensor


class M3SparseAttention(torch.nn.Module):
    """For inference. It starts with random weights; `load_weights` takes a checkpoint's.

    Its work is the stage `layer_<number>`, with a stage inside for each part.

    Under tensor parallelism the output is this rank's term, which the caller adds up across the ranks.
    """

    def __init__(
        self,
        config: M3Config,
        number: int = 0,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.stage_name = f"layer_{number}"

        def random(*shape: int) -> Parameter:
            return Parameter(torch.empty(shape, dtype=dtype, device=device).normal_(std=shape[-1] ** -0.5), False)

        self.packed_weight = random(config.packed_width, config.hidden_size)
        self.o_weight = random(config.hidden_size, config.num_heads * HEAD_DIM)
        self.q_norm, self.k_norm, self.index_q_norm, self.index_k_norm = (random(HEAD_DIM) for _ in range(4))

    def allocate_caches(self, num_pages: int, dtype: torch.dtype = FP8) -> Caches:
        """Uninitialised: no kernel uses an entry that has not been written."""
        shapes = ((2, self.config.num_kv_heads), (1,))
        return Caches(*(self.o_weight.new_empty((num_pages, *s, BLOCK_SIZE, HEAD_DIM), dtype=dtype) for s in shapes))

    def load_weights(self, state: Mapping[str, torch.Tensor]) -> None:
        """Take this rank's share of a whole layer, named as in transformers' `MiniMaxM3VLAttention`.

        A matrix with a `weight_scale_inv` beside it is MXFP8, and is widened. Nothing changes unless all of it fits.
        """
        config = self.config

        def read(name: str, *shape: int) -> torch.Tensor:
            if f"{name}.weight" not in state:
                raise ValueError(f"{name}.weight: expected in the checkpoint, but missing")
            weight, scales = state[f"{name}.weight"], state.get(f"{name}.weight_scale_inv")
            if scales is not None:
                weight = widen_mxfp8(weight, scales)
            check_tensor(f"{name}.weight", weight, shape, (torch.bfloat16, torch.float32))
            return weight

        q_size, kv_size = config.total_heads * HEAD_DIM, config.total_kv_heads * HEAD_DIM
        stacked = [
            read("q_proj", q_size, config.hidden_size)[config.q_rows],
            *(
                read(name, kv_size, config.hidden_size)[config.kv_rows]
                for name in ("k_proj", "v_proj", "indexer.q_proj")
            ),
            read("indexer.k_proj", HEAD_DIM, config.hidden_size),
        ]
        self.load_state_dict(
            {
                "packed_weight": torch.cat(stacked),
                "o_weight": read("o_proj", config.hidden_size, q_size)[:, config.q_rows],
                **{name: read(name, HEAD_DIM) for name in ("q_norm", "k_norm")},
                **{f"index_{name}": read(f"indexer.{name}", HEAD_DIM) for name in ("q_norm", "k_norm")},
            }
        )

    def forward(
        self, hidden: torch.Tensor, caches: Caches, batch: Batch, cos_sin: torch.Tensor, **switches: bool
    ) -> torch.Tensor:
        """`hidden[tokens, hidden_size]` to the same shape, adding the tokens to the caches. See `run` for switches."""
        return self.run(hidden, caches, batch, cos_sin, **switches).output

    def run(
        self,
        hidden: torch.Tensor,
        caches: Caches,
        batch: Batch,
        cos_sin: torch.Tensor,
        *,
        packed_producer: bool = True,
        producer_all_batches: bool = True,
        specialised_selector: bool = True,
        zero_copy: bool = True,
    ) -> Activations:
        """The forward pass with its intermediate results. Each switch is a fusion.

        One GEMM and one producer replace two of each: in a pure prefill with `packed_producer`, and in mixed and
        decode batches with `producer_all_batches`.
        """
        config, weight = self.config, self.packed_weight
        check_tensor("hidden", hidden, (batch.positions.shape[0], config.hidden_size), (weight.dtype,), weight.device)
        with stage(self.stage_name):
            packed = packed_producer if batch.phase == "prefill" else producer_all_batches
            q, index_q = self._produce(hidden, caches, batch, cos_sin, packed)
            plan = plan_blocks(
                index_q,
                caches.index_k,
                batch,
                init_blocks=config.init_blocks,
                local_blocks=config.local_blocks,
                specialised_selector=specialised_selector,
                zero_copy=zero_copy,
            )
            attended = sparse_attention(q, caches.kv, plan, batch)
            with stage("o_proj"):
                return Activations(q, index_q, plan, linear(attended.flatten(1).to(weight.dtype), self.o_weight))

    def _produce(
        self, hidden: torch.Tensor, caches: Caches, batch: Batch, cos_sin: torch.Tensor, packed: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        config, weight = self.config, self.packed_weight
        norms, index_norms = (self.q_norm, self.k_norm), (self.index_q_norm, self.index_k_norm)
        tokens = (cos_sin, batch.positions, batch.slots)
        if packed:
            with stage("qkv_proj"):
                projected = linear(hidden, weight)
            return produce(projected, norms, index_norms, *caches, *tokens, eps=config.eps)
        with stage("qkv_proj"):
            qkv, index_qk = linear(hidden, weight[: config.qkv_width]), linear(hidden, weight[config.qkv_width :])
        with stage("producer"):
            q = produce_main(qkv, norms, caches.kv, *tokens, eps=config.eps)
            return q, produce_index(index_qk, index_norms, caches.index_k, *tokens, eps=config.eps)
