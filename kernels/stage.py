"""The stage marker: one named range that whichever profiler is attached can see."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import nvtx
import torch
from torch.autograd import profiler as torch_profiler
from torch.compiler import is_dynamo_compiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

if torch.version.hip:
    # PyTorch's ROCm builds route these two calls to ROCTx, which cannot say whether a tool is listening.
    _tool_attached = True
    _push, _pop = torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
else:
    # Nsight Systems attaches when the process starts, so asking once is enough.
    _tool_attached = isinstance(nvtx.get_domain(), nvtx.Domain)
    _push, _pop = nvtx.push_range, nvtx.pop_range


class stage:
    """Name the GPU work launched inside: `with stage("selector"):`, or `@stage("selector")` on a function.

    Emits an NVTX range (ROCTx on ROCm), and a `record_function` range while the PyTorch profiler runs. Stages nest.
    A decorated function may recurse and run on several threads; a `with` block takes a `stage(...)` of its own.
    `torch.compile` leaves out the stages of the code that it traces, except those of our kernels.
    """

    __slots__ = ("_record", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self._record: torch_profiler.record_function | None = None

    def __enter__(self) -> None:
        if is_dynamo_compiling():
            return
        if _tool_attached:
            _push(self.name)
        if torch_profiler._is_profiler_enabled:
            self._record = torch_profiler.record_function(self.name)
            self._record.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if is_dynamo_compiling():
            return
        if self._record is not None:
            self._record.__exit__(None, None, None)
            self._record = None
        if _tool_attached:
            _pop()

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = self.name

        @functools.wraps(function)
        def staged(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if is_dynamo_compiling() or not (_tool_attached or torch_profiler._is_profiler_enabled):
                return function(*args, **kwargs)
            with stage(name):
                return function(*args, **kwargs)

        return staged


def stage_modules(model: torch.nn.Module) -> Callable[[], None]:
    """Make every submodule's forward pass a stage, and return the function that undoes it.

    A stage takes the name that the parent gives its module. The items of a list are `layers_0`, `layers_1` and so
    on, which a report folds into `layers_*`.
    """
    undo: list[Callable[[], None]] = []
    for path, module in model.named_modules():
        if not path:
            continue
        *parents, name = path.split(".")
        if name.isdigit():
            name = f"{parents[-1] if parents else 'layer'}_{name}"
        patched = module.__dict__.get("forward")
        undo.append(
            functools.partial(setattr, module, "forward", patched)
            if patched
            else functools.partial(delattr, module, "forward")
        )
        module.forward = stage(name)(module.forward)

    def remove() -> None:
        while undo:
            undo.pop()()

    return remove
