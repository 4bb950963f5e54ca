"""The safetensors files of a checkpoint, open one at a time."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"


class CheckpointError(ValueError):
    """A checkpoint that cannot be loaded. The message names the file or the key."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


class Shards:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.file_of: dict[str, str] = {}
        if (directory / INDEX).exists():
            index = read_json(directory / INDEX)
            names = index.get("weight_map") if isinstance(index, dict) else None
            if not isinstance(names, dict) or not all(
                isinstance(name, str) and "/" not in name for name in names.values()
            ):
                raise CheckpointError(
                    f"{directory / INDEX}: expected a weight_map from keys to files in the same folder"
                )
            self.file_of = names
            return
        for path in sorted(directory.glob("*.safetensors")):
            with self.open(path.name) as shard:
                for key in shard.keys():  # noqa: SIM118 (not a mapping)
                    if self.file_of.setdefault(key, path.name) != path.name:
                        raise CheckpointError(f"{key} is in both {self.file_of[key]} and {path.name}")
        if not self.file_of:
            raise CheckpointError(f"there are no safetensors files in {directory}")

    def group(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """The keys by the file that holds them."""
        groups = defaultdict(list)
        for key in keys:
            groups[self.file_of[key]].append(key)
        return dict(sorted(groups.items()))

    @contextmanager
    def open(self, name: str) -> Iterator[Any]:
        """Map a file. Afterwards its pages leave the system's cache, which a whole checkpoint would overflow."""
        path = self.directory / name
        try:
            with safe_open(path, "pt") as shard:
                yield shard
            if hasattr(os, "posix_fadvise"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from None
