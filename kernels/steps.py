"""The steps of a recipe, and how each finds its tensors again in another call's memory."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton

from profile_run.kernels.stage import stage


class Place(NamedTuple):
    buffer: int  # among a call's
    offset: int  # in bytes, from that buffer's first element
    whole: bool = False  # the tensor is the buffer itself, with its shape, strides and dtype


Locate = Callable[[torch.Tensor], Place]


class Memory(NamedTuple):
    """One call's buffers: its tensor arguments, its results and its scratch."""

    buffers: list[torch.Tensor]
    addresses: list[int]
    stream: int | None


Step = Callable[[Memory], None]


def _has_tensors(value: Any) -> bool:
    return isinstance(value, tuple) and any(isinstance(each, torch.Tensor) or _has_tensors(each) for each in value)


def _view(buffer: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    if not like.numel():
        return buffer.new_empty(like.shape, dtype=like.dtype)
    first = (buffer.storage_offset() * buffer.itemsize + offset) // like.itemsize
    typed = buffer if buffer.dtype == like.dtype else buffer.view(like.dtype)
    return typed.as_strided(like.shape, like.stride(), first)


class Arguments:
    """A tuple that holds stand-in tensors at any depth."""

    def __init__(self, values: tuple[Any, ...], locate: Locate) -> None:
        self._values = list(values)
        self._make = getattr(values, "_make", tuple)
        self._tensors = [(i, *locate(value)) for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
        self._nested = [(i, Arguments(value, locate)) for i, value in enumerate(values) if _has_tensors(value)]

    def with_addresses(self, addresses: list[int]) -> tuple[Any, ...]:
        values = self._values.copy()
        for index, buffer, offset, _ in self._tensors:
            values[index] = addresses[buffer] + offset
        for index, nested in self._nested:
            values[index] = nested.with_addresses(addresses)
        return tuple(values)

    def with_tensors(self, buffers: list[torch.Tensor]) -> tuple[Any, ...]:
        values = self._values.copy()
        for index, buffer, offset, whole in self._tensors:
            values[index] = buffers[buffer] if whole else _view(buffers[buffer], offset, values[index])
        for index, nested in self._nested:
            values[index] = nested.with_tensors(buffers)
        return self._make(values)


class Deferred:
    """Any function, called with real tensors."""

    def __init__(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.function, self._stand_ins = function, arguments

    def bind(self, locate: Locate) -> None:
        self.arguments = Arguments(self._stand_ins, locate)

    def __call__(self, memory: Memory) -> None:
        self.function(*self.arguments.with_tensors(memory.buffers))


class Launch:
    """A compiled Triton kernel, called with bare addresses: that spares most of the cost of `kernel[grid](...)`."""

    def __init__(self, kernel: Any, grid: Sequence[int], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.kernel, self.grid, self.options = kernel, (*grid, 1, 1)[:3], options
        rest = kernel.params[len(arguments) :]
        self._stand_ins = (*arguments, *(options.pop(each.name, each.default) for each in rest))

    def start_compiling(self) -> None:
        self._compiled = self.kernel.warmup(*self._stand_ins, grid=self.grid, **self.options)

    def bind(self, locate: Locate) -> None:
        compiled = self._compiled.result() if isinstance(self._compiled, triton.FutureKernel) else self._compiled
        self._run_with_hooks = compiled[self.grid]
        self._run = functools.partial(compiled.run, *self.grid)
        self._handles = compiled.function, compiled.packed_metadata, None, None, None  # the last three are for hooks
        self.arguments = None if 0 in self.grid else Arguments(self._stand_ins, locate)

    def __call__(self, memory: Memory) -> None:
        if not self.arguments:
            return
        values = self.arguments.with_addresses(memory.addresses)
        enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):  # a chain, as Proton's, or one function
            self._run_with_hooks(*values, stream=memory.stream)
        else:
            self._run(memory.stream, *self._handles, *values)


def compile_together(launches: Sequence[Launch]) -> None:
    """Compile those that Triton has not seen, side by side."""

    def compile_all() -> None:
        with ThreadPoolExecutor(len(launches)) as threads, triton.AsyncCompileMode(threads):
            for launch in launches:
                launch.start_compiling()

    if launches:
        # In a context of its own, because Triton leaves the mode on after a failure and refuses to nest it.
        contextvars.Context().run(compile_all)


def in_stage(name: str, steps: list[Step]) -> Step:
    @stage(name)
    def run(memory: Memory) -> None:
        for step in steps:
            step(memory)

    return run
