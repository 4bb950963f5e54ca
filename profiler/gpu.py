"""The circumstances that a measurement is saved with."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch
import triton

from profile_run.analysis.errors import InputError
from profile_run.profiler.sensors import pci_address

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
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "rocm" if torch.version.hip else "cuda": torch.version.hip or torch.version.cuda,
            "profile-run": importlib.metadata.version("profile-run"),
        },
    }


def card_address(device: int) -> str:
    card: Any = torch.cuda.get_device_properties(device)
    return pci_address(card.pci_domain_id, card.pci_bus_id, card.pci_device_id)


def twin_cards() -> list[tuple[int, str]]:
    """The visible devices of the current one's model, with their addresses."""
    devices = range(torch.cuda.device_count())
    model = torch.cuda.get_device_name()
    return [(device, card_address(device)) for device in devices if torch.cuda.get_device_name(device) == model]
