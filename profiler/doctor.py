"""What can be captured on this machine, and how to mend what cannot."""

import importlib.util
from dataclasses import dataclass

from profile_run.analysis.errors import InputError

from .backends import BACKENDS, CaptureError, choose_backend
from .backends.base import ToolMissingError

KERNEL_PACKAGES = ("torch", "triton", "nvtx", "safetensors")


@dataclass(frozen=True)
class Finding:
    check: str
    status: str  # "ok", "missing" or "broken"
    detail: str


def diagnose() -> list[Finding]:
    """A finding for each capture tool and for running our kernels, and then for the commands that need those."""
    kernels = _kernels()
    fusion = _command("fusion", marked=True) if kernels.status == "ok" else _cannot("fusion", "working kernels")
    return [*map(_tool, BACKENDS), kernels, _command("capture", marked=False), fusion]


def require_kernel_packages() -> None:
    """Raise `InputError` on a plain install, which can analyse traces but not run our kernels."""
    if missing := [name for name in KERNEL_PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"running kernels needs {', '.join(missing)}: pip install 'profile-run[kernels]'")


def _tool(name: str) -> Finding:
    try:
        return Finding(f"{name} back end", "ok", BACKENDS[name].check())
    except CaptureError as error:
        return Finding(f"{name} back end", "missing" if isinstance(error, ToolMissingError) else "broken", str(error))


def _kernels() -> Finding:
    try:
        require_kernel_packages()
        import torch
        import triton
    except InputError as error:
        return Finding("kernels", "missing", str(error))
    except (ImportError, OSError) as error:
        return Finding("kernels", "broken", f"{error} (install torch and triton again)")
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        return Finding("kernels", "missing", f"{versions}: this torch is for CPUs only (install a CUDA or ROCm build)")
    if not torch.cuda.is_available():
        return Finding("kernels", "missing", f"{versions}: torch sees no GPU (check the driver and *_VISIBLE_DEVICES)")
    return Finding("kernels", "ok", f"{versions}, on {torch.cuda.get_device_name()}")


def _command(name: str, marked: bool) -> Finding:
    try:
        return Finding(f"{name} command", "ok", f"uses {choose_backend(marked=marked).name}")
    except CaptureError:
        return _cannot(name, "a working back end" if marked else "the GPU vendor's back end, or --marked")


def _cannot(command: str, need: str) -> Finding:
    return Finding(f"{command} command", "missing", f"needs {need}")
