"""Finding the `nsys` program, and having it export a report to SQLite."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .errors import InputError

# Nsight Compute bundles a whole nsys. Each pattern is tried under every installation prefix.
_INSTALL_PATTERNS = (
    "nsight-systems*/bin/nsys",
    "nsight-systems*/*/bin/nsys",
    "nsight-systems*/target-linux-*/nsys",
    "nsight-systems*/*/target-linux-*/nsys",
    "nsight-compute*/host/target-linux-*/nsys",
    "nsight-compute*/*/host/target-linux-*/nsys",
)


def find_nsys() -> Path | None:
    """The nsys on PATH, or else the newest one inside an Nsight Systems or Nsight Compute installation."""
    if on_path := shutil.which("nsys"):
        return Path(on_path)
    for prefix in _installation_prefixes():
        for pattern in _INSTALL_PATTERNS:
            if found := [path for path in prefix.glob(pattern) if os.access(path, os.X_OK)]:
                return max(found, key=_version_numbers)
    return None


def export_sqlite(report: Path, target: Path) -> None:
    """Export an `.nsys-rep` file to `target`, which must not exist. A failed export leaves nothing behind."""
    nsys = find_nsys()
    if nsys is None:
        raise InputError(
            f"{report}: reading an Nsight Systems report needs nsys, which was not found; "
            "put it on PATH, or run `nsys export --type sqlite` where the report was recorded"
        )
    if target.exists():
        raise InputError(f"{target}: already exists")
    # nsys expands %p, %h and %q{...} in an output name; a doubled sign stands for itself.
    output = str(target.absolute()).replace("%", "%%")
    command = [str(nsys), "export", "--type", "sqlite", "--output", output, str(report.absolute())]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise InputError(f"{report}: cannot run {nsys}: {error.strerror}") from error
    if result.returncode != 0 or not target.exists() or target.stat().st_size == 0:
        target.unlink(missing_ok=True)
        reason = " ".join((result.stderr.strip() or result.stdout).split())[-300:]
        raise InputError(f"{report}: nsys could not export it: {reason or f'exit status {result.returncode}'}")


def _installation_prefixes() -> list[Path]:
    named = [os.environ.get(variable) for variable in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    prefixes = [Path(prefix) for prefix in (*named, sys.prefix) if prefix]
    if ncu := shutil.which("ncu"):
        prefixes += Path(ncu).resolve().parents[:3]
    toolkits = sorted(Path("/usr/local").glob("cuda*"), key=_version_numbers, reverse=True)
    return [*prefixes, Path("/opt/nvidia"), *toolkits, Path("/usr/lib"), Path("/usr/lib/x86_64-linux-gnu")]


def _version_numbers(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(path))]
