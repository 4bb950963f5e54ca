"""What all readers share: collecting columns into a `Trace`, and leaving out events with impossible times."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from ..arrays import Array, Columns, Numbering, dense_codes, groups
from ..model import Calls, GraphNodes, Ranges, Records, Trace
from ..wording import counted

DAY_NS = 86_400 * 10**9
LONGEST_RECORD_NS = DAY_NS
LONGEST_TRACE_NS = 30 * DAY_NS

_NARROW_COLUMNS = {"category": np.int8, "name": np.int32, "domain": np.int32, "device": np.int32}
Table = TypeVar("Table", bound=Columns)


class TraceBuilder:
    """A reader adds rows in any order, with the format's own process and thread ids, and then calls `finish`."""

    def __init__(self, format: str) -> None:
        self.metadata: dict[str, Any] = {"format": format}
        self.warnings: list[str] = []
        self._name_ids = Numbering({"": 0})
        self._parts: dict[type, list[dict[str, Any]]] = {Records: [], Calls: [], Ranges: [], GraphNodes: []}

    def name_id(self, text: str) -> int:
        return self._name_ids[text]

    def name_ids(self, texts: Iterable[str]) -> Array:
        return self._name_ids.of(texts)

    def add(self, table: type[Columns], **columns: Any) -> None:
        """Add rows. A single number stands for a whole column, and a column that is not given is 0."""
        self._parts[table].append(columns)

    def set_gpus(self, names: Iterable[str]) -> None:
        if gpus := ", ".join(sorted({name for name in names if name})):
            self.metadata["gpu"] = gpus

    def finish(self, process_label: Callable[[int], str] = "process {}".format) -> Trace:
        records, calls, ranges, nodes = map(self._joined, (Records, Calls, Ranges, GraphNodes))
        process_ids = _renumber("process", records, calls, ranges, nodes)
        _renumber("thread", calls, ranges, nodes)
        if len(process_ids) > 1:  # equal thread ids in two processes are two threads
            for columns in (calls, ranges, nodes):
                columns["thread"] = columns["thread"].astype(np.int64) * len(process_ids) + columns["process"]
            _renumber("thread", calls, ranges, nodes)
        return Trace(
            records=self._without(Records(**records), _impossible_records(records), "GPU record"),
            calls=Calls(**calls),
            ranges=self._without(Ranges(**ranges), ranges["end"] < ranges["start"], "range"),
            graph_nodes=GraphNodes(**nodes),
            names=list(self._name_ids),
            processes=list(map(process_label, process_ids.tolist())),
            metadata=self.metadata,
            warnings=self.warnings,
        )

    def _joined(self, table: type[Columns]) -> dict[str, Array]:
        parts = self._parts[table]
        lengths = [len(part["start"]) for part in parts]
        columns = {}
        for field in fields(table):
            column = columns[field.name] = np.zeros(sum(lengths), _NARROW_COLUMNS.get(field.name, np.int64))
            position = 0
            for part, length in zip(parts, lengths, strict=True):
                if field.name in part:  # untouched zeros cost no memory; popping frees the reader's copy
                    column[position : position + length] = part.pop(field.name)
                position += length
        return columns

    def _without(self, table: Table, impossible: Array, noun: str) -> Table:
        if not impossible.any():
            return table
        self.warnings.append(f"Left out {counted(int(impossible.sum()), noun)} with impossible times.")
        return table.take(~impossible)


def _renumber(key: str, *tables: dict[str, Array]) -> Array:
    """Replace the ids in the tables' column `key` by 0, 1, 2..., and return the former ids."""
    coded = [dense_codes(columns[key]) for columns in tables]
    former = np.unique(np.concatenate([distinct for distinct, _ in coded]))
    for columns, (distinct, codes) in zip(tables, coded, strict=True):
        columns[key] = np.searchsorted(former, distinct).astype(np.int32)[codes]
    return former


def _impossible_records(records: dict[str, Array]) -> Array:
    start, end = records["start"], records["end"]
    duration = end - start
    impossible = (end < start) | (duration < 0) | (duration > LONGEST_RECORD_NS)
    # A start that was never filled in reads 0. The end is then 0 too, or the time since the machine booted.
    unset = np.flatnonzero(start == 0)
    impossible[unset] |= (duration[unset] == 0) | (duration[unset] > 60 * 10**9)
    if len(start) and int(start.max()) - int(start.min()) > LONGEST_TRACE_NS:
        plausible = np.flatnonzero(~impossible)
        for _, rows in groups(records["process"][plausible]):
            starts = start[plausible[rows]].astype(float)
            impossible[plausible[rows]] = np.abs(starts - np.quantile(starts, 0.5, method="higher")) > LONGEST_TRACE_NS
    return impossible
