"""Telling formats apart by content. A reader is imported only when its format turns up, to keep start-up short."""

import codecs
import re
import tempfile
from pathlib import Path

from ..model import Trace
from .files import ForeignError, TraceFile, UnreadableError

SQLITE_MAGIC = b"SQLite format 3\x00"
NSYS_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"

_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*["}]|\[\s*[{\]]|[{\[]\s*\Z)')
_CSV_COLUMN = re.compile(rb"Start_Timestamp|BeginNs|Agent_Type", re.IGNORECASE)
_CSV_SUFFIX = re.compile(r"(kernel|memory_copy|[a-z]+_api)_trace|agent_info")


def read_file(file: TraceFile) -> Trace:
    head = file.head
    if not head.strip():
        raise ForeignError("the file is empty")
    if head.startswith(SQLITE_MAGIC):
        with file.unpacked() as path:
            return _read_database(path)
    if head.startswith(NSYS_REPORT_MAGIC):
        return _read_nsys_report(file)
    if _JSON_START.match(head):
        return _read_json(file)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        is_trace = _CSV_COLUMN.search(head.replace(b"\x00", b""))
        raise (UnreadableError if is_trace else ForeignError)("saved as UTF-16 text; save it again as UTF-8")
    if head.startswith(b"PK\x03\x04") or head[257:262] == b"ustar":
        raise ForeignError("an archive or a workbook; unpack it, or save it as CSV")
    raise ForeignError("not a trace of Nsight Systems, rocprof or the PyTorch profiler, nor a saved run")


def csv_set_of(file: TraceFile) -> Path | None:
    """For one of rocprof's CSV files, the prefix that it shares with the other files of its process."""
    head = file.head
    if b"\x00" in head[:4096] or _JSON_START.match(head) or not _CSV_COLUMN.search(head):
        return None
    from . import rocprof_csv

    suffix = _CSV_SUFFIX.search(file.path.name)
    prefix = file.path.name[: suffix.start()] if suffix else ""
    return file.path.parent / f"{prefix}*" if rocprof_csv.recognises(file) else None


def read_csv_set(files: list[TraceFile]) -> list[Trace]:
    from . import rocprof_csv

    return rocprof_csv.read(files)


def _read_database(path: Path) -> Trace:
    from .. import saved_run
    from . import nsys, rocpd, rocprof_legacy, rpd
    from .database import open_database

    with open_database(path) as database:
        for reader in (saved_run, nsys, rocpd, rpd, rocprof_legacy):
            if reader.recognises(database):
                return reader.read(database)
    raise ForeignError("an SQLite database, but not one written by nsys, rocprof or profile-run")


def _read_nsys_report(file: TraceFile) -> Trace:
    from ..nsys_tool import export_sqlite

    with file.unpacked() as report, tempfile.TemporaryDirectory(prefix="profile-run-") as folder:
        export = Path(folder, "export.sqlite")
        export_sqlite(report, export)
        return _read_database(export)


def _read_json(file: TraceFile) -> Trace:
    from . import kineto, rocprof_json, rocprof_legacy_json

    if b'"rocprofiler-sdk-tool"' in file.head[:256]:
        return rocprof_json.read(file)
    return rocprof_legacy_json.read(file) if b'"BeginNs"' in file.head else kineto.read(file)
