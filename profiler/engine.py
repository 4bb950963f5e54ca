"""Running the steps of a request pattern on a layer stack as an engine would: decode as graphs, the rest eagerly.

As under an engine's asynchronous scheduler, the host prepares and launches a step while the one before it runs.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from profile_run.profiler.measuring import Graph, Runner
from profile_run.profiler.serving import Entry, Pattern, plan_steps, step_phase
from profile_run.profiler.workloads import Request, Stack, Switches

IN_FLIGHT = 2


class Engine:
    """Making one runs every shape of step in the pattern once, so that nothing is compiled or captured later."""

    def __init__(self, stack: Stack, switches: Switches, pattern: Pattern) -> None:
        self._stack, self._switches, self._pattern = stack, switches, pattern
        self._input_stream = torch.cuda.Stream()  # a copy from the host waits for all that is ahead of it in its stream
        self._pool = torch.cuda.graph_pool_handle()
        shapes = {(step_phase(pattern, step), *(entry.new for entry in step)): step for step in plan_steps(pattern)}
        # A running graph's inputs cannot be refreshed, so each step in flight has a graph of its own.
        self._graphs = {
            len(step): deque(self._capture(len(step)) for _ in range(IN_FLIGHT))
            for (phase, *_), step in shapes.items()
            if phase == "decode"
        }
        twice = [step for step in shapes.values() for _ in range(IN_FLIGHT if self._decodes(step) else 1)]
        deque(self.run(twice), maxlen=0)

    def run(self, steps: Iterable[Sequence[Entry]]) -> Iterator[float]:
        """For each step, when it ended: in seconds from the start, on the GPU's clock."""
        torch.cuda.synchronize()
        start = _mark()
        in_flight: deque[tuple[torch.cuda.Event, Any]] = deque()  # with the inputs, whose memory must not be reused yet

        def finish_oldest() -> float:
            in_flight[0][0].synchronize()
            return start.elapsed_time(in_flight.popleft()[0]) / 1e3

        for step in steps:
            inputs = self._launch(step)
            in_flight.append((_mark(), inputs))
            if len(in_flight) == IN_FLIGHT:
                yield finish_oldest()
        while in_flight:
            yield finish_oldest()

    def _launch(self, step: Sequence[Entry]) -> Any:
        requests = [Request(entry.client, entry.new, entry.length) for entry in step]
        with torch.cuda.stream(self._input_stream):
            if self._decodes(step):
                self._graphs[len(step)].rotate()
                inputs, forward = self._graphs[len(step)][0]
                self._stack.refresh(inputs, requests)
            else:
                inputs = self._stack.prepare(requests)
                forward = partial(self._stack.forward, inputs, self._switches)
        torch.cuda.current_stream().wait_stream(self._input_stream)
        forward()
        return inputs

    def _capture(self, batch: int) -> tuple[Any, Runner]:
        """On the highest rows and the greatest length, which bound those of every replay."""
        rows = range(self._pattern.concurrency)[-batch:]
        inputs = self._stack.prepare([Request(row, 1, self._pattern.longest) for row in rows])
        forward = partial(self._stack.forward, inputs, self._switches)
        forward()
        return inputs, Graph(forward, self._pool)

    def _decodes(self, step: Sequence[Entry]) -> bool:
        return step_phase(self._pattern, step) == "decode"


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
