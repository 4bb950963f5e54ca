"""Load one rank of a Kimi checkpoint in four steps: validate, trunk, expert slices, finalize."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from profile_run.kernels.k3.checkpoint_keys import Piece, expert_pieces, trunk_pieces
from profile_run.kernels.k3.config import KimiConfig, Rank
from profile_run.kernels.k3.model import WHOLE_MODEL, KimiModel
from profile_run.kernels.k3.moe import AllReduce
from profile_run.kernels.k3.mxfp4 import MAX_SCALE
from profile_run.kernels.k3.shards import CheckpointError, Shards, read_json

_TEXT_PREFIX = "language_model."
_FLOATS = ("BF16", "F16", "F32")


def load_model(
    directory: Path | str,
    device: torch.device | str,
    *,
    rank: Rank = WHOLE_MODEL,
    layers: int | None = None,
    fp8_weights: bool = False,
    all_reduce: AllReduce | None = None,
) -> KimiModel:
    """The model in a folder of safetensors files, or its first `layers` layers.

    It returns a whole model or raises `CheckpointError`. Keys, shapes and file lengths are checked before anything is
    allocated. Only the files that this rank needs are opened, one at a time.
    """
    shards = Shards(Path(directory))
    prefix = _TEXT_PREFIX if any(key.startswith(_TEXT_PREFIX) for key in shards.file_of) else ""
    config = _read_config(shards, prefix)
    with torch.device("meta"):
        model = KimiModel(config if layers is None else config.truncated(layers), rank, all_reduce)

    def pieces(found: Mapping[str, Piece]) -> dict[str, Piece]:
        return {prefix + key: piece for key, piece in found.items()}

    _validate(shards, pieces(trunk_pieces(model) | expert_pieces(model)), prefix)
    model.to_empty(device=device)
    _copy_all(shards, pieces(trunk_pieces(model)))
    _load_experts(shards, pieces(expert_pieces(model)), model)
    model.finalize()
    if fp8_weights:
        model.use_fp8_weights()
    return model


def _read_config(shards: Shards, prefix: str) -> KimiConfig:
    path = shards.directory / "config.json"
    fields = read_json(path)
    try:
        config = KimiConfig.from_json(fields)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from None
    # The weights themselves are the surest sign of these two.
    gates = (f"{prefix}model.layers.{layer - 1}.self_attn.g_proj.weight" for layer in config.full_attn_layers)
    return replace(
        config,
        mxfp4_experts=any(key.endswith(".weight_packed") for key in shards.file_of),
        mla_use_output_gate=config.mla_use_output_gate or any(key in shards.file_of for key in gates),
    )


def _examples(keys: list[str]) -> str:
    return ", ".join(keys[:10]) + (f" and {len(keys) - 10} more" if len(keys) > 10 else "")


def _validate(shards: Shards, pieces: Mapping[str, Piece], prefix: str) -> None:
    if missing := [key for key in pieces if key not in shards.file_of]:
        raise CheckpointError(f"{shards.directory} lacks {_examples(missing)}")
    # Later layers and other ranks' experts are under the first of these.
    ignored = f"{prefix}model.layers.", "vision_tower.", "mm_projector."
    if extra := [key for key in shards.file_of if key not in pieces and not key.startswith(ignored)]:
        warnings.warn(f"{shards.directory} has tensors that the model does not use: {_examples(extra)}", stacklevel=3)
    for name, keys in shards.group(pieces).items():
        with shards.open(name) as shard:
            for key in keys:
                _check_header(key, shard.get_slice(key), pieces[key])


def _check_header(key: str, header: Any, piece: Piece) -> None:
    shape, dtypes = tuple(header.get_shape()), _FLOATS if piece.target.is_floating_point() else ("U8",)
    fits = shape == piece.shape
    if key.endswith("A_log"):  # Kimi Linear has [1, 1, heads, 1], and K3 pads its heads with zeros
        fits = shape == (1, 1, *piece.shape, 1) or (len(shape) == 1 and shape >= piece.shape)
    if not fits:
        raise CheckpointError(f"{key}: expected shape {list(piece.shape)}, got {list(shape)}")
    if header.get_dtype() not in dtypes:
        raise CheckpointError(f"{key}: expected dtype {' or '.join(dtypes)}, got {header.get_dtype()}")


def _copy_all(shards: Shards, pieces: Mapping[str, Piece]) -> None:
    for name, keys in shards.group(pieces).items():
        with shards.open(name) as shard:
            for key in keys:
                _copy(key, shard.get_tensor(key), pieces[key])


def _copy(key: str, source: torch.Tensor, piece: Piece) -> None:
    if key.endswith("A_log"):
        source, tail = source.flatten().tensor_split(piece.shape)
        if tail.any():
            raise CheckpointError(f"{key}: expected {piece.shape[0]} values and then zeros, got more values")
    source = source[piece.part]
    if key.endswith("weight_scale") and source.max() > MAX_SCALE:
        raise CheckpointError(f"{key}: expected scale bytes of at most {MAX_SCALE}, got {int(source.max())}")
    piece.target.copy_(source.view(piece.target.shape))


def _load_experts(shards: Shards, pieces: Mapping[str, Piece], model: KimiModel) -> None:
    """Every expert's slot must be filled: what is not would hold whatever the allocator left there."""
    _copy_all(shards, pieces)
    room = sum(tensor.numel() for name, tensor in model.named_parameters() if name.endswith((".values", ".scales")))
    if (filled := sum(piece.target.numel() for piece in pieces.values())) != room:
        raise CheckpointError(f"the experts' tensors fill {filled} of the {room} places that the model has for them")
