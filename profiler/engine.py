"""Running the steps of a request pattern on a layer stack as an engine would: decode as graphs, the rest eagerly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from profile_run.profiler.measuring import as_graph
from profile_run.profiler.serving import Entry, Pattern, plan_steps, step_phase
from profile_run.profiler.workloads import Request, Stack, Switches


class Engine:
    """Making one runs every shape of step in the pattern once, so that nothing is compiled or captured later."""

    def __init__(self, stack: Stack, switches: Switches, pattern: Pattern) -> None:
        self._stack, self._switches, self._pattern = stack, switches, pattern
        self._graphs: dict[int, tuple[Any, Callable[[], object]]] = {}
        self.tokens_run = 0
        shapes = {(step_phase(pattern, step), *(entry.new for entry in step)): step for step in plan_steps(pattern)}
        pool = torch.cuda.graph_pool_handle()
        for (phase, *_), step in shapes.items():
            if phase == "decode":
                inputs = stack.prepare([Request(entry.client, 1, pattern.longest) for entry in step])
                stack.forward(inputs, switches)
                self._graphs[len(step)] = inputs, as_graph(partial(stack.forward, inputs, switches), pool)
            self.run(step)
        self.tokens_run = 0

    def run(self, step: Sequence[Entry]) -> None:
        requests = [Request(entry.client, entry.new, entry.length) for entry in step]
        if step_phase(self._pattern, step) == "decode":
            inputs, replay = self._graphs[len(step)]
            self._stack.refresh(inputs, requests)
            replay()
        else:
            self._stack.forward(self._stack.prepare(requests), self._switches)
        self.tokens_run += sum(request.new_tokens for request in requests)
        torch.cuda.synchronize()
