"""Serving metrics before against after, judged by the rules for stages."""

from dataclasses import asdict, dataclass
from typing import Any

from profile_run.analysis.changes import TIME_VERDICTS, change_between
from profile_run.analysis.comparability import card_warnings
from profile_run.analysis.comparison_tables import card_lines
from profile_run.analysis.conditions import SIDES, screen
from profile_run.analysis.errors import InputError
from profile_run.analysis.evidence import parity_between
from profile_run.analysis.reporting import SCHEMA
from profile_run.analysis.tables import Column, Table
from profile_run.analysis.verdicts import Sample
from profile_run.analysis.wording import counted, signed_percent

from .serving import Pattern

SCOPE = "These are for the layer stack alone, not a full server: no other layers, sampling, tokeniser or network."
METRICS = {
    "duration_s": "duration, s",
    "output_tokens_per_s": "output tokens/s",
    "total_tokens_per_s": "total tokens/s",
    "ttft_ms": "median TTFT, ms",
    "tpot_ms": "median TPOT, ms",
    "latency_ms": "median end-to-end latency, ms",
}
_OPPOSITE = {"faster": "slower", "slower": "faster"}


@dataclass(frozen=True)
class MetricChange:
    metric: str
    before: float
    after: float
    change_percent: float | None
    low_percent: float | None
    high_percent: float | None
    interval: str | None
    verdict: str


class ServingReview:
    """Each run is its metadata with its `counts` and `metrics`."""

    def __init__(self, pattern: Pattern, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
        self.pattern, self.runs = pattern, dict(zip(SIDES, (before, after), strict=True))
        self.counts = before[0]["counts"]
        expected = {"requests": pattern.requests, "output_tokens": pattern.requests * pattern.output_tokens}
        for run in before + after:
            if run["counts"] != self.counts | expected:
                raise InputError(f"the runs did not do the same work: {run['counts']} against {self.counts | expected}")
        self._screening = screen(before, after)
        self._kept = [[self.runs[side][place] for place in self._screening.kept[side]] for side in SIDES]
        self.warnings = self._screening.warnings + card_warnings(*self._kept)
        self.parity = parity_between(before[0], after[0])
        self.changes = [self._change(metric) for metric in METRICS if metric in before[0]["metrics"]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "warnings": self.warnings,
            "scope": SCOPE,
            "pattern": asdict(self.pattern),
            "counts": self.counts,
            "metrics": [asdict(change) for change in self.changes],
            "runs": self.runs,
        }

    def table(self) -> Table:
        pattern, counts, run = self.pattern, self.counts, self.runs["after"][0]
        columns = [
            Column("metric"),
            *(Column(side, number_format=lambda value: f"{value:,.{3 if value < 100 else 1}f}") for side in SIDES),
            Column("change_percent", "change", signed_percent),
            Column("interval", "95% interval", str),
            Column("verdict"),
        ]
        title = (
            f"{' + '.join(run['fusions'])}: {pattern.input_tokens:,} in, {pattern.output_tokens:,} out, "
            f"concurrency {pattern.concurrency}{', decode only' * pattern.decode_only}"
        )
        steps = ", ".join(f"{counts[f'{phase}_steps']:,} {phase}" for phase in ("prefill", "mixed", "decode"))
        notes = [
            f"{run['gpu']}, {counted(run['workload']['layers'], 'layer')} at TP{run['workload']['tp']}. "
            f"{counted(len(self._kept[0]), 'run')} before, {len(self._kept[1])} after.",
            f"Equal in every run: {counted(counts['requests'], 'request')}, {counts['input_tokens']:,} tokens "
            f"prefilled, {counts['output_tokens']:,} generated; steps: {steps}.",
            *[f"Parity of before and after: {self.parity}."] * bool(self.parity),
            *card_lines(*self._kept),
            SCOPE,
        ]
        return Table(columns, [asdict(each) | {"metric": METRICS[each.metric]} for each in self.changes], title, notes)

    def _change(self, metric: str) -> MetricChange:
        """A stage's rules serve for any figure, scaled as milliseconds are to nanoseconds."""
        before, after = (
            [
                Sample(1, 1, 1e6 * run["metrics"][metric], 1e6 * run["metrics"][metric], 0, card)
                for run, card in zip(runs, cards, strict=True)
            ]
            for runs, cards in zip(self._kept, self._screening.blocks.values(), strict=True)
        )
        change = change_between(before, after, len(METRICS), frozenset() if self._screening.trusted else TIME_VERDICTS)
        verdict = _OPPOSITE.get(change.verdict, change.verdict) if metric.endswith("per_s") else change.verdict
        percents = change.change_percent, change.low_percent, change.high_percent
        means = change.before_ms_per_step, change.after_ms_per_step
        return MetricChange(metric, *means, *percents, change.interval, verdict)
