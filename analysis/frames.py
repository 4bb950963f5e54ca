"""The one place that imports pandas, and only when a DataFrame is asked for: the command line never needs it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas


def frame(data: list[dict[str, Any]] | dict[str, Any], columns: Sequence[str] | None = None) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(data, columns=columns)
