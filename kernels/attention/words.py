"""Narrow floats as 32-bit words, for Gluon loops.

A tensor that a loop carries takes a register for each element, however narrow, and is repacked on every pass.
Carried as words it stays packed, and these two functions cost no instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def pack_words(halves):
    low, high = gl.split(halves.reshape(halves.shape[0], halves.shape[1] // 2, 2))
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack_words(words, dtype: gl.constexpr):
    parts = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))
    if dtype.is_fp8():
        parts = gl.join(parts.to(gl.int8), (parts >> 8).to(gl.int8))
    return parts.to(dtype, bitcast=True).reshape(words.shape[0], parts.numel // words.shape[0])
