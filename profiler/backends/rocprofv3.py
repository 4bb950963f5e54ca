"""AMD's rocprofv3."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .base import Backend, ToolMissingError, Window

_OPTIONS = (
    "--kernel-trace",
    "--memory-copy-trace",
    "--hip-runtime-trace",
    "--marker-trace",
    # Every version writes CSV, and unlike the rocpd and JSON formats it has no place for the environment.
    *("--output-format", "csv"),
    *("--output-file", "trace_%pid%"),
)
_UNTIL_EXIT_S = 30 * 24 * 3600  # a collection period must have a length
_ALL_THREADS = ctypes.c_uint64(0)


class Rocprofv3(Backend):
    name = "rocprofv3"
    device_file = Path("/dev/kfd")

    def check(self) -> str:
        rocm_bin = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin")
        program = shutil.which("rocprofv3") or shutil.which("rocprofv3", path=rocm_bin)
        if program is None:
            raise ToolMissingError("rocprofv3 was not found (install ROCm's rocprofiler-sdk, or set ROCM_PATH)")
        return program

    def wrap(self, command: list[str], scratch: Path, window: Window) -> list[str]:
        options = [*_OPTIONS, "--output-directory", str(scratch)]
        if window.marked:
            options.append("--selected-regions")
        elif window.delay_s or window.duration_s:
            delay_ms, duration_ms = (round(s * 1000) for s in (window.delay_s or 0, window.duration_s or _UNTIL_EXIT_S))
            options += ["--collection-period", f"{delay_ms}:{duration_ms}:1", "--collection-period-unit", "msec"]
        return [self.check(), *options, "--", *command]

    @contextmanager
    def recording(self, scratch: Path) -> Iterator[None]:
        roctx = ctypes.CDLL(None)  # --marker-trace preloads the ROCTx library that has these two
        roctx.roctxProfilerResume(_ALL_THREADS)
        try:
            yield
        finally:
            roctx.roctxProfilerPause(_ALL_THREADS)

    def collect(self, scratch: Path, directory: Path) -> list[Path]:
        # Each process writes a set of files, and a launcher such as torchrun writes one with no kernels.
        kernel_files = list(scratch.rglob("*_kernel_trace.csv"))
        for kernels in kernel_files:
            for file in list(kernels.parent.glob(kernels.name.removesuffix("kernel_trace.csv") + "*.csv")):
                shutil.move(file, directory / file.name)
        return [directory] if kernel_files else []
