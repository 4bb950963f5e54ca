"""Column tables and the few grouping operations that the analysis is built from.

These work on plain numpy arrays: importing pandas takes longer than analysing a quarter of a million kernels.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Columns:
    """A table whose fields are arrays of one length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Array | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})


class Numbering(dict[Any, int]):
    """Looking a key up gives it the next number, if it has none."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = number = len(self)
        return number

    def of(self, keys: Iterable[Hashable]) -> Array:
        return np.fromiter(map(self.__getitem__, keys), np.int32)


def map_repeated(function: Callable[[Any], Any], values: Iterable[Hashable], dtype: type) -> Array:
    """`function` of each value, called once per distinct value."""
    return np.fromiter(map(cache(function), values), dtype)


def from_arrow(*chunks: Any) -> Array:
    """Arrow's integers, without nulls, as int64. Its own `to_numpy` imports pandas."""
    return np.concatenate([np.zeros(0, np.int64), *map(np.from_dlpack, filter(len, chunks))])


def run_starts(keys: Array) -> Array:
    """Where each run of equal keys begins."""
    begins = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:])
    return np.flatnonzero(begins)


def run_lengths(starts: Array, total: int) -> Array:
    return np.diff(starts, append=total)


def dense_codes(keys: Array) -> tuple[Array, Array]:
    """The distinct integer keys in order, and each key's place among them. Sorts only as a last resort."""
    if len(keys) == 0:
        return keys, np.zeros(0, np.intp)
    lowest, highest = int(keys.min()), int(keys.max())
    if lowest == highest:
        return keys[:1].copy(), np.zeros(len(keys), np.intp)
    if highest - lowest <= 4 * len(keys):
        offsets = np.subtract(keys, lowest, dtype=np.intp)
        present = np.zeros(highest - lowest + 1, bool)
        present[offsets] = True
        return np.flatnonzero(present) + lowest, (np.cumsum(present) - 1)[offsets]
    starts = run_starts(keys)
    distinct, codes = np.unique(keys[starts], return_inverse=True)
    return distinct, np.repeat(codes, run_lengths(starts, len(keys)))


def pair_codes(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """`dense_codes` for pairs of small non-negative integers: both halves of the distinct pairs, then the codes."""
    base = int(second.max(initial=0)) + 1
    keys = np.multiply(first, base, dtype=np.int64)
    keys += second
    distinct, codes = dense_codes(keys)
    return distinct // base, distinct % base, codes


def sum_by(codes: Array, values: Array, count: int) -> Array:
    """Exact sums of integers by code. `np.bincount` would add them as floats."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, codes, values.astype(np.int64, copy=False))
    return sums


def min_by(codes: Array, values: Array, count: int) -> Array:
    lowest = np.full(count, np.iinfo(np.int64).max)
    np.minimum.at(lowest, codes, values)
    return lowest


def groups(keys: Array) -> Iterator[tuple[int, Array | slice]]:
    """Each distinct key with the positions that hold it, in their original order."""
    if len(keys) and keys.min() == keys.max():
        yield int(keys[0]), slice(None)
    elif len(keys):
        order = np.argsort(keys, kind="stable")
        for positions in np.split(order, run_starts(keys[order])[1:]):
            yield int(keys[positions[0]]), positions


def sort_order(major: Array, minor: Array, *tie_breakers: Array) -> Array:
    """The order by `major`, `minor` and then the tie breakers. Much faster than `np.lexsort` on nearly sorted rows."""
    order = np.argsort(minor, kind="stable")
    if len(major) and major.min() != major.max():
        order = order[np.argsort(major[order], kind="stable")]
    if tie_breakers:
        ordered = minor[order]
        ties = np.flatnonzero(ordered[1:] == ordered[:-1])
        places = np.union1d(ties, ties + 1)
        rows = order[places]
        order[places] = rows[np.lexsort([key[rows] for key in reversed((major, minor, *tie_breakers))])]
    return order


def previous_reach(group: Array, start: Array, end: Array) -> Array:
    """For intervals sorted by group and start: the latest end among the earlier intervals of the same group.

    The first of a group gets its own start. So `[max(start, reach), end)` are the disjoint pieces of the group's
    union, and `[reach, start)` are the gaps in it.
    """
    if len(group) == 0:
        return start
    firsts = run_starts(group)
    # Lay the groups end to end on one time line, so that a single running maximum serves them all.
    spans = np.maximum.reduceat(end, firsts) - start[firsts]
    shift = np.repeat(np.cumsum(spans) - spans - start[firsts], run_lengths(firsts, len(group)))
    reach = np.empty_like(end)
    np.maximum.accumulate((end + shift)[:-1], out=reach[1:])
    reach -= shift
    reach[firsts] = start[firsts]
    return reach
