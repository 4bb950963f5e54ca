"""Which kernel serves a shape, with what tiles and in how many splits of the keys. Nothing is autotuned."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

from profile_run.kernels.card import Card
from profile_run.kernels.ragged import cdiv

Job = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Tiles:
    kernel: Literal["portable", "prefill", "decode"]  # the last two are Hopper's
    rows: int  # (token, head) pairs in a program
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int = 1
    waves_per_eu: int | None = None  # AMD only


# Keyed by architecture and job; "wide" is for heads over 128, and a missing FP8 row falls back on the 16-bit one.
# Hopper's rows were timed on an H200 or H100, except "decode-wide", which is what fits in shared memory.
# The gfx950 rows are the values that AITER publishes, and have not been run here.
TABLE = {
    ("hopper", "prefill"): Tiles("prefill", 192, 128, 4, 2),
    ("hopper", "prefill-fp8"): Tiles("prefill", 192, 128, 4, 3),
    ("hopper", "prefill-wide"): Tiles("prefill", 128, 64, 4, 2),
    ("hopper", "prefill-wide-fp8"): Tiles("prefill", 128, 64, 4, 3),
    ("hopper", "decode"): Tiles("decode", 16, 64, 4, 3, 2),
    ("hopper", "decode-fp8"): Tiles("decode", 16, 128, 4, 3, 2),
    ("hopper", "decode-wide"): Tiles("decode", 16, 64, 4, 3),
    ("sm_90", "prefill"): Tiles("portable", 128, 128, 8, 3),
    ("gfx950", "prefill"): Tiles("portable", 128, 64, 4, 1, waves_per_eu=2),
    ("gfx950", "prefill-fp8"): Tiles("portable", 256, 128, 8, 2, waves_per_eu=0),
    ("gfx950", "decode"): Tiles("portable", 16, 64, 2, 3, 4, waves_per_eu=2),
    ("any", "prefill"): Tiles("portable", 128, 64, 8, 2),
    ("any", "prefill-wide"): Tiles("portable", 64, 32, 8, 2),
    ("any", "decode"): Tiles("portable", 16, 64, 4, 3, 4),
    ("any", "decode-wide"): Tiles("portable", 16, 32, 4, 2, 4),
}

# A merge costs about 3 µs. Splitting saves less than that up to these lengths: with few programs, and with about one
# for each multiprocessor.
MAX_SINGLE_LAUNCH_KEYS = 512
_MAX_SINGLE_LAUNCH_KEYS_WHEN_FULL = 2048
_MAX_KEYS_PER_SPLIT = 8192  # in decode: longer runs leave the card idle behind the longest request of a ragged batch
_MAX_SPLITS = 64
_MAX_HOPPER_DECODE_SPLITS = 128
_MAX_WAVES = 8
_MIN_WAVES = 4


def choose_tiles(card: Card, job: Job, head_dim: int, *, fp8: bool, gluon: bool) -> Tiles:
    """`gluon` says that the call suits the Hopper kernels."""
    name = f"{job}-wide" if head_dim > 128 else job
    names = [f"{name}-fp8", name] if fp8 else [name]
    keys = product(["hopper"] if gluon else [card.arch, "any"], names)
    return next(TABLE[key] for key in keys if key in TABLE)


def choose_splits(card: Card, tiles: Tiles, programs: int, max_keys: int, *, single_launch: bool = True) -> int:
    """Enough splits to fill the card, each of at least two tiles. One split needs no merge, so it is one launch."""
    full = programs >= 0.9 * card.multiprocessors
    if single_launch and max_keys <= (_MAX_SINGLE_LAUNCH_KEYS_WHEN_FULL if full else MAX_SINGLE_LAUNCH_KEYS):
        return 1
    wave = tiles.programs_per_multiprocessor * card.multiprocessors
    splits = max(wave // programs, 1)
    if tiles.rows == 16:
        splits *= cdiv(max_keys, splits * _MAX_KEYS_PER_SPLIT)  # a multiple, so that the last wave is full too
        # A graph is captured at the longest context, and its short requests pay for every empty split.
        splits = min(splits, cdiv(_MAX_WAVES * wave, programs))
    most = _MAX_HOPPER_DECODE_SPLITS if tiles.kernel == "decode" else _MAX_SPLITS
    return max(min(splits, max_keys // (2 * tiles.keys), most), 1)


def choose_heads_per_program(card: Card, tiles: Tiles, prompt_rows: int, num_kv_heads: int) -> int:
    """For Hopper's prefill, whose programs take microseconds to start: as many as still leave a few waves.

    `prompt_rows` is 0 unless the batch is one whole prompt. Only then do the programs come longest first and end in
    short ones, so that making them all longer leaves no multiprocessor idle.
    """
    most = cdiv(prompt_rows, tiles.rows) * num_kv_heads // (_MIN_WAVES * card.multiprocessors)
    return max(heads for heads in range(1, num_kv_heads + 1) if num_kv_heads % heads == 0 and heads <= max(most, 1))
