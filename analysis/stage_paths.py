"""Stage paths as small integers, so that millions of records can carry one each."""

from collections.abc import Callable

import numpy as np

from .arrays import Array, pair_codes
from .rules import StagePath

ROOT = 0  # the empty path
UNATTRIBUTED = "unattributed"


class StagePaths:
    def __init__(self) -> None:
        self.paths: list[StagePath] = [()]
        self.parents = [ROOT]
        self._ids: dict[StagePath, int] = {(): ROOT}

    def id(self, path: StagePath) -> int:
        if path not in self._ids:
            self.parents.append(self.id(path[:-1]))
            self._ids[path] = len(self.paths)
            self.paths.append(path)
        return self._ids[path]

    def nest(self, outer: Array, inner: Array) -> Array:
        """Each outer path followed by its inner one."""
        return self._combine(outer, inner, lambda first, second: first + second)

    def splice(self, outer: Array, inner: Array) -> Array:
        """Like `nest`, but where the inner path begins with the end of the outer one, that part is not repeated."""
        return self._combine(outer, inner, _spliced)

    def _combine(self, outer: Array, inner: Array, join: Callable[[StagePath, StagePath], StagePath]) -> Array:
        if not inner.any():
            return outer
        firsts, seconds, codes = pair_codes(outer, inner)
        pairs = zip(firsts.tolist(), seconds.tolist(), strict=True)
        return np.array([self.id(join(self.paths[first], self.paths[second])) for first, second in pairs])[codes]


def _spliced(outer: StagePath, inner: StagePath) -> StagePath:
    shared = next((count for count in range(min(len(outer), len(inner)), 0, -1) if outer[-count:] == inner[:count]), 0)
    return outer + inner[shared:]
