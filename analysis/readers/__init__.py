"""Reading any trace into the event model. Each format has a module that only maps it; `formats` tells them apart."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from ..model import Category, Trace, merge_traces
from ..tables import printable
from .files import ForeignError, TraceFile, UnreadableError
from .formats import csv_set_of, read_csv_set, read_file

MOST_FILES = 20_000
_COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")
# In a folder, a file that is no trace is passed over in silence, unless it is named like one.
_TRACE_SUFFIXES = {*_COMPRESSED_SUFFIXES, ".json", ".sqlite", ".db", ".rpd", ".nsys-rep", ".qdstrm", ".pftrace"}


def read_trace(*paths: str | os.PathLike[str]) -> Trace:
    """Read trace files, saved runs and folders of them as the processes of one job. Formats are told by content."""
    if not paths:
        raise InputError("no trace was given")
    named = {path for path in map(Path, paths) if not path.is_dir()}
    traces: list[Trace] = []
    csv_sets: dict[Path, list[TraceFile]] = {}
    notes = []
    for path in _files(list(map(Path, paths))):
        with _naming(path):
            try:
                file = TraceFile(path)
                if csv_set := csv_set_of(file):
                    csv_sets.setdefault(csv_set, []).append(file)
                else:
                    traces.append(read_file(file))
            except ForeignError as error:
                if path in named:
                    raise
                if path.suffix in _TRACE_SUFFIXES:
                    notes.append(f"Passed over {path.name}: {error}.")
    for files in csv_sets.values():
        with _naming(files[0].path):
            traces += read_csv_set(files)
    if not traces:
        raise InputError(printable(" ".join([f"{', '.join(map(str, paths))}: no trace found.", *notes[:3]])))

    trace = merge_traces(_one_format_of_each(traces, notes))
    trace.warnings.extend(map(printable, notes))
    return trace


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


def _one_format_of_each(traces: list[Trace], notes: list[str]) -> list[Trace]:
    """rocprofv3 writes one run in several formats, and a saved run may lie beside its trace. Keep the fullest."""
    if len(traces) == 1:
        return traces
    by_kernels: dict[tuple[int, int], list[Trace]] = {}
    for trace in traces:
        durations = (trace.records.end - trace.records.start)[trace.records.category == Category.KERNEL]
        by_kernels.setdefault((len(durations), int(durations.sum())), []).append(trace)
    kept = []
    for (kernel_count, _), alike in by_kernels.items():
        fullest = max(alike, key=lambda trace: (len(trace.ranges), len(trace.calls), len(trace.metadata)))
        same_format = [trace for trace in alike if trace.metadata == fullest.metadata]
        kept += same_format if kernel_count else alike
        if kernel_count and len(same_format) > 1:
            notes.append(f"{len(same_format)} files agree in their kernel time to the nanosecond; all were counted.")
    return kept
