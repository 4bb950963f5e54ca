"""What a capture tool has to provide."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from profile_run.analysis.errors import InputError


class CaptureError(InputError):
    """A capture could not start, or left no trace."""


class ToolMissingError(CaptureError):
    """A capture tool is not installed, as opposed to installed and broken."""


@dataclass(frozen=True)
class Window:
    """The part of a program's run to record: all of it, the part that it marks, or a stretch of time."""

    marked: bool = False
    delay_s: float | None = None
    duration_s: float | None = None


class Backend(ABC):
    """One capture tool. It records into a private scratch folder, from which `collect` takes what is safe to share."""

    name: str
    #: The device file of the GPUs that the tool can trace, or None if it traces any vendor's.
    device_file: Path | None = None
    #: True if the tool runs inside the program, and so records nothing unless the program calls `recording()`.
    needs_marks = False
    #: What to tell the user when a signal has killed the program.
    lost_in_a_crash = ""

    @abstractmethod
    def check(self) -> str:
        """Say which installation would be used, or raise `CaptureError` with what is wrong and how to mend it."""

    @abstractmethod
    def wrap(self, command: list[str], scratch: Path, window: Window) -> list[str]:
        """The command line that runs `command` under the tool."""

    @abstractmethod
    def recording(self, scratch: Path) -> AbstractContextManager[None]:
        """Inside the captured process: record for as long as the context is open."""

    def stop(self, scratch: Path) -> None:  # noqa: B027
        """End the recording before the program is interrupted. A tool that saves all on SIGINT needs nothing here."""

    @abstractmethod
    def collect(self, scratch: Path, directory: Path) -> list[Path]:
        """Put the traces in `directory`, free of environment variables, and return those to give to `read_trace`."""
