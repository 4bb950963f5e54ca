"""What the runner asks of a worker process."""

import msgspec

from profile_run.profiler.catalog import Shape
from profile_run.profiler.pace import Pace
from profile_run.profiler.serving import Pattern


class Variant(msgspec.Struct, frozen=True):
    """The workload with some of the fusions under review applied."""

    fusions: list[str]
    switches: dict[str, bool]  # of the fusions under review; the others keep the workload's default


class Check(msgspec.Struct, tag=True):
    """With no profiler: check that the variants agree, and perhaps time their steps and the card's ceilings."""

    variants: list[Variant]
    tolerances: dict[str, float]  # by fusion
    timed: bool


class Record(msgspec.Struct, tag=True):
    """Run a variant's steps for a capture tool to record."""

    variant: Variant
    paces: dict[str, Pace]  # by phase
    rehearsed: list[Variant] = []  # run first, so that all sides start with the same memory and loaded kernels


class Serve(msgspec.Struct, tag=True):
    """With no profiler: serve a pattern of requests."""

    variant: Variant
    pattern: Pattern


class Job(msgspec.Struct):
    shape: Shape
    task: Check | Record | Serve
    device: int = 0  # among the visible ones
