"""Compile, without a GPU, every kernel that a function launches: `python compile_kernels.py ARCH FILE FUNCTION`.

The function calls launchers on tensors of the `meta` device. Prints each kernel's name and its spilled bytes as JSON.
"""

import json
import re
import runpy
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from profile_run.kernels import card, recipe, steps

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx950": GPUTarget("hip", "gfx950", 64)}


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def pretend_to_have(arch):
    """Make launches compile for that card and do nothing. Returns the list that the compiled kernels are added to."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: TARGETS[arch]
        )
    )
    recipe.check_device = lambda name, device: None
    recipe.card_of = lambda device: card.Card(arch, 132 if arch == "sm_90" else 256)
    steps.Deferred.__call__ = lambda self, memory: None  # CUDA builds of torch cannot run `_scaled_mm` on meta tensors
    kernels = []

    def load(kernel):
        if kernel._run is None:
            kernel._run = lambda *arguments: None
            kernels.append(kernel)

    CompiledKernel._init_handles = load
    return kernels


def main(arch, path, function):
    kernels, spills = pretend_to_have(arch), {}
    if rest := runpy.run_path(path)[function]():
        next(rest)
        count = len(kernels)
        list(rest)
        assert len(kernels) == count, f"other sizes compiled {[kernel.name for kernel in kernels[count:]]}"
    for kernel in kernels:
        spills[kernel.name] = max(spills.get(kernel.name, 0), spilled_bytes(kernel))
    print(json.dumps(spills))


if __name__ == "__main__":
    main(*sys.argv[1:])
