"""Which part of which checkpoint tensor goes where in one rank's model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from profile_run.kernels.k3.model import KimiModel
from profile_run.kernels.k3.moe import Moe
from profile_run.kernels.k3.mxfp4 import GROUP

_RENAMED = {"projections.": "", "a_log": "A_log", "self_attn.norm_weight": "self_attn.o_norm.weight"}


class Piece(NamedTuple):
    shape: tuple[int, ...]  # of the whole tensor
    part: tuple[slice, ...]  # this rank's
    target: torch.Tensor  # a view of a parameter, with the part's elements in the same order


def _cut(shape: tuple[int, ...], local: tuple[int, ...], index: int, target: torch.Tensor) -> Piece:
    """A tensor is shared out along whichever axis is shorter on a rank."""
    part = (
        slice(None) if mine == size else slice(index * mine, (index + 1) * mine)
        for size, mine in zip(shape, local, strict=True)
    )
    return Piece(shape, tuple(part), target)


def trunk_views(model: KimiModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Everything but the routed experts, by checkpoint key and in the checkpoint's orientation."""
    for name, tensor in model.named_parameters():
        for ours, theirs in _RENAMED.items():
            name = name.replace(ours, theirs)
        key = name if name.startswith("lm_head") else f"model.{name}"
        if "gate_up_proj" in key:
            yield from zip((key.replace("gate_up", half) for half in ("gate", "up")), tensor.chunk(2), strict=True)
        elif key.endswith("conv_weight"):
            keys = (key.replace("conv_weight", f"{part}_conv1d.weight") for part in "qkv")
            yield from zip(keys, tensor.T[:, None].chunk(3), strict=True)
        elif not key.endswith((".values", ".scales")):
            yield key, tensor


def trunk_pieces(model: KimiModel) -> dict[str, Piece]:
    with torch.device("meta"):
        whole = dict(trunk_views(KimiModel(model.config)))
    return {key: _cut(tuple(whole[key].shape), view.shape, model.rank.index, view) for key, view in trunk_views(model)}


def expert_pieces(model: KimiModel) -> dict[str, Piece]:
    config, rank = model.config, model.rank
    width, inner = config.routed_expert_hidden_size or config.hidden_size, config.moe_intermediate_size
    mine = inner // rank.expert_tp
    matrices = {
        "w1": ("gate_up", slice(mine), (inner, width), (mine, width)),
        "w3": ("gate_up", slice(mine, None), (inner, width), (mine, width)),
        "w2": ("down", slice(None), (width, inner), (width, mine)),
    }
    # The end of the key, the parameter, and how many inputs a column stands for.
    tensors = (
        [("weight_packed", "values", 2), ("weight_scale", "scales", GROUP)]
        if config.mxfp4_experts
        else [("weight", "values", 1)]
    )
    pieces = {}
    for path, moe in model.named_modules():
        if not isinstance(moe, Moe):
            continue
        for matrix, (owner, rows, whole, local) in matrices.items():
            for suffix, name, inputs in tensors:
                stored = moe.get_parameter(f"{owner}.{name}")
                by_rows = stored.transpose(1, 2) if config.mxfp4_experts else stored
                shapes = (whole[0], whole[1] // inputs), (local[0], local[1] // inputs)
                for expert, target in zip(moe.local_experts, by_rows[:, rows], strict=True):
                    pieces[f"model.{path}.experts.{expert}.{matrix}.{suffix}"] = _cut(
                        *shapes, rank.index % rank.expert_tp, target
                    )
    return pieces
