"""The options and exit statuses that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

GATE_FAILED = 1
BAD_INPUT = 2


class Format(StrEnum):
    table = "table"
    markdown = "markdown"
    csv = "csv"
    json = "json"


FormatOption = Annotated[Format, Option("--format", help="How to print the result.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="A new or empty folder for the results.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write the dashboard to this new file.")]
RuleFile = Annotated[Path | None, Option(metavar="FILE", help="TOML rules that map names to stages and steps.")]
BackendName = Annotated[str | None, Option(metavar="NAME", help="The capture tool; `doctor` lists them.")]
Repeats = Annotated[int, Option(min=1, help="Processes for each side, interleaved; two or more give intervals.")]
Layers = Annotated[int | None, Option(min=1, help="Layers in the stack.")]
Shard = Annotated[int | None, Option(min=1, help="Run one shard of this tensor-parallel size.")]
Dask = Annotated[str | None, Option(metavar="ADDRESS", help="Read the ranks' files on this Dask scheduler's workers.")]
