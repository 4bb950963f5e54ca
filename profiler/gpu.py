"""The circumstances that a measurement is saved with."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch
import triton

from profile_run.analysis.errors import InputError

_DRIVER_FILES = (Path("/proc/driver/nvidia/version"), Path("/sys/module/amdgpu/version"))


def describe_gpu() -> dict[str, Any]:
    """The current GPU, its driver and the library versions. Raises `InputError` if there is no GPU."""
    if not torch.cuda.is_available():
        raise InputError("PyTorch finds no GPU here; `profile-run demo` shows a review without one")
    texts = " ".join(path.read_text(encoding="utf-8") for path in _DRIVER_FILES if path.exists())
    driver = re.search(r"\b\d+(\.\d+)+\b", texts)
    return {
        "gpu": torch.cuda.get_device_name(),
        "driver": driver[0] if driver else "unknown",
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": triton.__version__,
            "rocm" if torch.version.hip else "cuda": torch.version.hip or torch.version.cuda,
            "profile-run": importlib.metadata.version("profile-run"),
        },
    }
