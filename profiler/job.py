"""What the runner asks of a worker process, and the files through which they talk."""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from profile_run.profiler.catalog import Shape
from profile_run.profiler.serving import Pattern


class Variant(msgspec.Struct, frozen=True):
    """The workload with some of the fusions under review applied."""

    fusions: list[str]
    switches: dict[str, bool]  # of the fusions under review; the others keep the workload's default


class Check(msgspec.Struct, tag=True):
    """With no profiler: check that the variants agree, and perhaps time their steps and the card's ceilings."""

    variants: list[Variant]
    timed: bool


class Record(msgspec.Struct, tag=True):
    """Run a variant's steps for a capture tool to record."""

    variant: Variant


class Serve(msgspec.Struct, tag=True):
    """With no profiler: serve a pattern of requests."""

    variant: Variant
    pattern: Pattern


class Job(msgspec.Struct):
    workload: str
    shape: Shape
    task: Check | Record | Serve
    device: int = 0  # among the visible ones


@dataclass(frozen=True)
class Mailbox:
    """A worker's folder. The two locks are `flock`s, which the system lets go of however a process ends."""

    folder: Path

    @property
    def gate(self) -> Path:
        """Locked by the runner until the worker's turn. If there is no job by then, the worker leaves."""
        return self.folder / "gate"

    @property
    def alive(self) -> Path:
        """Locked by the worker for as long as it lives. It holds its process id once its imports are done."""
        return self.folder / "alive"

    @property
    def job(self) -> Path:
        return self.folder / "job.json"

    @property
    def reply(self) -> Path:
        return self.folder / "reply.json"

    def wait_for_job(self) -> Job | None:
        """In the worker, once its imports are done."""
        alive = os.open(self.alive, os.O_WRONLY)  # never closed, so that the lock outlasts the GPU's context
        fcntl.flock(alive, fcntl.LOCK_EX)
        os.write(alive, b"%d" % os.getpid())
        with self.gate.open("rb") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
        return msgspec.json.decode(self.job.read_bytes(), type=Job) if self.job.exists() else None
