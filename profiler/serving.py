"""Continuous batching: which tokens each step runs, and the latencies that a client would see.

A fixed number of clients each send a request as soon as their last one has ended. In a step, every generating request
adds one token, and prompts fill what is left of the token budget in the order in which they came.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from profile_run.analysis.errors import InputError


@dataclass(frozen=True)
class Pattern:
    input_tokens: int = 8192
    output_tokens: int = 1024
    concurrency: int = 16
    requests: int = 32
    step_tokens: int = 8192  # the budget of a step; longer prompts are prefilled in chunks
    decode_only: bool = False  # prompts arrive already in the cache, as on a disaggregated decode worker

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "decode_only" and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")
        if self.step_tokens < self.concurrency:
            raise InputError(f"a step of {self.step_tokens} tokens cannot decode {self.concurrency} requests at once")

    @property
    def longest(self) -> int:
        """The tokens that a request has in the cache at its end. Its last output token is never fed back."""
        return self.input_tokens + self.output_tokens - (not self.decode_only)


class Entry(NamedTuple):
    """A request's part in a step: it adds `new` tokens to reach `length`."""

    request: int
    client: int
    new: int
    length: int


def plan_steps(pattern: Pattern) -> Iterator[list[Entry]]:
    """The generating requests of a step come first. Lengths alone decide the plan, so both sides follow the same."""
    start = pattern.input_tokens * pattern.decode_only
    arrivals = iter(range(pattern.requests))
    clients = zip(range(pattern.concurrency), arrivals, strict=False)
    active = {request: (client, start) for client, request in clients}
    while active:
        budget, step = pattern.step_tokens, []
        for request, (client, length) in active.items():  # the earliest, and so the generating ones, first
            if new := min(max(pattern.input_tokens - length, 1), budget):
                step.append(Entry(request, client, new, length + new))
                budget -= new
        yield step
        for request, client, _, length in step:
            active[request] = client, length
            if length == pattern.longest:
                del active[request]
                if (following := next(arrivals, None)) is not None:
                    active[following] = client, start


def step_phase(pattern: Pattern, step: Sequence[Entry]) -> str:
    generating = sum(entry.length > pattern.input_tokens for entry in step)
    return "decode" if generating == len(step) else "mixed" if generating else "prefill"


def serve(pattern: Pattern, run_steps: Callable[[list[list[Entry]]], Iterable[float]]) -> dict[str, Any]:
    """Serve the pattern, and return its counts and metrics. `run_steps` gives the second at which each step ended."""
    counts = dict.fromkeys(("requests", "input_tokens", "output_tokens"), 0)
    steps = dict.fromkeys(("prefill", "mixed", "decode"), 0)
    sent = dict.fromkeys(range(pattern.concurrency), 0.0)
    first_token: dict[int, float] = {}
    ttft, tpot, latency = [], [], []
    plan = list(plan_steps(pattern))
    ends = list(run_steps(plan))
    for step, now in zip(plan, ends, strict=True):
        steps[step_phase(pattern, step)] += 1
        for request, client, new, length in step:
            if length <= pattern.input_tokens:
                counts["input_tokens"] += new
            if length >= pattern.input_tokens:
                counts["output_tokens"] += 1
                first_token.setdefault(request, now)
            if length == pattern.longest:
                counts["requests"] += 1
                ttft.append(first_token[request] - sent[client])
                latency.append(now - sent[client])
                if pattern.output_tokens > 1:
                    tpot.append((now - first_token[request]) / (pattern.output_tokens - 1))
                sent[client] = now
    medians = {"ttft_ms": ttft, "tpot_ms": tpot, "latency_ms": latency}
    metrics = {
        "duration_s": ends[-1],
        "output_tokens_per_s": counts["output_tokens"] / ends[-1],
        "total_tokens_per_s": (counts["input_tokens"] + counts["output_tokens"]) / ends[-1],
        **{name: 1e3 * statistics.median(seconds) for name, seconds in medians.items() if seconds},
    }
    return {"counts": counts | {f"{phase}_steps": count for phase, count in steps.items()}, "metrics": metrics}
