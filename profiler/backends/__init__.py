"""Capture tools. A new one is a `Backend` subclass, listed in `BACKENDS`."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .base import Backend, CaptureError, ToolMissingError, Window
from .nsys import Nsys
from .rocprofv3 import Rocprofv3
from .torch_profiler import TorchProfiler

__all__ = ["BACKENDS", "Backend", "CaptureError", "Window", "choose_backend", "marking_environment", "recording"]

#: In order of preference.
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Nsys(), Rocprofv3(), TorchProfiler())}

_BACKEND_VARIABLE = "PROFILE_RUN_BACKEND"
_SCRATCH_VARIABLE = "PROFILE_RUN_SCRATCH"

logger = logging.getLogger(__name__)


def choose_backend(name: str | None = None, *, marked: bool = True) -> Backend:
    """The named back end, or else the first that works here. Raises `CaptureError` if there is none.

    `marked` says whether the program calls `recording()`; if it does not, only the vendors' tools can capture it.
    """
    if name is not None:
        return _named_backend(name, marked)
    problems: list[CaptureError] = []
    for backend in _backends_for_this_gpu():
        if backend.needs_marks and not marked:
            continue
        try:
            backend.check()
        except CaptureError as problem:
            problems.append(problem)
            continue
        for passed_over in problems:
            if not isinstance(passed_over, ToolMissingError):
                logger.warning("capturing with %s, because %s", backend.name, passed_over)
        return backend
    raise CaptureError("no capture tool can be used: " + "; ".join(map(str, problems)))


def marking_environment(backend: Backend, scratch: Path) -> dict[str, str]:
    """The variables that tell `recording()`, in the captured process, which tool to drive."""
    return {_BACKEND_VARIABLE: backend.name, _SCRATCH_VARIABLE: str(scratch)}


@contextmanager
def recording() -> Iterator[None]:
    """In a PyTorch program started by a marked capture, record the body and nothing else. Otherwise do nothing.

    Use it once per process. Capture CUDA graphs inside it, so that their nodes get stages.
    """
    if _BACKEND_VARIABLE not in os.environ:
        yield
        return
    _wait_for_gpu()  # or the tail of the warm-up is recorded without its launches
    with BACKENDS[os.environ[_BACKEND_VARIABLE]].recording(Path(os.environ[_SCRATCH_VARIABLE])):
        yield
        _wait_for_gpu()  # or the last kernels are cut off


def _named_backend(name: str, marked: bool) -> Backend:
    if name not in BACKENDS:
        raise CaptureError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")
    backend = BACKENDS[name]
    if backend.needs_marks and not marked:
        raise CaptureError(f"the {name} back end records only inside recording(): call that, and pass --marked")
    backend.check()
    return backend


def _backends_for_this_gpu() -> list[Backend]:
    """Leave out one vendor's tool where the GPU is known to be another's."""
    present = {b.device_file for b in BACKENDS.values() if b.device_file and b.device_file.exists()}
    return [b for b in BACKENDS.values() if not present or b.device_file is None or b.device_file in present]


def _wait_for_gpu() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
