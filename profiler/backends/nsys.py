"""NVIDIA Nsight Systems."""

import re
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from profile_run.analysis.nsys_tool import export_sqlite, find_nsys

from .base import Backend, CaptureError, ToolMissingError, Window

_OPTIONS = (
    "--trace=cuda,nvtx",
    "--cuda-graph-trace=node",  # the default shows a replay as one lump
    "--sample=none",
    "--cpuctxsw=none",
    "--trace-fork-before-exec=true",  # inference engines fork their GPU workers
)
_PACKAGES = {"libdw.so.1": "libdw1 on Debian and Ubuntu, elfutils-libs on RHEL, elfutils on conda-forge"}


class Nsys(Backend):
    name = "nsys"
    device_file = Path("/dev/nvidiactl")
    lost_in_a_crash = (
        "nsys saves GPU records only in full buffers, so up to the last 40,000 launches are lost, which in a short "
        "run is all; use --duration or --marked to end the recording before the crash"
    )

    def check(self) -> str:
        nsys = find_nsys()
        if nsys is None:
            raise ToolMissingError("nsys was not found (install Nsight Systems or Nsight Compute, or put it on PATH)")
        # nsys finds out that its importer cannot start only when the program has ended, and then writes no report.
        if importer := next(nsys.resolve().parents[1].glob("*/QdstrmImporter"), None):
            _check_importer(importer)
        else:  # a wrapper script hides the installation
            self._check_by_capturing(nsys)
        return str(nsys)

    def wrap(self, command: list[str], scratch: Path, window: Window) -> list[str]:
        output = str(scratch / "trace").replace("%", "%%")  # nsys expands %p, %h and the like
        options = [*_OPTIONS, f"--output={output}", f"--session-new={scratch.name}"]
        if window.marked:
            options += ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
        else:  # so that a crash takes less with it
            options.append("--cuda-flush-interval=1000")
        if window.delay_s:
            options.append(f"--delay={window.delay_s:.10g}")
        if window.duration_s:
            options.append(f"--duration={window.duration_s:.10g}")
        return [str(find_nsys()), "profile", *options, *command]

    @contextmanager
    def recording(self, scratch: Path) -> Iterator[None]:
        import torch

        with torch.cuda.profiler.profile():
            yield

    def stop(self, scratch: Path) -> None:
        # On SIGINT alone nsys drops what the program has not flushed. This fails harmlessly if it is not recording.
        _run([str(find_nsys()), "stop", f"--session={scratch.name}"])

    def collect(self, scratch: Path, directory: Path) -> list[Path]:
        report, export, trace = scratch / "trace.nsys-rep", scratch / "trace.sqlite", directory / "trace.sqlite"
        if not report.exists():
            if any(scratch.glob("*.qdstrm")):
                raise CaptureError("nsys could not turn its recording into a report; run `profile-run doctor`")
            return []
        export_sqlite(report, export)
        try:
            copy_without_environment(export, trace)
        except sqlite3.Error as error:
            raise CaptureError(f"{trace}: cannot be written: {error}") from error
        return [trace]

    def _check_by_capturing(self, nsys: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="profile-run-") as scratch:
            trial = _run(self.wrap(["true"], Path(scratch), Window()))
            if not any(Path(scratch).glob("*.nsys-rep")):
                raise CaptureError(f"{nsys} wrote no report in a trial capture: {_last_words(trial)}")


def copy_without_environment(export: Path, target: Path) -> None:
    """Copy an SQLite export, less every process's environment and the program's arguments and output.

    `export` is changed too. Only recent versions of nsys can leave the environment out themselves.
    """
    with closing(sqlite3.connect(export, isolation_level=None)) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = {name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", [table])}
            if {"name", "value"} <= columns:
                database.execute(f"""DELETE FROM "{table}" WHERE name LIKE '%environment%' OR name LIKE '%argument%'""")
            if "contentId" in columns:
                database.execute(f'DELETE FROM StringIds WHERE id IN (SELECT contentId FROM "{table}")')
                database.execute(f'DELETE FROM "{table}"')
        # Copies of /proc/PID/environ, also of unrelated processes, are the only strings with NUL bytes.
        database.execute("DELETE FROM StringIds WHERE instr(CAST(value AS BLOB), x'00')")
        database.execute("VACUUM INTO ?", [str(target.absolute())])  # deleted rows linger in the file's free space


def _check_importer(importer: Path) -> None:
    started = _run([str(importer), "--version"])
    if missing := re.search(r"error while loading shared libraries: ([^:]+):", started.stdout):
        library = missing[1]
        package = _PACKAGES.get(library, "the package that provides it")
        raise CaptureError(
            f"nsys's importer {importer} cannot load {library} (install {package}, or put it on LD_LIBRARY_PATH)"
        )
    if started.returncode != 0:
        raise CaptureError(f"nsys's importer {importer} does not start: {_last_words(started)}")


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
    except OSError as error:
        raise CaptureError(f"{command[0]} cannot be run: {error.strerror}") from error


def _last_words(process: subprocess.CompletedProcess[str]) -> str:
    return " ".join(process.stdout.split())[-300:] or f"exit status {process.returncode}"
