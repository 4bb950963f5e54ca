"""Give Triton's interpreter the GPU's arithmetic for narrow floats.

It multiplies BF16 matrices as integers, truncates where the GPU rounds, and knows neither FP8's NaN nor saturation.
"""

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def widen(handle):
    dtype = handle.dtype.scalar
    if dtype not in NARROW:
        return handle.data.astype(np.float32)
    return torch.from_numpy(handle.data.copy()).view(NARROW[dtype][0]).float().numpy()


def convert(handle, dtype):
    values = widen(handle)
    if dtype not in NARROW:
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    if dtype == tl.float8e4nv:
        values = values.clip(-448, 448)
    narrow, storage = NARROW[dtype]
    return interpreter.TensorHandle(torch.from_numpy(values).to(narrow).view(storage).numpy(), dtype)


def as_mask(handle):
    return interpreter.TensorHandle(handle.data.astype(bool, copy=False), tl.int1)


def install():
    builder = interpreter.InterpreterBuilder
    plain_cast = builder.cast_impl

    def cast(self, handle, dtype, rounding=None):
        if handle.dtype.scalar in NARROW or dtype.scalar in NARROW:
            return convert(handle, dtype.scalar)
        return plain_cast(self, handle, dtype)

    def dot(self, first, second, addend, *precision):
        return interpreter.TensorHandle(widen(first) @ widen(second) + addend.data, addend.dtype.scalar)

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot = dot

    # A comparison of scalars keeps their type when it is broadcast, and Triton 3.9 takes only booleans as a mask.
    load, store = builder.create_masked_load, builder.create_masked_store
    builder.create_masked_load = lambda self, pointers, mask, *rest: load(self, pointers, as_mask(mask), *rest)
    builder.create_masked_store = lambda self, to, value, mask, *rest: store(self, to, value, as_mask(mask), *rest)

    # `constant & tensor` gives a constexpr that holds a tensor, which Triton 3.9 no longer unwraps.
    to_tensor = TritonSemantic.to_tensor
    TritonSemantic.to_tensor = lambda self, value, *rest, **options: to_tensor(
        self, value.value if isinstance(value, tl.constexpr) else value, *rest, **options
    )

    # Scalars are arrays of one element, which NumPy 2.4 no longer converts to a loop bound.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index
