"""What AMD's formats share: how they name operations, and how rocprofv3 links records to the host."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..arrays import Array, map_repeated
from ..launches import ENCLOSING_RANGE
from ..model import Calls, Category, Ranges
from .builder import TraceBuilder

_DESCRIPTOR_SUFFIX = re.compile(r"(\.kd| \[clone \.kd\]| \(\.kd\))$")
_CONTROL_CALL = re.compile(r"roctx(Profiler(Pause|Resume)|Name\w+|GetThreadId)$")
_MEMSET_OPERATION = re.compile(r"Fill(Buffer|Image)")
_COPY_OPERATION = re.compile(r"Copy(Host|Device|Buffer|Image)|async-copy")
_OTHER_OPERATION = re.compile(
    r"(Unknown command type|Marker|InternalMarker|Barrier|<barrier packet>|Stream(Wait|Write))$"
)


def unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] == '"' else name


def kernel_name(name: str) -> str:
    return _DESCRIPTOR_SUFFIX.sub("", unquoted(name))


def kernel_name_ids(builder: TraceBuilder, names: Iterable[str]) -> Array:
    return map_repeated(lambda name: builder.name_id(kernel_name(name)), names, np.int32)


def operation_categories(operations: Iterable[str]) -> Array:
    """The `Category` of each of roctracer's operations, or -1 for those that are not work, such as barriers."""
    patterns = ((_MEMSET_OPERATION, Category.MEMSET), (_COPY_OPERATION, Category.MEMCPY), (_OTHER_OPERATION, -1))

    def category_of(name: str) -> int:
        return next((category for pattern, category in patterns if pattern.match(unquoted(name))), Category.KERNEL)

    return map_repeated(category_of, operations, np.int8)


def add_markers(builder: TraceBuilder, texts: Iterable[str], **columns: Any) -> None:
    """Add rocprofv3's ROCTx ranges, given `process`, `thread`, `start`, `end` and `correlation`, but not its marks.

    Where HIP calls were not traced, a record carries the id of its enclosing range, which then stands in for the call.
    """
    texts = list(texts)
    columns = {key: np.broadcast_to(value, len(texts)) for key, value in columns.items()}
    is_range = (columns["end"] != columns["start"]) & ~map_repeated(_CONTROL_CALL.match, texts, bool)
    columns = {key: column[is_range] for key, column in columns.items()}
    correlation, end = columns.pop("correlation"), columns.pop("end")
    builder.add(Ranges, name=builder.name_ids(texts)[is_range], end=end, **columns)
    builder.add(Calls, name=builder.name_id(ENCLOSING_RANGE), correlation=correlation, **columns)
