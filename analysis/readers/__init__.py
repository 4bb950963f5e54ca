"""Reading any trace into the event model. Each format has a module that only maps it; `formats` tells them apart."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import InputError
from ..model import Category, Trace, merge_traces
from ..tables import printable
from .files import ForeignError, TraceFile, UnreadableError
from .formats import csv_set_of, read_csv_set, read_file

MOST_FILES = 20_000
_COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")
# In a folder, a file that is no trace is passed over in silence, unless it is named like one.
_TRACE_SUFFIXES = {*_COMPRESSED_SUFFIXES, ".json", ".sqlite", ".db", ".rpd", ".nsys-rep", ".qdstrm", ".pftrace"}

_USUAL_EXPANSION = 15

Item = TypeVar("Item")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """What can be read by itself, in any process: one file, or the CSV files of one process."""

    paths: tuple[Path, ...]
    is_named: bool = False  # by the user, so it has to be a trace
    is_csv_set: bool = False

    def read(self) -> tuple[list[Trace], list[str]]:
        """Its traces, and a note if it was passed over."""
        path = self.paths[0]
        with _naming(path):
            if self.is_csv_set:
                return read_csv_set(list(map(TraceFile, self.paths))), []
            try:
                return [read_file(TraceFile(path))], []
            except ForeignError as error:
                if self.is_named:
                    raise
                return [], [printable(f"Passed over {path.name}: {error}.")] * (path.suffix in _TRACE_SUFFIXES)

    def estimated_bytes(self) -> int:
        packed = (*_COMPRESSED_SUFFIXES, ".nsys-rep")
        return sum(path.stat().st_size * (_USUAL_EXPANSION if path.suffix in packed else 1) for path in self.paths)


class Likeness(NamedTuple):
    """Enough of a trace to tell that another holds the same run, and which of them holds more of it."""

    kernels: tuple[int, int]  # calls and nanoseconds
    fullness: tuple[int, ...]
    metadata: dict[str, Any]


def read_trace(*paths: PathLike) -> Trace:
    """Read trace files, saved runs and folders of them as the processes of one job. Formats are told by content."""
    return read_sources(paths, find_sources(paths))


def read_sources(paths: Sequence[PathLike], sources: Sequence[Source]) -> Trace:
    traces, notes = gather(paths, (source.read() for source in sources))
    if len(traces) > 1:
        traces = one_format_of_each([(likeness(trace), trace) for trace in traces], notes)
    trace = merge_traces(traces)
    trace.warnings.extend(notes)
    return trace


def find_sources(paths: Sequence[PathLike]) -> list[Source]:
    if not paths:
        raise InputError("no trace was given")
    named = {path for path in map(Path, paths) if not path.is_dir()}
    sources = []
    csv_sets: dict[Path, list[Path]] = {}
    for path in _files(list(map(Path, paths))):
        with _naming(path):
            try:
                csv_set = csv_set_of(TraceFile(path))
            except ForeignError:
                csv_set = None  # reading it says why
        if csv_set:
            csv_sets.setdefault(csv_set, []).append(path)
        else:
            sources.append(Source((path,), path in named))
    return sources + [Source(tuple(files), is_csv_set=True) for files in csv_sets.values()]


def gather(paths: Sequence[PathLike], results: Iterable[tuple[list[Item], list[str]]]) -> tuple[list[Item], list[str]]:
    """Join what the sources gave, which must be something."""
    items: list[Item] = []
    notes: list[str] = []
    for own_items, own_notes in results:
        items += own_items
        notes += own_notes
    if not items:
        raise InputError(printable(" ".join([f"{', '.join(map(str, paths))}: no trace found.", *notes[:3]])))
    return items, notes


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise InputError(printable(f"{error.path or path}: {error}")) from error
    except OSError as error:
        raise InputError(printable(f"{path}: {error.strerror or error}")) from error


def _files(paths: list[Path]) -> list[Path]:
    """Each file once. A compressed file or an nsys report is left out where its unpacked form lies beside it."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in _files_under(path) if path.is_dir() else [path]:
            found.setdefault(os.path.realpath(file), file)
            if len(found) > MOST_FILES:
                raise InputError(printable(f"{path}: holds more than the limit of {MOST_FILES:,} files"))
    files = set(found.values())
    return [file for file in found.values() if not files & _plainer_forms(file)]


def _plainer_forms(file: Path) -> set[Path]:
    if file.suffix == ".nsys-rep":
        return {file.with_suffix(f".sqlite{suffix}") for suffix in ("", *_COMPRESSED_SUFFIXES)}
    return {file.with_suffix("")} if file.suffix in _COMPRESSED_SUFFIXES else set()


def _files_under(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(printable(f"{error.filename}: {error.strerror}"))

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def likeness(trace: Trace) -> Likeness:
    durations = (trace.records.end - trace.records.start)[trace.records.category == Category.KERNEL]
    fullness = len(trace.ranges), len(trace.calls), len(trace.metadata)
    return Likeness((len(durations), int(durations.sum())), fullness, trace.metadata)


def one_format_of_each(items: list[tuple[Likeness, Item]], notes: list[str]) -> list[Item]:
    """rocprofv3 writes one run in several formats, and a saved run may lie beside its trace. Keep the fullest."""
    by_kernels: dict[tuple[int, int], list[tuple[Likeness, Item]]] = {}
    for pair in items:
        by_kernels.setdefault(pair[0].kernels, []).append(pair)
    kept = []
    for (kernel_count, _), alike in by_kernels.items():
        fullest = max((like for like, _ in alike), key=lambda like: like.fullness)
        same_format = [item for like, item in alike if not kernel_count or like.metadata == fullest.metadata]
        kept += same_format
        if kernel_count and len(same_format) > 1:
            notes.append(f"{len(same_format)} files agree in their kernel time to the nanosecond; all were counted.")
    return kept
