"""Time every reader at two sizes, and every command that needs no GPU, each in a new process. Prints Markdown.

    python benchmarks/time_wide.py [--inputs FOLDER] [--only TEXT] [--cpu]

The inputs come from made_up_traces.py and take 2 GB. With --inputs they are kept there, and used again.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from processes import PROFILE_RUN, Command, take_turns

from profile_run.analysis.tables import Column, Row, Table, format_table

RUNS = {50_000: 3, 500_000: 1}  # by kernels: a long run is steadier
TRACE = "{trace}"
COMMANDS = {
    "--help": ["--help"],
    "list": ["list"],
    "doctor": ["doctor"],
    "demo": ["demo"],
    "report --html": ["report", TRACE, "--html", "page.html"],
    "compare": ["compare", TRACE, TRACE],
    "compare --html": ["compare", TRACE, TRACE, "--html", "page.html"],
    "history, 3 runs": ["history", "attention", TRACE, TRACE, TRACE],
    "export": ["export", TRACE],
}


def write_inputs(root: Path) -> list[Path]:
    """A folder for each size. Other processes write them, so that this one stays small."""
    folders = [root / str(size) for size in RUNS]
    for folder in folders:
        if not folder.exists():
            subprocess.run(
                [sys.executable, Path(__file__).with_name("made_up_traces.py"), folder, folder.name], check=True
            )
    return folders


def cases(folders: list[Path]) -> Iterator[tuple[Row, list[Command]]]:
    """Each case's row so far, with its command for each size."""
    for name in sorted((each.name for each in folders[0].iterdir()), key=str.lower):
        files = [file for file in (folders[-1] / name).rglob("*") if file.is_file()]
        row = {"case": f"report: {name}", "mb": sum(file.stat().st_size for file in files) / 1e6}
        yield row, [[PROFILE_RUN, "report", folder / name] for folder in folders]
    for name, words in COMMANDS.items():
        traces = [folder / "Nsight Systems SQLite" for folder in folders[: None if TRACE in words else 1]]
        yield {"case": name}, [[PROFILE_RUN, *(word.format(trace=trace) for word in words)] for trace in traces]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inputs", metavar="FOLDER", type=Path)
    parser.add_argument("--only", metavar="TEXT", default="", help="the cases whose names hold this")
    parser.add_argument("--cpu", action="store_true", help="CPU time in place of elapsed time, for a busy machine")
    arguments = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row, commands in cases(write_inputs((arguments.inputs or Path(scratch)).absolute())):
            if arguments.only in row["case"]:
                figures = {}
                for (size, times), command in zip(RUNS.items(), commands, strict=False):
                    (cost,) = take_turns([command], times)
                    figures |= {f"s {size}": cost.cpu_seconds if arguments.cpu else cost.seconds, f"gb {size}": cost.gb}
                rows.append({**row, **figures})

    columns = [Column("case", "Command")]
    for size in RUNS:
        columns += [Column(f"s {size}", f"{size:,} kernels, s", "{:.2f}"), Column(f"gb {size}", "GB", "{:.2f}")]
    print(format_table(Table([*columns, Column("mb", "Larger input, MB", "{:,.0f}")], rows), "markdown"))


if __name__ == "__main__":
    main()
