"""The PyTorch profiler, for machines with no vendor tool. It runs inside the program, on either vendor's GPUs."""

import importlib.metadata
import os
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .base import Backend, ToolMissingError, Window


class TorchProfiler(Backend):
    name = "torch"
    needs_marks = True

    def check(self) -> str:
        try:
            return f"PyTorch {importlib.metadata.version('torch')}"
        except importlib.metadata.PackageNotFoundError:
            raise ToolMissingError("PyTorch is not installed (pip install 'profile-run[kernels]')") from None

    def wrap(self, command: list[str], scratch: Path, window: Window) -> list[str]:
        return command

    @contextmanager
    def recording(self, scratch: Path) -> Iterator[None]:
        import torch

        profiler = torch.profiler.profile()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")  # there is only one
            profiler.start()
        try:
            yield
        finally:
            profiler.stop()
            # Named last, so that a process killed while writing leaves no half file to be taken for a trace.
            partial = scratch / f"{os.getpid()}.json"
            profiler.export_chrome_trace(str(partial))
            partial.rename(scratch / f"trace_{os.getpid()}_{time.time_ns()}.pt.trace.json")

    def collect(self, scratch: Path, directory: Path) -> list[Path]:
        return [Path(shutil.move(file, directory / file.name)) for file in sorted(scratch.glob("*.pt.trace.json"))]
