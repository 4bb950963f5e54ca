"""Streaming the events of a Chrome trace, a batch at a time, and mending the invalid JSON that profilers write."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from .files import ForeignError, TraceFile, UnreadableError

BLOCK_BYTES = 2**20
LONGEST_HEADER = 2**26
MOST_FAILED_CUTS = 8

_EVENTS_START = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb'\}\s*(,)\s*\{\s*"')
_STRING_VALUE = re.compile(rb'(?<=":)( *")(.*?)(?="\s*(?:,\s*"[^"]*"\s*:|\}\s*(?:[,}\]]|\Z)))')
_NOT_A_VALUE = re.compile(rb'(?<=[^\\]":)\s*(?:-?(?:inf|nan|NaN|Infinity))?\s*(?=,\s*"|\})')
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)


class ChromeTrace:
    """Iterating gives lists of `event_type`; afterwards `header` holds the document's other keys, undecoded."""

    def __init__(self, file: TraceFile, event_type: type) -> None:
        self.header: dict[str, msgspec.Raw] = {}
        self._file = file
        self._events = msgspec.json.Decoder(list[event_type])  # type: ignore[valid-type]

    def __iter__(self) -> Iterator[list[Any]]:
        with self._file.open() as stream:
            pending = stream.read(BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
            while not (opening := _EVENTS_START.search(pending)):
                if len(pending) > LONGEST_HEADER or not (block := stream.read(len(pending))):
                    raise _no_events(pending)
                pending += block
            head, pending = pending[: opening.end()], pending[opening.end() :]

            # A cut is only a guess, as it may lie inside a string. But if the text before it parses, it was right.
            failed_cuts = 0
            while failed_cuts < MOST_FAILED_CUTS and (block := stream.read(BLOCK_BYTES)):
                cut = _BETWEEN_EVENTS.search(block, max(0, len(block) - 2**13)) or _BETWEEN_EVENTS.search(block)
                events = cut and self._try_decode(b"".join((b"[", pending, memoryview(block)[: cut.start(1)], b"]")))
                if cut and events is not None:
                    yield events
                    pending, failed_cuts = block[cut.end(1) :], 0
                else:
                    pending += block
                    failed_cuts += 1
            if failed_cuts == MOST_FAILED_CUTS:
                _check_valid_so_far(head + pending)
            yield self._decode_rest(head + pending + stream.read())

    def _try_decode(self, batch: bytes) -> list[Any] | None:
        try:
            return _decode(self._events, batch)
        except msgspec.ValidationError as error:
            raise _unexpected(error) from error
        except msgspec.DecodeError:
            return None

    def _decode_rest(self, document: bytes) -> list[Any]:
        if not document.rstrip().endswith((b"}", b"]")):
            raise UnreadableError("the JSON is cut short; the program may have ended before the trace was written")
        try:
            if not document.lstrip().startswith(b"["):
                self.header = _decode(msgspec.json.Decoder(dict[str, msgspec.Raw]), document)
                if "traceEvents" not in self.header:
                    raise _no_events(document)
                document = bytes(self.header.pop("traceEvents"))
            return _decode(self._events, document)
        except msgspec.ValidationError as error:
            raise _unexpected(error) from error
        except msgspec.DecodeError as error:
            raise _damaged(error) from error


def _check_valid_so_far(start: bytes) -> None:
    """Tells damage from a very long event or a long tail after the events, without reading the rest of the file."""
    try:
        msgspec.json.decode(_mended(start[: start.rfind(b"}") + 1] or start), type=msgspec.Raw)
    except msgspec.DecodeError as error:
        if "truncated" not in str(error):
            raise _damaged(error) from error


def _damaged(error: msgspec.DecodeError) -> UnreadableError:
    # The position counts from the start of a batch, so it would mislead.
    return UnreadableError(f"the JSON is cut short or damaged ({str(error).partition(' (byte')[0]})")


def _no_events(start: bytes) -> UnreadableError:
    if b'"schemaVersion"' in start and not start.rstrip().endswith(b"}"):
        return UnreadableError("the JSON is cut short before its first event")
    return ForeignError("JSON, but not a trace: it has no traceEvents")


def _unexpected(error: msgspec.ValidationError) -> UnreadableError:
    return UnreadableError(f"not a GPU trace, or one with a malformed event ({error})")


def _decode(decoder: msgspec.json.Decoder, text: bytes) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):
        return decoder.decode(_mended(text))


def _mended(text: bytes) -> bytes:
    """Kineto writes names as they come, with control bytes, bad UTF-8, quotes and backslashes, and `inf` too."""
    text = text.decode(errors="replace").encode().translate(_CONTROLS_TO_SPACES)
    return _NOT_A_VALUE.sub(b"null", _STRING_VALUE.sub(_escaped, text))


def _escaped(value: re.Match[bytes]) -> bytes:
    if b'"' in value[2] or b"\\" in value[2]:
        try:
            msgspec.json.decode(b'"%b"' % value[2])
        except msgspec.DecodeError:
            return value[1] + json.dumps(value[2].decode())[1:-1].encode()
    return value[0]
