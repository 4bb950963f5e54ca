"""How many steps of a phase are measured, and how long the card rests after each.

Steps run back to back take a card to its power cap within some 40 ms. Its clock then swings by a tenth, differently
in every process, and every stage swings with it. Rest keeps the mean power under the cap.
"""

import math
from typing import NamedTuple

REST_PER_SECOND_OF_WORK = 2
LONGEST_REST_S = 0.25
STEPS_OF_ONE_SECOND = 1.4  # and so 8 steps of 30 ms
FEWEST_STEPS = 4
MOST_STEPS = 32


class Pace(NamedTuple):
    steps: int
    rest_s: float


def choose_pace(step_s: float, steps: int | None = None) -> Pace:
    """Unless `steps` is given, it goes by the inverse root of a step's cost, which buys most precision for the time."""
    steps = steps or min(max(round(STEPS_OF_ONE_SECOND / math.sqrt(step_s)), FEWEST_STEPS), MOST_STEPS)
    return Pace(steps, min(REST_PER_SECOND_OF_WORK * step_s, LONGEST_REST_S))
