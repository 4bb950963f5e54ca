"""What each range name in a trace stands for, by the built-in conventions and the user's rules."""

import numpy as np

from . import labels
from .arrays import Numbering, dense_codes
from .labels import StepLabel
from .model import Trace
from .rules import Rules, StagePath, first_match
from .stage_paths import StagePaths

NOT_A_STEP, FALLBACK_STEP, NAMED_STEP = range(3)


class RangeMeanings:
    """The arrays are indexed by name id."""

    def __init__(self, trace: Trace, rules: Rules, paths: StagePaths) -> None:
        self.library_domain = np.zeros(len(trace.names), bool)
        for domain in dense_codes(trace.ranges.domain)[0].tolist():
            self.library_domain[domain] = labels.is_library_domain(trace.names[domain])

        # With emit_nvtx nearly every name is distinct, but few are once the operator's number is gone.
        name_ids = dense_codes(trace.ranges.name)[0]
        numbers = Numbering({"": 0})
        self._number = np.zeros(len(trace.names), np.intp)
        bare_names = (labels.without_operator_details(trace.names[name_id]) for name_id in name_ids.tolist())
        self._number[name_ids] = numbers.of(bare_names)

        self._steps = [_step_of(name, rules) for name in numbers]
        ranks = [
            NOT_A_STEP if step is None else FALLBACK_STEP if step.is_fallback else NAMED_STEP for step in self._steps
        ]
        self.step_rank = np.array(ranks, np.int8)[self._number]
        self.library_name = np.array([labels.is_library_range(name) for name in numbers], bool)[self._number]

        stages = [_stage_of(name, step, rules) for name, step in zip(numbers, self._steps, strict=True)]
        path_ids = {stage: paths.id(stage) for stage in sorted(set(stages))}  # sorted: ties must not follow row order
        self.stage = np.array([path_ids[stage] for stage in stages])[self._number]

    def step(self, name_id: int) -> StepLabel | None:
        return self._steps[self._number[name_id]]


def _step_of(name: str, rules: Rules) -> StepLabel | None:
    if rules.steps and (phase := first_match(rules.steps, name.removesuffix(labels.OPERATOR_MARK))):
        return labels.sized_step(phase, name, is_stage=True)
    return labels.step_label(name)


def _stage_of(name: str, step: StepLabel | None, rules: Rules) -> StagePath:
    if step is not None and not step.is_stage:
        return ()
    name = name.removesuffix(labels.OPERATOR_MARK)
    renamed = first_match(rules.ranges, name) if rules.ranges else None
    return (labels.fold(name) or "(unnamed)",) if renamed is None else renamed
