"""The review of our own fusions, from recordings, for machines with no GPU."""

import shutil
from pathlib import Path

from profile_run.analysis import Comparison, InputError

from .output import create_folder
from .review import write_review

RECORDINGS = Path(__file__).with_name("recordings")


def run_demo(directory: Path) -> Comparison:
    """Write the review of the shipped recordings to `directory`, which must be new or empty, beside copies of them."""
    before, after = (sorted(RECORDINGS.glob(f"{side}*.db.xz"), key=_repeat_order) for side in ("before", "after"))
    if not before or not after:
        raise InputError(f"{RECORDINGS}: the recordings are missing; install profile-run again")
    create_folder(directory)
    for recording in before + after:
        shutil.copyfile(recording, directory / recording.name)
    return write_review(before, after, directory)


def _repeat_order(path: Path) -> tuple[int, str]:
    """before, before-2, ..., before-10."""
    return len(path.name), path.name
