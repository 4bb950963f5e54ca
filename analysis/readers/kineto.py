"""PyTorch profiler (Kineto) traces, from CUDA and ROCm."""

import re
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from ..arrays import Array, Numbering
from ..model import NEVER, Calls, Category, Ranges, Records, Trace
from .builder import TraceBuilder
from .chrome_json import ChromeTrace
from .files import ForeignError, TraceFile, UnreadableError

_RECORD_CATEGORIES = {
    **dict.fromkeys(("kernel", "Kernel"), Category.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), Category.MEMCPY),
    **dict.fromkeys(("gpu_memset", "Memset"), Category.MEMSET),
}
_CALL_CATEGORIES = {"cuda_runtime", "cuda_driver", "Runtime"}
_OPERATOR_CATEGORIES = {"Operator", "cpu_op"}
_CANDIDATES = {*_RECORD_CATEGORIES, *_CALL_CATEGORIES, *_OPERATOR_CATEGORIES, "user_annotation"}
_OTHER_CATEGORIES = {"python_function", "Trace"}
_NOTHING = msgspec.Raw(b"null")


class _Event(msgspec.Struct, gc=False):
    """Nine events in ten are of no use, so all but the category stays undecoded until it is wanted."""

    cat: str | int | None = None
    ph: msgspec.Raw = _NOTHING
    name: msgspec.Raw = _NOTHING
    pid: msgspec.Raw = _NOTHING
    tid: msgspec.Raw = _NOTHING
    ts: msgspec.Raw = _NOTHING
    dur: msgspec.Raw = _NOTHING
    args: msgspec.Raw = _NOTHING


class _Arguments(msgspec.Struct, gc=False):
    correlation: Any = 0
    device: Any = None
    stream: Any = None
    bytes: Any = 0
    rank: int | str | None = None


class _Wanted(msgspec.Struct, gc=False):
    cat: str
    ph: str | None
    name: str | None
    pid: int | float | str | None
    tid: int | float | str | None
    ts: msgspec.Raw
    dur: msgspec.Raw
    args: _Arguments | None


class _Device(msgspec.Struct):
    name: str = ""


class _Distributed(msgspec.Struct):
    rank: int | None = None


_NO_ARGUMENTS = _Arguments()
_WANTED_DECODER = msgspec.json.Decoder(list[_Wanted])
_FLOATS_DECODER = msgspec.json.Decoder(list[float | None], strict=False)
_DECIMALS_DECODER = msgspec.json.Decoder(list[Decimal | None])
_EXACT_MICROSECONDS = 2**43  # below this, doubles are less than a nanosecond apart


def read(file: TraceFile) -> Trace:
    builder = TraceBuilder("kineto")
    lanes = _Lanes()
    chrome = ChromeTrace(file, _Event)
    is_kineto = False
    for batch in chrome:
        candidates = [event for event in batch if event.cat in _CANDIDATES]
        wanted = [event for event in candidates if event.cat not in _OPERATOR_CATEGORIES or _is_annotation(event)]
        is_kineto = is_kineto or bool(candidates) or any(event.cat in _OTHER_CATEGORIES for event in batch)
        try:
            _add_events(builder, lanes, _decoded(wanted))
        except msgspec.DecodeError as error:
            cause = re.sub(r"\$\[\d+\]\.?", "", str(error)).replace(
                "``", "`ts` or `dur`"
            )  # the index is within a batch
            raise UnreadableError(f"an event is malformed ({cause})") from error
    if not is_kineto and "schemaVersion" not in chrome.header:
        raise ForeignError("JSON, but it holds no events of the PyTorch profiler or rocprof")

    builder.set_gpus(device.name for device in _header_value(chrome, "deviceProperties", list[_Device]) or [])
    distributed = _header_value(chrome, "distributedInfo", _Distributed)
    own_label = f"rank {distributed.rank}" if distributed and distributed.rank is not None else "process"
    labels = list(lanes.processes)
    return builder.finish(lambda process: labels[process] or own_label)


def _header_value(chrome: ChromeTrace, key: str, kind: type) -> Any:
    try:
        return msgspec.json.decode(chrome.header.get(key, _NOTHING), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None  # only labels come from the header


def _is_annotation(operator: _Event) -> bool:
    """Until 2022 annotations were listed among the operators. Under `cpu_op`, only steps can be told from them."""
    name = bytes(operator.name)
    if operator.cat == "cpu_op":
        return name.startswith(b'"ProfilerStep#')
    return b"::" not in name and b"Backward" not in name


def _decoded(events: list[_Event]) -> list[_Wanted]:
    text = msgspec.json.encode(events).decode(errors="replace")
    return [event for event in _WANTED_DECODER.decode(text) if event.ph == "X"]


class _Lanes:
    """Numbers for processes and threads. A file is one process, unless a tool has merged several ranks into it."""

    def __init__(self) -> None:
        self.processes, self._threads = Numbering(), Numbering()
        self._process_of_thread = np.zeros(0, np.int32)

    def of(self, events: list[_Wanted]) -> dict[str, Array]:
        thread = self._threads.of([(event.pid, event.tid, (event.args or _NO_ARGUMENTS).rank) for event in events])
        if len(self._threads) > len(self._process_of_thread):
            self._process_of_thread = self.processes.of(_process_label(pid, rank) for pid, _, rank in self._threads)
        return {"process": self._process_of_thread[thread], "thread": thread}


def _process_label(pid: object, rank: object) -> str:
    if rank is not None:  # TraceLens
        return f"rank {rank}"
    return pid[1:].partition("]")[0] if isinstance(pid, str) and pid.startswith("[") else ""  # SGLang: "[TP00] 1234"


def _add_events(builder: TraceBuilder, lanes: _Lanes, events: list[_Wanted]) -> None:
    records = [event for event in events if event.cat in _RECORD_CATEGORIES]
    arguments = [event.args or _NO_ARGUMENTS for event in records]
    builder.add(
        Records,
        process=lanes.of(records)["process"],
        name=builder.name_ids(event.name or "" for event in records),
        category=[_RECORD_CATEGORIES[event.cat] for event in records],
        device=_integers([e.pid if a.device is None else a.device for e, a in zip(records, arguments, strict=True)]),
        stream=_integers([e.tid if a.stream is None else a.stream for e, a in zip(records, arguments, strict=True)]),
        correlation=_integers([argument.correlation for argument in arguments]),
        bytes=_integers([argument.bytes for argument in arguments]),
        **_times(records),
    )
    calls = [event for event in events if event.cat in _CALL_CATEGORIES and event.ts != _NOTHING]
    builder.add(
        Calls,
        start=_nanoseconds([event.ts for event in calls]),
        name=builder.name_ids(event.name or "" for event in calls),
        correlation=_integers([(event.args or _NO_ARGUMENTS).correlation for event in calls]),
        **lanes.of(calls),
    )
    ranges = [event for event in events if event.cat not in _RECORD_CATEGORIES and event.cat not in _CALL_CATEGORIES]
    builder.add(
        Ranges, name=builder.name_ids(event.name or "" for event in ranges), **lanes.of(ranges), **_times(ranges)
    )


def _times(events: list[_Wanted]) -> dict[str, Array]:
    start, duration = _nanoseconds([event.ts for event in events]), _nanoseconds([event.dur for event in events])
    return {"start": start, "end": np.where((start == -NEVER) | (duration == -NEVER), start - 1, start + duration)}


def _nanoseconds(microseconds: list[msgspec.Raw]) -> Array:
    """Exact, though a double cannot hold nanoseconds since 1970. A time that is missing or absurd becomes `-NEVER`."""
    doubles = np.array(_FLOATS_DECODER.decode(msgspec.json.encode(microseconds)), float)
    small = np.abs(doubles) < _EXACT_MICROSECONDS
    fraction, whole = np.modf(np.where(small, doubles, 0))
    ns = whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)
    doubtful = np.flatnonzero(~small | (ns / 1000 != doubles))
    most = Decimal(NEVER // 1000)
    ns[doubtful] = [
        round(value * 1000) if value is not None and value.is_finite() and value.copy_abs() < most else -NEVER
        for value in _DECIMALS_DECODER.decode(msgspec.json.encode([microseconds[row] for row in doubtful.tolist()]))
    ]
    return ns


def _integers(values: list[Any]) -> Array:
    """Anything but a number that fits 64 bits becomes 0, which stands for none."""
    if set(map(type, values)) == {int} and min(values) > -NEVER and max(values) < NEVER:
        return np.array(values, np.int64)
    numbers = (
        int(value) if type(value) is str and value.isdecimal() and len(value) < 20 else value for value in values
    )
    return np.array([value if type(value) in (int, float) and abs(value) < NEVER else 0 for value in numbers], np.int64)
