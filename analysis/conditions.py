"""The state of the cards during a capture, and which captures it makes unfit to compare."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

POWER_CAP = "power cap"  # the normal state of a card under heavy load, so no reason by itself to set a capture aside
SLOW_CLOCK = 0.9
SIDES = ("before", "after")

Metadata = Mapping[str, Any]
Fact = TypeVar("Fact")


@dataclass(frozen=True)
class CardState:
    """A saved run has a list of these under `cards`. Clocks and power are means; None is unknown."""

    card: str  # its PCI address
    readings: int = 0
    sm_mhz: float | None = None
    lowest_sm_mhz: float | None = None
    memory_mhz: float | None = None
    temperature_c: float | None = None  # the highest
    power_w: float | None = None
    throttling: dict[str, float] = field(default_factory=dict)  # for each reason, the share of the readings
    shared: bool | None = None


@dataclass(frozen=True)
class Screening:
    """For each side, the places of the captures that count, and why each of the others does not."""

    kept: dict[str, list[int]]
    set_aside: dict[str, dict[int, str]]
    blocks: dict[str, list[str]]  # the card of each kept capture, if the sides crossed over several; otherwise ""
    trusted: bool  # False if a side had no sound capture, so that all are kept and none may be judged

    @property
    def warnings(self) -> list[str]:
        lines = []
        for side, reasons in self.set_aside.items():
            for reason in dict.fromkeys(reasons.values()):
                numbers = [str(place + 1) for place in reasons if reasons[place] == reason]
                captures = f"{side}, capture{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
                lines.append(f"{'Set aside' if self.trusted else 'Unsound'}: {captures}: {reason}.")
        if not self.trusted:
            lines.append("A side has no sound capture, so times are shown but not judged. Repeat on a quiet card.")
        return lines


def fact(metadata: Metadata, key: str, kind: type[Fact]) -> Fact | None:
    """An entry of the metadata, if it has the form that we write: anyone may save any JSON with a run."""
    if key not in metadata:
        return None
    import msgspec

    try:
        return msgspec.convert(metadata[key], kind)
    except msgspec.ValidationError:
        return None


def card_states(metadata: Metadata) -> list[CardState]:
    return fact(metadata, "cards", list[CardState]) or []


def mean_clock(captures: Sequence[Metadata]) -> float | None:
    clocks = [state.sm_mhz for metadata in captures for state in card_states(metadata) if state.sm_mhz]
    return statistics.fmean(clocks) if clocks else None


def screen(before: Sequence[Metadata], after: Sequence[Metadata]) -> Screening:
    captures = dict(zip(SIDES, (before, after), strict=True))
    aside = {side: _faults(each) for side, each in captures.items()}
    trusted = all(len(aside[side]) < len(captures[side]) for side in SIDES)
    cards = {
        side: {
            place: ", ".join(state.card for state in card_states(metadata))
            for place, metadata in enumerate(captures[side])
            if place not in aside[side] or not trusted
        }
        for side in SIDES
    }
    # Cards differ by more than many fusions gain, so each must weigh the same on both sides.
    in_common = Counter(cards["before"].values()) & Counter(cards["after"].values())
    used = {card for side in SIDES for card in cards[side].values()}
    crossed = trusted and len(used) > 1 and "" not in used and bool(in_common)
    for side in SIDES if crossed else ():
        seen: Counter[str] = Counter()
        for place, card in list(cards[side].items()):
            seen[card] += 1
            if seen[card] > in_common[card]:
                aside[side][place] = f"the other side has no capture on card {card} to match"
                del cards[side][place]
    blocks = {side: [card * crossed for card in cards[side].values()] for side in SIDES}
    return Screening({side: list(cards[side]) for side in SIDES}, aside, blocks, trusted)


def _faults(captures: Sequence[Metadata]) -> dict[int, str]:
    states = [card_states(metadata) for metadata in captures]
    clocks = [state.sm_mhz for each in states for state in each if state.sm_mhz]
    usual_mhz = statistics.median(clocks) if len(captures) > 2 and clocks else 0
    faults = {}
    for place, each in enumerate(states):
        for state in each:
            if state.shared:
                faults[place] = "another process was using the card"
            elif reasons := sorted(state.throttling.keys() - {POWER_CAP}):
                faults[place] = f"the card was throttled ({', '.join(reasons)})"
            elif state.throttling and state.sm_mhz and state.sm_mhz < SLOW_CLOCK * usual_mhz:
                faults[place] = f"the power cap held the clock at {state.sm_mhz:,.0f} MHz, against {usual_mhz:,.0f}"
    return faults
