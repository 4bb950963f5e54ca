"""The order of repeated runs, such that neither drift over time nor a faster card favours one variant."""

from collections.abc import Callable
from typing import NamedTuple

from profile_run.analysis.errors import InputError

DEFAULT_REPEATS = 4

Progress = Callable[[str], None]  # told of each run as it starts


class Turn(NamedTuple):
    variant: int
    repeat: int
    card: int


def interleave(variants: int, repeats: int, cards: int = 1) -> list[Turn]:
    """Rounds of one run for each variant; every other round is backwards, which cancels a steady drift.

    Cards cross over in a Latin square: a variant moves on to the next card each round. `repeats` is rounded up to a
    multiple of `cards`, so that each variant runs on each card equally often.
    """
    if repeats < 1:
        raise InputError(f"repeats must be at least 1, not {repeats}")
    return [
        Turn(variant, repeat, (variant + repeat) % cards)
        for repeat in range(repeats + -repeats % cards)
        for variant in range(variants)[:: -1 if repeat % 2 else 1]
    ]


def run_name(variant: str, repeat: int) -> str:
    """before, before-2, before-3..."""
    return f"{variant}-{repeat + 1}" if repeat else variant
