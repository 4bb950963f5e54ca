"""The records of a single step, which timelines and the Perfetto export are drawn from."""

from dataclasses import dataclass

from .arrays import Array, Columns
from .rules import StagePath


@dataclass(frozen=True, eq=False)
class StepRecords(Columns):
    """In order of start, and timed from the first. `name` and `path` index the step's lists, and `kind` KINDS."""

    start: Array
    end: Array
    name: Array
    path: Array
    kind: Array
    device: Array
    stream: Array
    bytes: Array


@dataclass(frozen=True, eq=False)
class OneStep:
    number: int  # within its phase
    process: str
    records: StepRecords
    names: list[str]
    paths: list[StagePath]

    @property
    def span_ns(self) -> int:
        return int(self.records.end.max(initial=0))
