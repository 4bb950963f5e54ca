"""A *recipe* is what an operator's body asked for on stand-in tensors: results, scratch and steps to run."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton

from profile_run.kernels.card import Card, card_of
from profile_run.kernels.forms import Form, assemble, stand_in
from profile_run.kernels.ragged import cdiv
from profile_run.kernels.steps import Deferred, Launch, Memory, Place, Step, compile_together, in_stage

_SCRATCH_ALIGNMENT = 512  # as PyTorch's allocator gives
being_written: ContextVar["Recipe"] = ContextVar("recipe")


def launch(kernel: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> None:
    """An operator's `kernel[grid](*arguments, **options)`.

    A grid with a 0 in it only compiles the kernel. Launch that way what other sizes would need, so that no later
    call stalls in the compiler.
    """
    if isinstance(kernel, triton.JITFunction):
        being_written.get().add(Launch(kernel, grid, arguments, options))
    elif 0 not in grid:
        defer(functools.partial(kernel[grid], **options), *arguments)  # Triton's interpreter


def defer(function: Callable[..., object], *arguments: Any) -> None:
    """An operator's `function(*arguments)`, for work that is not a plain launch. Its result is dropped.

    It costs the host several microseconds more for each tensor.
    """
    being_written.get().add(Deferred(function, arguments))


@contextmanager
def substage(name: str) -> Iterator[None]:
    """An operator's `with stage(name)`."""
    recipe = being_written.get()
    outer, recipe.steps = recipe.steps, []
    yield
    outer.append(in_stage(name, recipe.steps))
    recipe.steps = outer


def target_card() -> Card:
    """The card that the operator is called for."""
    return card_of(being_written.get().device)


def check_device(name: str, device: torch.device) -> None:
    """It must be the one that Triton launches on."""
    if device.type == "cuda":
        if device.index != torch.cuda.current_device():
            raise ValueError(f"{name}: expected the current device, cuda:{torch.cuda.current_device()}, got {device}")
    elif device.type != "cpu" or not triton.knobs.runtime.interpret:
        raise ValueError(f"{name}: expected a tensor on a GPU, got one on {device}")


class Recipe:
    device: torch.device

    def __init__(self, name: str, body: Callable[..., Any], arguments: dict[str, Form]) -> None:
        self.steps: list[Step] = []
        self._leaves: list[Launch | Deferred] = []
        self._buffers: dict[torch.UntypedStorage, tuple[int, torch.Tensor]] = {}  # arguments and results, numbered
        self._scratch_offsets: dict[torch.UntypedStorage, int] = {}
        self._scratch_bytes = 0
        stand_ins = {key: stand_in(key, form, self._take_argument) for key, form in arguments.items()}
        token = being_written.set(self)
        try:
            returned = body(**stand_ins)
        finally:
            being_written.reset(token)

        self._kind = type(returned) if isinstance(returned, tuple) else None
        self._results = []
        for result in results_of(returned):
            assert result.untyped_storage() not in self._buffers and not result.storage_offset(), "not a new tensor"
            self._buffers[result.untyped_storage()] = len(self._buffers), result
            self._results.append((result.shape, result.stride(), result.dtype))
        launches = [leaf for leaf in self._leaves if isinstance(leaf, Launch)]
        compile_together(launches)
        for leaf in self._leaves:
            leaf.bind(self._locate)
        self._stream_of = triton.runtime.driver.active.get_current_stream if launches else lambda index: None
        self._run = in_stage(name, self.steps)

    def add(self, leaf: Launch | Deferred) -> None:
        self._leaves.append(leaf)
        self.steps.append(leaf)

    def _take_argument(self, name: str, tensor: torch.Tensor, device: torch.device) -> None:
        if not self._buffers:
            check_device(name, device)
            self.device, self._first_name = device, name
        elif device != self.device:
            raise ValueError(f"{name}: expected device {self.device}, got {device}")
        self._buffers[tensor.untyped_storage()] = len(self._buffers), tensor

    def _locate(self, tensor: torch.Tensor) -> Place:
        """Memory that is neither an argument nor a result is scratch, and all of that is one allocation."""
        assert tensor.is_meta, "an operator's tensors come from its arguments, or are made on their device"
        storage, offset = tensor.untyped_storage(), _first_byte(tensor)
        if not storage.nbytes():
            return Place(0, 0)
        if storage in self._buffers:
            number, buffer = self._buffers[storage]
            offset -= _first_byte(buffer)
            alike = (tensor.shape, tensor.stride(), tensor.dtype) == (buffer.shape, buffer.stride(), buffer.dtype)
            return Place(number, offset, alike and not offset)
        if storage not in self._scratch_offsets:
            self._scratch_offsets[storage] = self._scratch_bytes
            self._scratch_bytes += cdiv(storage.nbytes(), _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return Place(len(self._buffers), self._scratch_offsets[storage] + offset)

    def call(self, tensors: list[torch.Tensor]) -> Any:
        """Run on the tensors that `describe` found, and return what the body would."""
        device = self.device
        results = [torch.empty_strided(shape, strides, dtype=t, device=device) for shape, strides, t in self._results]
        self.run(tensors + results)
        return assemble(self._kind, results) if self._kind else results[0] if results else None

    def run(self, buffers: list[torch.Tensor]) -> None:
        """`buffers` holds the arguments' tensors and then the results."""
        device = self.device
        if device.index is not None and device.index != torch.cuda.current_device():
            check_device(self._first_name, device)
        if self._scratch_bytes:
            buffers.append(torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device))
        self._run(Memory(buffers, [buffer.data_ptr() for buffer in buffers], self._stream_of(device.index)))


def _first_byte(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def results_of(returned: Any) -> list[torch.Tensor]:
    return [] if returned is None else list(returned) if isinstance(returned, tuple) else [returned]
