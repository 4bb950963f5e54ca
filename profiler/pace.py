"""How many steps of a phase are measured, and how long the card rests after each.

Steps run back to back take a card to its power cap within some 40 ms. Its clock then swings by a tenth, differently
in every process, and every stage swings with it. Rest keeps the mean power under the cap.
"""

from typing import NamedTuple

REST_PER_SECOND_OF_WORK = 2
LONGEST_REST_S = 0.25
PHASE_S = 0.3
FEWEST_STEPS = 4
MOST_STEPS = 20


class Pace(NamedTuple):
    steps: int
    rest_s: float


def choose_pace(step_s: float, steps: int | None = None) -> Pace:
    """Unless `steps` is given, a short step is run more often: it has more noise, and costs less."""
    rest_s = min(REST_PER_SECOND_OF_WORK * step_s, LONGEST_REST_S)
    return Pace(steps or min(max(round(PHASE_S / (step_s + rest_s)), FEWEST_STEPS), MOST_STEPS), rest_s)
