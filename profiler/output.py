"""Where results are written. Nothing that is already there is overwritten."""

import itertools
from pathlib import Path

from profile_run.analysis.errors import InputError


def create_folder(directory: Path) -> Path:
    """Create a folder for results. It may exist already if it is empty."""
    if not _is_free(directory):
        raise InputError(f"{directory}: already exists and is not an empty folder; choose another, or remove it")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def fresh_folder_name(stem: str) -> Path:
    """The first of `stem`, `stem-2`, `stem-3`... that `create_folder` accepts in the working directory."""
    names = (Path(stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
    return next(filter(_is_free, names))


def check_new_file(path: Path) -> None:
    """Refuse a file name that is taken or has no folder, so that long work does not end in that error."""
    if path.exists() or path.is_symlink():
        raise InputError(f"{path}: already exists; choose another name, or remove it")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")


def write_new_file(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def _is_free(directory: Path) -> bool:
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
