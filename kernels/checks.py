"""Argument checks for launchers. Each raises `ValueError` with what was expected and what came."""

from collections.abc import Sequence

import torch

INT32 = (torch.int32,)
FLOAT32 = (torch.float32,)
BF16 = (torch.bfloat16,)


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    *,
    dense_axes: int = 0,
) -> None:
    """Check one argument. A string in `shape` names an axis of any size. `@operator` checks the devices of its own.

    The last `dense_axes` axes must be contiguous. Launchers never copy an argument to mend its layout, because the
    hidden copy would distort a profile.
    """
    actual = tensor.shape
    if len(actual) != len(shape) or any(
        not isinstance(size, str) and size != given for size, given in zip(shape, actual, strict=True)
    ):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(actual)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name}: expected device {device}, got {tensor.device}")
    if dense_axes and not tensor.is_contiguous():
        dense_stride = 1
        for axis in range(-1, -dense_axes - 1, -1):
            if actual[axis] > 1 and tensor.stride(axis) != dense_stride:
                expected = f"stride {dense_stride} on axis {len(actual) + axis}"
                raise ValueError(f"{name}: expected {expected}, got strides {tensor.stride()}")
            dense_stride *= actual[axis]


def is_aligned(tensor: torch.Tensor, outer_axes: int = 1) -> bool:
    """Whether Triton can tell that each step along the outer axes lands on 16 bytes, as Hopper's copies need."""
    bits = tensor.data_ptr()
    for stride in tensor.stride()[:outer_axes]:
        bits |= stride
    return bits % 16 == 0


def check_range(name: str, value: int, low: int, high: int = 2**31 - 1) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name}: expected {low} to {high}, got {value}")
