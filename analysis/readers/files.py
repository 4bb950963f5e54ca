"""Opening trace files, plain or compressed, read-only and within the size limit."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

SIZE_LIMIT = 16 * 2**30
# Traces shrink to between a fifth and a hundredth. Refusing on the ratio spares unpacking 16 GiB to find out.
EXPANSION_LIMIT = 250
EXPANSION_ALLOWANCE = 128 * 2**20
HEAD_BYTES = 2**18


class UnreadableError(Exception):
    """A file cannot be read. The message gives the cause; `read_trace` adds the file's name."""

    def __init__(self, cause: str, path: Path | None = None) -> None:
        super().__init__(cause)
        self.path = path  # needed only where several files are read together


class ForeignError(UnreadableError):
    """A file is not a trace at all, so a folder's other files can be read without it."""


def _open_zstandard(file: BinaryIO) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, compression="zstd")


_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": _open_zstandard,
}


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        if not path.is_file():
            raise ForeignError("not a regular file; save the trace to a file first")
        with path.open("rb") as file:
            magic = file.read(8)
        self._decompressor = next((opener for key, opener in _DECOMPRESSORS.items() if magic.startswith(key)), None)

    @cached_property
    def head(self) -> bytes:
        """The start of the content, by which its format is recognised."""
        with self.open() as stream:
            return stream.read(HEAD_BYTES)

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        if self.size > SIZE_LIMIT:
            raise UnreadableError(f"larger than the limit of {SIZE_LIMIT / 2**30:g} GiB; record a shorter stretch")
        with self.path.open("rb") as file:
            if self._decompressor is None:
                yield file
            else:
                with self._decompressor(file) as stream:
                    yield _Unpacking(stream, file)

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    @contextmanager
    def unpacked(self) -> Iterator[Path]:
        """A path to the plain content: the file itself, or a temporary copy."""
        if self._decompressor is None:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="profile-run-") as folder:
            copy = Path(folder, "trace")
            with self.open() as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target, 2**22)
            yield copy


class _Unpacking(io.BufferedIOBase):
    """A decompressing stream that stops at the limits."""

    def __init__(self, stream: Any, packed: BinaryIO) -> None:
        self._stream = stream
        self._packed = packed
        self._count = 0

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(2**24), b""))
        try:
            block = self._stream.read(size)
        except EOFError as error:
            raise UnreadableError("the compressed file is cut short") from error
        except (OSError, lzma.LZMAError, zlib.error) as error:
            raise UnreadableError(f"the compressed file is cut short or damaged ({error})") from error
        self._count += len(block)
        if self._count > SIZE_LIMIT:
            raise UnreadableError(f"unpacks to more than the limit of {SIZE_LIMIT / 2**30:g} GiB")
        if self._count > max(EXPANSION_ALLOWANCE, EXPANSION_LIMIT * self._packed.tell()):
            raise UnreadableError(f"unpacks to more than the limit of {EXPANSION_LIMIT} times its size")
        return block
