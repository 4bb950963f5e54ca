"""From files to one summary. The files of many ranks are summarised in parallel, and only the summaries return."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

from .attribution import Attribution, attribute
from .executors import local_processes
from .model import Trace, merge_traces
from .readers import Likeness, PathLike, Source, find_sources, gather, likeness, one_format_of_each, read_sources
from .rules import Rules
from .summary import Summary, merge_summaries, summarise

PARALLEL_BYTES = 64 * 2**20  # beside the largest file; less than this is read before processes could start


@dataclass(frozen=True)
class Part:
    """A way to the records behind some of a summary's steps. If another process read them, it reads them again."""

    steps: int
    load: Callable[[], Attribution]


def read_summary(
    sources: Sequence[PathLike | Trace], rules: Rules, executor: Executor | None
) -> tuple[Summary, list[Part]]:
    traces = [source for source in sources if isinstance(source, Trace)]
    paths = [source for source in sources if not isinstance(source, Trace)]
    if paths or not traces:
        found = find_sources(paths)
        if executor and not traces:
            return _read_apart(paths, found, rules, executor)
        if not traces and len(found) > 1 and sum(sorted(map(Source.estimated_bytes, found))[:-1]) > PARALLEL_BYTES:
            with local_processes(len(found)) as processes:
                return _read_apart(paths, found, rules, processes)
        traces.append(read_sources(paths, found))
    attribution = attribute(merge_traces(traces), rules)
    return summarise(attribution), [Part(len(attribution.steps), lambda: attribution)]


def _read_apart(
    paths: Sequence[PathLike], sources: list[Source], rules: Rules, executor: Executor
) -> tuple[Summary, list[Part]]:
    # A worker may have another working directory.
    sources = [
        Source(tuple(path.absolute() for path in each.paths), each.is_named, each.is_csv_set) for each in sources
    ]
    items, notes = gather(paths, executor.map(partial(_summarise, rules=rules), sources))
    summaries, parts = zip(*one_format_of_each(items, notes), strict=True)
    summary = merge_summaries(summaries) if len(summaries) > 1 else summaries[0]
    summary.warnings.extend(notes)
    return summary, list(parts)


def _summarise(source: Source, rules: Rules) -> tuple[list[tuple[Likeness, tuple[Summary, Part]]], list[str]]:
    traces, notes = source.read()
    items = []
    for number, trace in enumerate(traces):
        summary = summarise(attribute(trace, rules), among_others=True)
        items.append((likeness(trace), (summary, Part(len(summary.steps), partial(_load, source, number, rules)))))
    return items, notes


def _load(source: Source, number: int, rules: Rules) -> Attribution:
    return attribute(source.read()[0][number], rules)
