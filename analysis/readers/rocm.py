"""What AMD's formats share: how they name operations, and how rocprofv3 links records to the host."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..arrays import Array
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
    names = list(names)
    cleaned = {name: kernel_name(name) for name in set(names)}
    return builder.name_ids(cleaned[name] for name in names)


def operation_categories(operations: Iterable[str]) -> Array:
    """The `Category` of each of roctracer's operations, or -1 for those that are not work, such as barriers."""
    operations = list(operations)
    patterns = ((_MEMSET_OPERATION, Category.MEMSET), (_COPY_OPERATION, Category.MEMCPY), (_OTHER_OPERATION, -1))
    categories = {
        name: next((category for pattern, category in patterns if pattern.match(unquoted(name))), Category.KERNEL)
        for name in set(operations)
    }
    return np.array([categories[name] for name in operations], np.int8)


def add_markers(builder: TraceBuilder, texts: Iterable[str], **columns: Any) -> None:
    """Add rocprofv3's ROCTx ranges, given `process`, `thread`, `start`, `end` and `correlation`, but not its marks.

    Where HIP calls were not traced, a record carries the id of its enclosing range, which then stands in for the call.
    """
    texts = list(texts)
    columns = {key: np.broadcast_to(value, len(texts)) for key, value in columns.items()}
    is_range = (columns["end"] != columns["start"]) & np.array([not _CONTROL_CALL.match(text) for text in texts], bool)
    columns = {key: column[is_range] for key, column in columns.items()}
    correlation, end = columns.pop("correlation"), columns.pop("end")
    builder.add(Ranges, name=builder.name_ids(texts)[is_range], end=end, **columns)
    builder.add(Calls, name=builder.name_id(ENCLOSING_RANGE), correlation=correlation, **columns)
