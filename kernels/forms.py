"""The *form* of a call's arguments: everything about them except where the tensors lie and what they hold.

A form is hashable. A tuple, list or dataclass becomes a tuple of its type and its members' forms, a tensor becomes
`(torch.Tensor, shape, strides, dtype, device, misalignment)`, and any other value stands for itself.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

Form = tuple[Any, ...]
ALIGNMENT = 16  # bytes; Triton compiles another kernel for a pointer that is not a multiple of it
_PLAIN = frozenset((int, float, bool, str, type(None)))


def members(value: Any) -> Iterable[Any] | None:
    """What a tuple, list or dataclass holds; None for anything else."""
    if isinstance(value, (tuple, list)):
        return value
    fields = getattr(type(value), "__dataclass_fields__", None)
    return None if fields is None else [getattr(value, name) for name in fields]


def assemble(kind: Any, values: list[Any]) -> Any:
    """The inverse of `members`."""
    return kind(values) if issubclass(kind, tuple | list) and not hasattr(kind, "_fields") else kind(*values)


def describe(kind: type, values: Iterable[Any], tensors: list[Tensor]) -> Form:
    """The form of a container. Its tensors are appended to `tensors`."""
    form: list[Any] = [kind]
    for value in values:
        if type(value) in _PLAIN:
            form.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            form.append((Tensor, value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT))
        else:
            inner = members(value)
            form.append(value if inner is None else describe(type(value), inner, tensors))
    return tuple(form)


def stand_in(name: str, form: Any, found: Callable[[str, Tensor, torch.device], None]) -> Any:
    """A value of that form on the `meta` device. `found` is told of each tensor, in the order of `describe`."""
    if type(form) is not tuple:
        return form
    kind, *parts = form
    if kind is Tensor:
        shape, strides, dtype, device, misalignment = parts
        offset = misalignment // dtype.itemsize
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if offset:
            size = offset + tensor.untyped_storage().nbytes() // dtype.itemsize
            tensor = tensor.new_empty(size).as_strided(shape, strides, offset)
        found(name, tensor, device)
        return tensor
    fields = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", None) or range(len(parts))
    return assemble(kind, [stand_in(f"{name}.{field}", part, found) for field, part in zip(fields, parts, strict=True)])
