"""A phase's figures as rows, which the DataFrames, the tables and the JSON all start from."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .breakdown import Phase, Tally
from .kinds import short_name
from .ranks import Rank
from .rules import StagePath

STEP_SUMS = ("ns", "busy_ns", "span_ns", "idle_ns", "host_wait_ns", "exposed_communication_ns", "copy_bytes")


def phase_figures(phase: Phase) -> dict[str, Any]:
    return {
        "steps": phase.steps,
        **{column: phase.total(column) for column in ("calls", *STEP_SUMS)},
        "calls_per_step": phase.total("calls") / phase.steps,
        "ms_per_step": phase.ms_per_step(phase.total("ns")),
        "whole_replays": phase.whole_replays,
    }


def stage_rows(phase: Phase, paths: Iterable[StagePath] | None = None) -> Iterator[dict[str, Any]]:
    total_ns = phase.total("ns")
    for path in phase.stages if paths is None else paths:
        tally = phase.stages[path]
        self_ns = sum(kernel.ns for kernel in phase.kernels.get(path, ()))
        yield {
            **stage_fields(path),
            **tally_figures(phase, tally, total_ns),
            "self_ns": self_ns,
            "inferred": tally.inferred,
        }


def kind_rows(phase: Phase) -> Iterator[dict[str, Any]]:
    for kind, tally in phase.kinds.items():
        yield {"kind": kind, **tally_figures(phase, tally, phase.total("ns"))}


def kernel_rows(phase: Phase, longest: int | None = None) -> Iterator[dict[str, Any]]:
    """All kernels, stage by stage, or only the `longest` few of the phase."""
    total_ns = phase.total("ns")
    kernels = ((path, kernel) for path in phase.stages for kernel in phase.kernels.get(path, ()))
    for path, kernel in kernels if longest is None else heapq.nlargest(longest, kernels, key=lambda pair: pair[1].ns):
        figures = tally_figures(phase, Tally(kernel.calls, kernel.ns), total_ns)
        del figures["busy_ns"]
        names = {"name": kernel.name, "short_name": short_name(kernel.name), "kind": kernel.kind}
        yield {"path": path, "stage": path[-1], **names, **figures}


def stage_fields(path: StagePath) -> dict[str, Any]:
    return {"path": path, "stage": path[-1], "depth": len(path) - 1}


def tally_figures(phase: Phase, tally: Tally, total_ns: int) -> dict[str, Any]:
    return {
        "calls": tally.calls,
        "ns": tally.ns,
        "busy_ns": tally.busy_ns,
        "calls_per_step": tally.calls / phase.steps,
        "ms_per_step": phase.ms_per_step(tally.ns),
        "percent": 100 * tally.ns / total_ns if total_ns else 0.0,
    }


def rank_stage_rows(ranks: Sequence[Rank]) -> Iterator[dict[str, Any]]:
    for rank in ranks:
        for path, ms in rank.stages.items():
            yield {"rank": rank.rank, **stage_fields(path), "ms_per_step": ms}
