"""Operators under `torch.compile`: all of them are one custom op, which follows the same recipes as an eager call.

The op takes flat lists, and the name of an *outline* that says how they make up the arguments. Integers travel in
a list of their own, so that a new length needs no new graph.
"""

from collections.abc import Iterator
from typing import Any

import torch

from profile_run.kernels.forms import assemble, describe, members
from profile_run.kernels.operator import recipe_for
from profile_run.kernels.recipe import results_of

_OUTLINES: dict[str, Any] = {}
_READ, _WRITTEN, _INTEGER, _REAL = range(4)


def trace(key: str, names: tuple[str, ...], values: tuple[Any, ...], writes: tuple[str, ...], returned: Any) -> Any:
    """Put one call in the graph. `returned` is what its body allocated."""
    lists: list[list[Any]] = [[], [], [], []]
    outline = tuple([_flatten(value, name in writes, lists) for name, value in zip(names, values, strict=True)])
    read, written, integers, reals = lists
    torch.ops.profile_run.call(_name((key, names, outline)), read, written + results_of(returned), integers, reals)
    return returned


def _flatten(value: Any, written: bool, lists: list[list[Any]]) -> Any:
    if isinstance(value, torch.Tensor):
        place = _WRITTEN if written else _READ
    elif isinstance(value, int | float) and not isinstance(value, bool):
        place = _INTEGER if isinstance(value, int) else _REAL
    else:
        inner = members(value)
        return (None, value) if inner is None else (type(value), *[_flatten(each, written, lists) for each in inner])
    lists[place].append(value)
    return place


def _unflatten(outline: Any, lists: list[Iterator[Any]]) -> Any:
    if type(outline) is int:
        return next(lists[outline])
    kind, *parts = outline
    return parts[0] if kind is None else assemble(kind, [_unflatten(part, lists) for part in parts])


@torch.compiler.assume_constant_result
def _name(outline: Any) -> str:
    """The same in every process, because Inductor's caches on disk are keyed by it."""
    _OUTLINES[repr(outline)] = outline
    return repr(outline)


def _run(name: str, *flat: list[Any]) -> None:
    key, names, outline = _OUTLINES[name]
    lists = [iter(each) for each in flat]
    tensors: list[torch.Tensor] = []
    form = describe(tuple, [_unflatten(part, lists) for part in outline], tensors)
    recipe_for(key, names, form).run([*tensors, *lists[_WRITTEN]])


_library = torch.library.Library("profile_run", "DEF")
_library.define(
    "call(str outline, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] reals) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_library.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("profile_run::call", lambda *arguments: None, lib=_library)
