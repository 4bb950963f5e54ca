"""The row and column numbers of a Gluon tile, which has to say how its threads hold it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def copy_indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, VECTOR: gl.constexpr = 8, LANES: gl.constexpr = 8):
    """For global memory: `LANES` threads lie along a row, each with `VECTOR` adjacent elements."""
    return indices(ROWS, COLUMNS, gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]))
