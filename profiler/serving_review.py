"""What a fusion does to throughput and latency, from repeated runs of one request pattern with no profiler."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from profile_run.analysis.tables import escape_markdown, format_json, format_table

from .catalog import find_fusions
from .output import create_folder, write_new_file
from .schedule import DEFAULT_REPEATS, Progress, Turn
from .serving import Pattern
from .serving_comparison import ServingReview
from .trial import Trial
from .workers import Run


def review_serving(
    names: Sequence[str],
    pattern: Pattern,
    directory: Path,
    *,
    repeats: int = DEFAULT_REPEATS,
    progress: Progress = lambda message: None,
    **sizes: Any,
) -> ServingReview:
    """Serve `pattern` without and with the named fusions, and write serving.md and serving.json to `directory`."""
    workload, fusions = find_fusions(names)
    shape = workload.shape(tokens=pattern.step_tokens, batch=pattern.concurrency, context=pattern.longest, **sizes)
    trial = Trial(workload, shape, fusions, False, repeats, progress)
    create_folder(directory)

    runs: tuple[list[dict[str, Any]], ...] = [], []

    def keep(turn: Turn, run: Run, metadata: dict[str, Any]) -> None:
        runs[turn.variant].append(metadata | {key: run.reply[key] for key in ("counts", "metrics")})

    trial.run(pattern, keep)
    review = ServingReview(pattern, *runs)
    warnings = "".join(f"\n\nWarning: {escape_markdown(warning)}" for warning in review.warnings)
    write_new_file(directory / "serving.md", f"{format_table(review.table(), 'markdown')}{warnings}\n")
    write_new_file(directory / "serving.json", format_json(review.to_dict()) + "\n")
    return review
