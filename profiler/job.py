"""What the runner asks of a worker process, as a file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import msgspec

from profile_run.profiler.catalog import Shape


@dataclass(frozen=True)
class Job:
    workload: str
    shape: Shape
    before: dict[str, bool]  # the switches of the side without the fusions
    side: Literal["before", "after"] | None  # which side to record; with neither, check that they agree

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        return msgspec.json.decode(path.read_bytes(), type=cls)

    @staticmethod
    def reply_path(path: Path) -> Path:
        return path.with_suffix(".reply")
