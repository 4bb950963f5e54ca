"""How the runner and a worker talk: lines of JSON through two named pipes, as capture tools pass no descriptors on."""

import os
from pathlib import Path
from typing import Any, Self

import msgspec

ORDERS, REPLIES = "orders", "replies"


class Channel:
    """One end. Opening it never waits for the other, which may never come."""

    def __init__(self, incoming: Path, outgoing: Path) -> None:
        self._incoming = os.fdopen(os.open(incoming, os.O_RDONLY | os.O_NONBLOCK), "rb")
        os.set_blocking(self._incoming.fileno(), True)
        self._outgoing = os.fdopen(os.open(outgoing, os.O_RDWR), "wb")

    @classmethod
    def to_worker(cls, folder: Path) -> Self:
        for name in (ORDERS, REPLIES):
            os.mkfifo(folder / name)
        return cls(folder / REPLIES, folder / ORDERS)

    @classmethod
    def to_runner(cls, folder: Path) -> Self:
        return cls(folder / ORDERS, folder / REPLIES)

    def send(self, message: object) -> None:
        self._outgoing.write(msgspec.json.encode(message) + b"\n")
        self._outgoing.flush()

    def receive(self, kind: Any = Any) -> Any:
        """None once nobody has the other end open, which the system sees to however a process ends."""
        line = self._incoming.readline()
        return msgspec.json.decode(line, type=kind) if line.endswith(b"\n") else None

    def close(self) -> None:
        self._outgoing.close()
        self._incoming.close()
