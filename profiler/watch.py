"""Watching the cards while another process runs, and summing up what they did for its saved run."""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from profile_run.analysis.conditions import CardState
from profile_run.analysis.errors import InputError

from .sensors import Reading, Sensors, open_sensors

INTERVAL_S = 0.05


class Watch:
    """Each card's readings with their `time.monotonic()`: one before the run, many during it and one after."""

    def __init__(self, sensors: Sensors) -> None:
        self._sensors = sensors
        self.readings: dict[str, list[tuple[float, Reading]]] = {card: [] for card in sensors}

    def look(self) -> None:
        for card, read in self._sensors.items():
            self.readings[card].append((time.monotonic(), read()))

    def of_worker(self, card: str, start: float, end: float, ours: int = 1) -> list[dict[str, Any]]:
        """The card of a single process, over the time that it measured. `ours` counts it and the idle ones."""
        if card not in self.readings:
            return []
        times, readings = zip(*self.readings[card], strict=True)
        during = [reading for moment, reading in self.readings[card] if start <= moment <= end]
        during = during or [readings[min(range(len(times)), key=lambda index: abs(times[index] - end))]]
        return [_summary(card, during, shared=any((reading.processes or 0) > ours for reading in during))]

    def of_program(self) -> list[dict[str, Any]]:
        """The cards that gained a process. Any number may be the program's, so others show only before and after."""
        cards = []
        for card, timed in self.readings.items():
            first, *readings, last = (reading for _, reading in timed)
            if during := [reading for reading in readings if (reading.processes or 0) > (first.processes or 0)]:
                cards.append(_summary(card, during, shared=bool(first.processes or last.processes)))
        return cards


@contextmanager
def watch_cards() -> Iterator[Watch]:
    with open_sensors() as sensors:
        watch, done = Watch(sensors), threading.Event()

        def keep_looking() -> None:
            while not done.wait(INTERVAL_S):
                watch.look()

        watch.look()
        thread = threading.Thread(target=keep_looking, daemon=True)
        thread.start()
        try:
            yield watch
        finally:
            done.set()
            thread.join()
        watch.look()


def cards_in_use() -> set[str]:
    with open_sensors() as sensors:
        return {card for card, read in sensors.items() if read().processes}


@contextmanager
def alone_on(card: str) -> Iterator[Callable[[], None]]:
    """For a process that already computes on the card: a function that raises `InputError` if another does too."""

    def check() -> None:
        reading = sensors[card]() if card in sensors else None
        if reading and (reading.processes or 0) + reading.lists_this_one > 1:
            raise InputError(
                "another process is using the GPU, so the times would be wrong; "
                "stop it, or choose a free card with CUDA_VISIBLE_DEVICES"
            )

    with open_sensors() as sensors:
        check()
        yield check


def _summary(card: str, readings: Sequence[Reading], shared: bool) -> dict[str, Any]:
    def known(figure: str) -> list[Any]:
        return [value for reading in readings if (value := getattr(reading, figure)) is not None]

    def mean(figure: str) -> int | None:
        return round(statistics.fmean(values)) if (values := known(figure)) else None

    reasons = Counter(reason for each in known("throttling") for reason in each)
    state = CardState(
        card=card,
        readings=len(readings),
        sm_mhz=mean("sm_mhz"),
        lowest_sm_mhz=min(known("sm_mhz"), default=None),
        memory_mhz=mean("memory_mhz"),
        temperature_c=max(known("temperature_c"), default=None),
        power_w=mean("power_w"),
        throttling={reason: count / len(readings) for reason, count in sorted(reasons.items())},
        shared=shared if known("processes") else None,
    )
    return asdict(state)
