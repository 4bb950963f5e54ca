"""Reasons why two sides may differ other than the change under review."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from .breakdown import Phase
from .conditions import Metadata, card_states, mean_clock
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS
from .reporting import Report
from .tables import printable
from .wording import number

DIFFERENT_SIZE = 1.1
_CIRCUMSTANCES = ("gpu", "driver", "versions", "workload", "format", "tool")
DIFFERENT_CLOCK = 1.05


def side_warnings(before: Sequence[Report], after: Sequence[Report]) -> list[str]:
    """The captures' own warnings, each once, and the circumstances in which the captures differ."""
    old, new = ([warning for run in side for warning in run.warnings] for side in (before, after))
    warnings = [
        warning if warning in old and warning in new else f"{'before' if warning in old else 'after'}: {warning}"
        for warning in dict.fromkeys(old + new)
    ]
    warnings += differing_circumstances([run.metadata for run in (*before, *after)])
    if len(counts := {len({step.process for step in run.summary.steps}) for run in (*before, *after)}) > 1:
        warnings.append(f"The captures differ in ranks: {' against '.join(map(str, sorted(counts)))}.")
    return warnings + card_warnings(*([run.metadata for run in side] for side in (before, after)))


def card_warnings(before: Sequence[Metadata], after: Sequence[Metadata]) -> list[str]:
    warnings = []
    cards = [{state.card for metadata in side for state in card_states(metadata)} for side in (before, after)]
    if all(cards) and not cards[0] & cards[1]:
        warnings.append("The two sides ran on different cards, and cards of one model differ by a few percent.")
    old, new = mean_clock(before), mean_clock(after)
    if old and new and max(old, new) > DIFFERENT_CLOCK * min(old, new):
        warnings.append(f"The clock averaged {old:,.0f} MHz before and {new:,.0f} after, which moves every stage.")
    return warnings


def differing_circumstances(captures: Sequence[Metadata]) -> list[str]:
    values: dict[str, dict[str, None]] = {}
    for metadata in captures:
        for key, value in _flattened({key: metadata[key] for key in _CIRCUMSTANCES if key in metadata}):
            values.setdefault(key, {})[value] = None
    return [
        printable(f"The captures differ in {key}: {' against '.join(seen)}.")
        for key, seen in values.items()
        if len(seen) > 1
    ]


def _flattened(mapping: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from ((f"{key} {inner}", text) for inner, text in _flattened(value))
        else:
            yield key, str(value)


def obstacle_to_comparing(name: str, before: list[Phase], after: list[Phase]) -> str | None:
    """Why a step of this phase is not the same amount of work on both sides, if it is not."""
    if name == OUTSIDE_STEPS:
        return None
    if not before or not after:
        return f"only {'before' if before else 'after'} has this phase."
    if name == WITHOUT_STEPS and not _same_repetitions(before, after):
        return (
            "the traces mark no steps and their kernels run a different number of times, so their totals are not "
            "judged. Put a range around each step, or name the step range in a rule file."
        )
    for key, unit in (("tokens", "tokens"), ("batch", "sequences")):
        old, new = _mean_size(before, key), _mean_size(after, key)
        if old and new and max(old, new) > DIFFERENT_SIZE * min(old, new):
            return f"a step averages {number(old)} {unit} before and {number(new)} after, so times are not judged."
    return None


def _mean_size(phases: list[Phase], key: str) -> float | None:
    sizes = [size for phase in phases for size in phase.sizes if getattr(size, key) is not None]
    return statistics.fmean([getattr(size, key) for size in sizes], [size.steps for size in sizes]) if sizes else None


def _same_repetitions(before: list[Phase], after: list[Phase]) -> bool:
    """Whether most calls are to kernels that run equally often on both sides: so after a fusion, not a longer run."""
    old, new = _calls_by_kernel(before), _calls_by_kernel(after)
    shared = old.keys() & new.keys()
    equal = sum(old[name] for name in shared if abs(old[name] - new[name]) < 1e-6)
    return bool(shared) and equal >= sum(old[name] for name in shared) / 2


def _calls_by_kernel(phases: list[Phase]) -> dict[str, float]:
    calls: Counter[str] = Counter()
    for phase in phases:
        for kernels in phase.kernels.values():
            for kernel in kernels:
                calls[kernel.name] += kernel.calls
    return {name: count / sum(phase.steps for phase in phases) for name, count in calls.items()}
