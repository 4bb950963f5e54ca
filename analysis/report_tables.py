"""What is printed for a report: lines and tables, which every text format and the dashboard share."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

from .breakdown import Phase
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS
from .ranks import Rank, stage_spread
from .reporting import Report
from .rows import kernel_rows, kind_rows, phase_figures, rank_stage_rows, stage_rows, tally_figures
from .rules import StagePath
from .stage_paths import UNATTRIBUTED
from .tables import Column, Row, Table
from .wording import counted, milliseconds, milliseconds_format, number

MOST_RANKS = 16
MOST_STAGES = 60  # for each phase, in text and Markdown
MOST_KERNELS = 10
MOST_SIZES = 12
NAME_WIDTH = 48


def largest(weights: Mapping[StagePath, float], most: int = MOST_STAGES) -> set[StagePath]:
    """The stages to show. A stage never outweighs its parent, so these still form a tree."""
    return set(heapq.nsmallest(most, weights, key=lambda path: (-weights[path], len(path), path)))


def omitted(count: int, noun: str) -> list[str]:
    return [f"Not shown: {counted(count, noun)}; --format json has all."] if count > 0 else []


def totals_line(report: Report) -> str:
    totals = [
        f"{counted(total['calls'], *nouns)} ({milliseconds(total['ns'] / 1e6)} ms)"
        for total, nouns in zip(
            report.totals.values(), (["kernel"], ["copy", "copies"], ["memset"], ["graph replay"]), strict=True
        )
        if total["calls"]
    ]
    gpu = f"{report.metadata['gpu']}: " if report.metadata.get("gpu") else ""
    return gpu + (", ".join(totals) or "no GPU work")


def tally_columns(name: str, phase: Phase) -> list[Column]:
    unit = "/step" if name not in (OUTSIDE_STEPS, WITHOUT_STEPS) else "/process" if phase.steps > 1 else ""
    return [
        Column("ms_per_step", f"ms{unit}", _time_format(phase)),
        Column("percent", "share", "{:.1f}%"),
        Column("calls_per_step", f"calls{unit}", number),
    ]


def report_parts(report: Report) -> Iterator[Table | list[str]]:
    yield [totals_line(report)]
    for name, phase in report.breakdown.items():
        figures = tally_columns(name, phase)
        yield stage_table(report, name)
        yield Table([Column("kind"), *figures], list(kind_rows(phase)))
        kernels = list(kernel_rows(phase, MOST_KERNELS))
        names = [Column("short_name", "top kernels", max_width=NAME_WIDTH - 10), Column("stage", max_width=24)]
        yield Table([*names, *figures], kernels)
        if len(phase.sizes) > 1:
            yield _size_table(phase)
        if ranks := report.by_rank.get(name):
            yield rank_table(ranks)


def rank_table(ranks: Sequence[Rank], most: int = MOST_RANKS) -> Table:
    """If there are too many, the stragglers and then those that compute longest."""
    shown = set(heapq.nlargest(most, range(len(ranks)), lambda n: (bool(ranks[n].straggler), ranks[n].compute_ms)))
    time_format = milliseconds_format(max(rank.total_ms for rank in ranks))
    titles = {"total_ms": "total ms", "span_ms": "span", "compute_ms": "compute"}
    notes = omitted(len(ranks) - len(shown), "faster rank")
    if any(rank.collective_ms for rank in ranks):
        titles |= {"collective_ms": "collectives", "waiting_ms": "of it waiting", "holds_up_ms": "holds others up"}
    if any(rank.collective_ms and rank.waiting_ms is None for rank in ranks):
        notes.append("Waiting is blank where no other rank has the same steps and collectives to match.")
    columns = [Column("rank", max_width=24), *(Column(key, title, time_format) for key, title in titles.items())]
    return Table(columns, [vars(ranks[n]) for n in sorted(shown)], notes=[*straggler_lines(ranks), *notes])


def straggler_lines(ranks: Sequence[Rank]) -> list[str]:
    stragglers = sorted((rank for rank in ranks if rank.straggler), key=lambda rank: -rank.compute_ms)
    lines = [f"Straggler: {rank.rank} {rank.straggler}." for rank in stragglers[:MOST_RANKS]]
    return lines or [f"None of the {len(ranks)} ranks straggles."]


def _time_format(phase: Phase) -> str:
    return milliseconds_format(phase.ms_per_step(phase.total("ns")))


def stage_table(report: Report, name: str, most: int = MOST_STAGES) -> Table:
    phase, ranks = report.breakdown[name], report.by_rank.get(name)
    shown = largest({path: tally.ns for path, tally in phase.stages.items()}, most)
    rows = list(stage_rows(phase, filter(shown.__contains__, phase.stages)))
    if ranks:
        rows = [row | vars(stage_spread(ranks, row["path"])) for row in rows]
    rows.append({"stage": "total", **tally_figures(phase, phase.whole_step(), phase.total("ns"))})
    for row in rows:
        row["busy_ms"] = phase.ms_per_step(row["busy_ns"])
        row["note"] = "inferred" if row.get("inferred") else None
    columns = [Column("stage", indent_key="depth", max_width=NAME_WIDTH), *tally_columns(name, phase)]
    if any(row["busy_ns"] < 0.99 * row["ns"] for row in rows):
        columns.append(Column("busy_ms", "busy ms", _time_format(phase)))
    if ranks:
        columns += [Column("slowest_ms", "slowest ms", _time_format(phase)), Column("slowest_rank", "on", max_width=24)]
    if any(row["note"] for row in rows):
        columns.append(Column("note", ""))
    notes = omitted(len(phase.stages) - len(shown), "smaller stage")
    if name != OUTSIDE_STEPS and list(phase.stages) == [(UNATTRIBUTED,)]:
        notes.append("For stages, open NVTX, ROCTx or record_function ranges, or name kernels in a --rules file.")
    return Table(columns, rows, phase_title(name, counted(phase.steps, "step")), [*notes, *time_notes(name, phase)])


def phase_title(name: str, steps: str) -> str:
    return f"{name}: " + {OUTSIDE_STEPS: "work outside every step", WITHOUT_STEPS: "no steps are marked"}.get(
        name, steps
    )


def time_notes(name: str, phase: Phase) -> Iterator[str]:
    def ms(column: str) -> str:
        return _time_format(phase).format(phase.ms_per_step(phase.total(column)))

    if name != OUTSIDE_STEPS:  # whose gaps are filled by the steps
        idle = f"idle {ms('idle_ns')} ({ms('host_wait_ns')} waiting for the host)"
        yield f"Span {ms('span_ns')} ms = busy {ms('busy_ns')} + {idle}."
    if copied := phase.total("copy_bytes") / phase.steps:
        yield f"Copied: {copied / 1e6:,.1f} MB." if copied >= 1e5 else f"Copied: {copied:,.0f} bytes."
    if "collective" in phase.kinds:
        yield f"Communication not hidden by compute: {ms('exposed_communication_ns')} ms."


def _size_table(phase: Phase) -> Table:
    commonest = set(heapq.nlargest(MOST_SIZES, phase.sizes, key=lambda size: size.steps))
    rows = [vars(size) | {"ms": size.ns / size.steps / 1e6} for size in phase.sizes if size in commonest]
    columns = [Column(key, number_format=number) for key in ("tokens", "batch", "steps")]
    return Table(
        [*columns, Column("ms", "ms/step", _time_format(phase))],
        rows,
        notes=omitted(len(phase.sizes) - len(rows), "rarer size"),
    )


def report_sheet(report: Report) -> Table:
    rows: list[Row] = []
    for name, phase in report.breakdown.items():
        sections = {
            "total": [phase_figures(phase)],
            "stage": stage_rows(phase),
            "kind": kind_rows(phase),
            "kernel": kernel_rows(phase),
        }
        if ranks := report.by_rank.get(name):
            sections["rank"] = [vars(rank) | {"ms_per_step": rank.total_ms} for rank in ranks]
            sections["rank stage"] = rank_stage_rows(ranks)
        for section, figures in sections.items():
            rows += [
                {"steps": phase.steps} | row | {"phase": name, "row": section, "path": _joined(row)} for row in figures
            ]
    keys = "phase row path kind name steps calls ns busy_ns calls_per_step ms_per_step inferred"
    keys += " span_ns idle_ns host_wait_ns exposed_communication_ns copy_bytes"
    keys += " rank compute_ms collective_ms waiting_ms holds_up_ms straggler" * bool(report.by_rank)
    return Table([Column(key) for key in keys.split()], rows)


def _joined(row: Row) -> str:
    return "/".join(row.get("path", ()))
