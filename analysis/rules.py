"""Rule files: TOML that names the steps, stages and kinds of a program whose own ranges do not."""

import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .errors import InputError
from .kinds import KINDS
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS

SIZE_LIMIT = 2**20

Target = TypeVar("Target")
StagePath = tuple[str, ...]
Pattern = re.Pattern[str]


@dataclass(frozen=True)
class Rules:
    """Each field pairs patterns with what a matching name becomes, in the file's order."""

    steps: tuple[tuple[Pattern, str], ...] = ()
    ranges: tuple[tuple[Pattern, StagePath], ...] = ()
    kernels: tuple[tuple[Pattern, StagePath], ...] = ()
    kinds: tuple[tuple[Pattern, str], ...] = ()


def first_match(rules: Iterable[tuple[Pattern, Target]], name: str) -> Target | None:
    for pattern, target in rules:
        if pattern.search(name):
            return target
    return None


def load_rules(path: str | os.PathLike[str]) -> Rules:
    try:
        with Path(path).open("rb") as file:
            content = file.read(SIZE_LIMIT + 1)
        if len(content) > SIZE_LIMIT:
            raise ValueError("larger than the limit of 1 MiB for a rule file")
        return _parse(tomllib.loads(content.decode("utf-8-sig")))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it again as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _parse(document: dict[str, Any]) -> Rules:
    sections = ("steps", "ranges", "kernels", "kinds")
    for key, section in document.items():
        if key not in sections or not isinstance(section, dict):
            raise ValueError(f"{key!r} is not one of the tables [steps], [ranges], [kernels] and [kinds]")
    steps, ranges, kernels, kinds = (_patterns(name, document.get(name, {})) for name in sections)
    if not (steps or ranges or kernels or kinds):
        raise ValueError("holds no rules")
    for _, phase in steps:
        if phase in (OUTSIDE_STEPS, WITHOUT_STEPS, ""):
            raise ValueError(f"[steps] cannot name a phase {phase!r}")
    for _, kind in kinds:
        if kind not in KINDS:
            raise ValueError(f"[kinds] has {kind!r}; the kinds are {', '.join(KINDS)}")
    return Rules(tuple(steps), _with_paths(ranges), _with_paths(kernels), tuple(kinds))


def _patterns(section: str, entries: dict[str, Any]) -> list[tuple[Pattern, str]]:
    rules = []
    for target, value in entries.items():
        for pattern in value if isinstance(value, list) else [value]:
            if not isinstance(pattern, str) or not pattern:
                raise ValueError(f"[{section}] {target!r} must be a pattern in quotes, or a list of them")
            try:
                rules.append((re.compile(pattern), target))
            except re.error as error:
                raise ValueError(f"[{section}] {target!r}: {pattern!r} is not a regular expression: {error}") from error
    return rules


def _with_paths(rules: list[tuple[Pattern, str]]) -> tuple[tuple[Pattern, StagePath], ...]:
    return tuple((pattern, tuple(filter(None, target.split("/")))) for pattern, target in rules)
