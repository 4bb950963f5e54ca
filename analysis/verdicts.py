"""Whether a difference between before and after is more than noise."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

ERROR_RATE = 0.05
# How far two captures of the same program may differ. Identical runs on an H200 differed by up to 6% on a kernel of
# 6 µs and by under 1% on kernels of 100 µs; these allow 8% and 3.3%.
NOISE_SHARE = 0.03
NOISE_PER_CALL_NS = 300
MOST_NOISE_SHARE = 0.15
FEWEST_FOR_DRIFT = 4
NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True)
class Sample:
    """One capture's means per step, for one row of a comparison."""

    steps: int
    calls: float
    ns: float
    busy_ns: float
    step_deviation_ns: float
    card: str = ""  # only where the sides crossed over several


@dataclass(frozen=True)
class Judgement:
    verdict: str
    interval_ns: tuple[float, float] | None = None  # 95%, of after minus before; only from repeated captures


def clock_drift(changes: Iterable[float]) -> float:
    """The signed share by which many stages moved together, as they do when the clock differs between two captures.

    It is the quartile of the stages' changes that is further from zero. Changes beyond any noise are not the clock's.
    """
    plausible = [change for change in changes if abs(change) < MOST_NOISE_SHARE]
    if len(plausible) < FEWEST_FOR_DRIFT:
        return 0
    lower, _, upper = statistics.quantiles(plausible, method="inclusive")
    return max(lower, upper, key=abs)


def judge(before: Sequence[Sample], after: Sequence[Sample], rows: int, drift: float = 0) -> Judgement:
    """`rows` is how many rows the comparison judges: the more there are, the more chance has to work with."""
    calls = [statistics.fmean(sample.calls for sample in side) for side in (before, after)]
    if not all(calls):
        return Judgement("removed" if calls[0] else "added")
    base, changed = (statistics.fmean(sample.ns for sample in side) for side in (before, after))
    busy_before, busy_after = (statistics.fmean(sample.busy_ns for sample in side) for side in (before, after))
    difference = changed - base
    share = NOISE_SHARE + abs(drift) * (drift * difference > 0)
    noise = min(share * base + NOISE_PER_CALL_NS * min(calls), MOST_NOISE_SHARE * base)
    negligible = NEGLIGIBLE_SHARE * base

    error, freedom = _across_cards(before, after) or _welch([_variance_of_mean(side) for side in (before, after)])
    margin = error * student_t(ERROR_RATE, freedom)
    interval = None
    if len(before) > 1 and len(after) > 1:
        interval = difference - margin, difference + margin
        beyond_chance = abs(difference) > max(negligible, error * student_t(ERROR_RATE / rows, freedom))
        is_real = beyond_chance or abs(difference) - margin > noise
        is_same = abs(difference) + margin <= 2 * negligible
    else:
        if min(sample.steps for sample in (*before, *after)) == 1:
            margin = max(margin, noise)  # a single step shows nothing of how steps vary
        is_real = abs(difference) - margin > noise
        is_same = abs(difference) <= negligible and margin <= noise

    # Overlap can lengthen kernels while it shortens the step, so the busy time has to move the same way.
    if is_real and (busy_after - busy_before) * difference > 0:
        return Judgement("faster" if difference < 0 else "slower", interval)
    return Judgement("same" if is_same else "unclear", interval)


def _across_cards(before: Sequence[Sample], after: Sequence[Sample]) -> tuple[float, int] | None:
    """The standard error and its degrees of freedom where both sides ran on the same cards, equally often.

    What a card adds to both sides cancels in the difference, so only what is left after side and card is noise.
    """
    cards = {sample.card for sample in before}
    if len(cards) < 2 or sorted(sample.card for sample in before) != sorted(sample.card for sample in after):
        return None
    by_card: dict[str, list[float]] = {card: [] for card in cards}
    for side in (before, after):
        mean = statistics.fmean(sample.ns for sample in side)
        for sample in side:
            by_card[sample.card].append(sample.ns - mean)
    freedom = 2 * len(before) - len(cards) - 1
    variance = sum(len(rest) * statistics.pvariance(rest) for rest in by_card.values()) / freedom
    return math.sqrt(2 * variance / len(before)), freedom


def _variance_of_mean(side: Sequence[Sample]) -> tuple[float, int]:
    """With its degrees of freedom. Steps stand in for repeats only where there are none: under a power cap they swing
    by several percent, in a pattern that every process repeats.
    """
    if len(side) == 1:
        return side[0].step_deviation_ns ** 2 / side[0].steps, max(side[0].steps - 1, 1)
    return statistics.variance(sample.ns for sample in side) / len(side), len(side) - 1


def _welch(sides: list[tuple[float, int]]) -> tuple[float, int]:
    """The standard error of a difference of means, and its degrees of freedom, rounded down."""
    variance = sum(part for part, _ in sides)
    if variance == 0:
        return 0.0, 1
    if sides[0][1] == sides[1][1]:  # with sides of one size, Student's test holds even if their variances differ
        return math.sqrt(variance), 2 * sides[0][1]
    return math.sqrt(variance), int(1e-9 + 1 / sum((part / variance) ** 2 / freedom for part, freedom in sides))


@cache
def student_t(error_rate: float, freedom: int) -> float:
    """The t that a Student's t variable exceeds in magnitude with probability `error_rate`."""
    freedom = min(freedom, 200)  # beyond that, t changes by under 1% at the usual rates, and on the safe side
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_probability(angle, freedom) < 1 - error_rate else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _central_probability(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)), by the finite series for whole degrees of freedom."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return (angle + series) * 2 / math.pi if odd else series
