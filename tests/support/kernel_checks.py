import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import memcheck
import pytest
import torch

from profile_run.kernels.card import HAS_GLUON
from profile_run.kernels.forms import describe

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
    if memcheck.installed:
        pytest.skip("the profiler cannot attach beside compute-sanitizer")
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type.name == "CUDA" and not e.is_user_annotation]


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_for(arch, function):
    """Compile what a test module's function launches on `meta` tensors; returns each kernel's spilled bytes.

    The function may be a generator: then nothing after its first `yield` may compile a kernel.
    """
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, arch, function.__code__.co_filename, function.__name__]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    if arch == "sm_90" and not HAS_GLUON:
        pytest.skip("the portable kernels compiled; this Triton does not get the Hopper ones")
    return json.loads(result.stdout)


def _outcome(function, arguments):
    """A call's results, and its arguments afterwards, as bytes. It gets copies of the arguments."""
    arguments, tensors = copy.deepcopy(arguments), []
    describe(tuple, [function(**arguments), *arguments.values()], tensors)
    return [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]


def assert_works_as_a_library(function, *calls, compare=torch.equal):
    """Each dictionary of keywords gives the same compiled as eager, and on a GPU also on another stream.

    Calls after the second must not need a new graph, so give the first two different sizes along each axis that varies.
    """
    torch.compiler.reset()
    on_gpu = torch.cuda.is_available()
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")
    for number, arguments in enumerate(calls):
        expected = _outcome(function, arguments)
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            outcomes = [_outcome(compiled, arguments)]
        if on_gpu:
            outcomes.append(_outcome(_on_a_busy_stream(function), arguments))
        for actual in outcomes:
            assert all(compare(*pair) for pair in zip(actual, expected, strict=True)), f"call {number}"


def _on_a_busy_stream(function):
    """Its arguments are zeros until that stream restores them, so a launch on any other stream goes wrong."""

    def run(**arguments):
        tensors = []
        describe(tuple, arguments.values(), tensors)
        saved = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            tensor.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            for tensor, values in zip(tensors, saved, strict=True):
                tensor.copy_(values)
            results = function(**arguments)
        torch.cuda.synchronize()
        return results

    return run
