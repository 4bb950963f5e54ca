"""The review of our own fusions, from recordings, for machines with no GPU."""

import re
import shutil
from pathlib import Path

from profile_run.analysis import Comparison, InputError

from .output import create_folder
from .review import write_review

RECORDINGS = Path(__file__).with_name("recordings")


def run_demo(directory: Path) -> Comparison:
    """Write the review of the shipped recordings to `directory`, which must be new or empty, beside copies of them."""
    variants: dict[str, list[Path]] = {}
    for recording in sorted(RECORDINGS.glob("*.db.xz"), key=lambda path: (len(path.name), path.name)):
        variants.setdefault(re.sub(r"(-\d+)?\.db\.xz$", "", recording.name), []).append(recording)
    if not {"before", "after"} <= variants.keys():
        raise InputError(f"{RECORDINGS}: the recordings are missing; install profile-run again")
    create_folder(directory)
    for recordings in variants.values():
        for recording in recordings:
            shutil.copyfile(recording, directory / recording.name)
    return write_review(variants["before"], variants["after"], directory)
