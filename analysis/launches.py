"""Joining each record to the host call that launched it."""

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from .arrays import Array, dense_codes, run_starts, sort_order
from .model import Calls, Trace

NO_LAUNCH = -1
# Stands in for a call where rocprofv3 gives only the enclosing range. Its start is the range's, not the launch's.
ENCLOSING_RANGE = "(enclosing range)"


class Role(IntEnum):
    OTHER = 0
    KERNEL = 1
    MEMCPY = 2
    MEMSET = 3
    GRAPH_LAUNCH = 4
    BEGIN_CAPTURE = 5
    END_CAPTURE = 6
    WAIT_FOR_EVENT = 7
    INDIRECT = 8  # linked to records, but not itself the launch


_ROLES = {
    Role.KERNEL: r"(Ext|Hcc|Drv)?(Module)?Launch(Cooperative)?Kernel",
    Role.MEMCPY: r"(Drv)?Memcpy",
    Role.MEMSET: r"Memset",
    Role.GRAPH_LAUNCH: r"GraphLaunch",
    Role.BEGIN_CAPTURE: r"StreamBeginCapture",
    Role.END_CAPTURE: r"StreamEndCapture",
    Role.WAIT_FOR_EVENT: r"StreamWaitEvent",
}


def call_role(name: str) -> Role:
    if name == ENCLOSING_RANGE or name.startswith("hsa_"):
        return Role.INDIRECT
    return next((role for role, pattern in _ROLES.items() if re.match(f"(cuda|cu|hip){pattern}", name)), Role.OTHER)


@dataclass(frozen=True, eq=False)
class Launches:
    calls: Calls  # one for each process and correlation id
    role: Array  # by call
    has_record: Array  # by call
    of_record: Array  # by record: a row of `calls`, or NO_LAUNCH


def find_launches(trace: Trace) -> Launches:
    calls, records = trace.calls, trace.records
    call_key, record_key = _join_keys(trace)
    if len(calls) and not (call_key[1:] > call_key[:-1]).all():
        # A call and the one nested in it can share an id. The outer one stands for both.
        order = sort_order(call_key, call_key, calls.start)
        firsts = run_starts(call_key[order])
        threads = calls.thread[order]
        # The same id on two threads comes from files merged without renumbering. It identifies nothing.
        unambiguous = np.minimum.reduceat(threads, firsts) == np.maximum.reduceat(threads, firsts)
        keep = np.zeros(len(calls), bool)
        keep[firsts[unambiguous]] = True
        rows = order[keep | (calls.correlation[order] == 0)]
        calls, call_key = calls.take(rows), call_key[rows]

    of_record = np.full(len(records), NO_LAUNCH)
    if len(calls):
        of_record = np.searchsorted(call_key, record_key).clip(max=len(calls) - 1)
        of_record[(call_key[of_record] != record_key) | (records.correlation == 0)] = NO_LAUNCH
    has_record = np.zeros(len(calls) + 1, bool)  # NO_LAUNCH indexes the spare entry
    has_record[of_record] = True
    return Launches(calls, trace.map_names(calls.name, call_role, np.int8), has_record[:-1], of_record)


def _join_keys(trace: Trace) -> tuple[Array, Array]:
    """Process and correlation id as one number, for the calls and for the records."""
    calls, records = trace.calls, trace.records
    if len(trace.processes) == 1:
        return calls.correlation, records.correlation
    distinct, codes = dense_codes(np.concatenate([calls.correlation, records.correlation]))
    keys = codes + np.concatenate([calls.process, records.process]).astype(np.int64) * len(distinct)
    return keys[: len(calls)], keys[len(calls) :]
