import json
import os
import subprocess
import sys
from pathlib import Path

import torch

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def relative_error(actual, expected):
    """Relative L2 error. NaN anywhere gives NaN, which passes no bound."""
    expected = expected.double()
    return float((actual.double() - expected).norm() / expected.norm())


def captured(function):
    """The function's CUDA graph and the outputs that each replay overwrites. Capture fails on any host sync."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function()
    return graph, outputs


def gpu_work(function):
    """The names of the kernels and copies that the function launches."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type.name == "CUDA" and not e.is_user_annotation]


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_for(arch, function):
    """Compile what a test module's function launches on `meta` tensors; returns each kernel's spilled bytes."""
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, arch, function.__code__.co_filename, function.__name__]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)
