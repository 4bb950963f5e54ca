"""Bit masks and keys in portable Triton, on int32 or int64 words."""

import triton
import triton.language as tl


@triton.jit
def sort_keys(bits):
    """From the int32 bits of floats, integers that sort as the floats do."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def pack_bits(flags):
    """One word for each row of `flags[rows, at most 64]`, with column `i` as bit `i`."""
    bit = tl.arange(0, flags.shape[1])[None, :].to(tl.int64 if flags.shape[1] > 32 else tl.int32)
    return tl.sum(tl.where(flags, 1 << bit, 0), 1)


@triton.jit
def low_bits(count, dtype: tl.constexpr):
    """Words with the lowest `count` bits set, for any count."""
    shift = tl.minimum(tl.maximum(count, 0), dtype.primitive_bitwidth - 1).to(dtype)
    return tl.where(count >= dtype.primitive_bitwidth, -1, (1 << shift) - 1)


@triton.jit
def _popcount32(count):
    # LLVM knows this sequence and emits one instruction for it.
    count -= (count >> 1) & 0x55555555
    count = (count & 0x33333333) + ((count >> 2) & 0x33333333)
    count = (count + (count >> 4)) & 0x0F0F0F0F
    return ((count * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def popcount(word):
    count = _popcount32(word.to(tl.uint32))
    if word.dtype == tl.int64:
        count += _popcount32((word >> 32).to(tl.uint32))
    return count


@triton.jit
def lowest_bit(word):
    """The index of each word's lowest set bit, read from a float's exponent; negative where no bit is set."""
    power = (word & -word).to(tl.float32)
    return ((power.to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@triton.jit
def keep_lowest(word, count):
    """Each word with only its lowest `count` set bits. Free unless some word has more than that."""
    rest = tl.where(popcount(word) > count, word, 0)
    for i in range(tl.max(tl.where(rest != 0, count, 0))):
        rest = tl.where(i < count, rest & (rest - 1), rest)
    return word ^ rest


@triton.jit
def _swap_squares(words, row, SIDE: tl.constexpr):
    LEFT: tl.constexpr = 0xFFFFFFFF // ((1 << SIDE) + 1)  # 0x0000FFFF, 0x00FF00FF and so on
    partner = tl.gather(words, row ^ SIDE, 0)
    upper = (words & LEFT) | ((partner & LEFT) << SIDE)
    lower = (words & (LEFT << SIDE)) | ((partner >> SIDE) & LEFT)
    return tl.where((row & SIDE) == 0, upper, lower)


@triton.jit
def transpose_bits(words):
    """Transpose 32 int32 words as a bit matrix, by swapping ever smaller squares across the diagonal."""
    row = tl.arange(0, 32)
    words = words.to(tl.uint32)
    for level in tl.static_range(5):
        words = _swap_squares(words, row, 16 >> level)
    return words.to(tl.int32)
