"""How many steps a run takes, and after which of them it evaluates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from detector.config.training import TrainConfig

MAX_STEPS = 10**8  # also the total of a run with `train.minutes`, until its pace is known
# With progressive resizing these steps run at full size, to measure its speed and to run out of memory early.
_FULL_SIZE_STEPS = range(2, 5)
# Of a run that leaves `eval_every` open.
_MIN_EVAL_INTERVAL = 50
_MAX_EVALUATIONS = 15
_MAX_EVALUATION_SHARE = 0.05  # of the run's time


@dataclass
class Schedule:
    """The rate and the image size follow a step's number over the planned total, which `train.minutes` may change."""

    config: TrainConfig
    total: int
    steps_per_epoch: int
    evaluation_cost: float  # a guess, in steps
    earlier_plans: list[tuple[int, int]] = field(default_factory=list)  # (until step, total steps)
    next_to_load: int = 0  # the loader reads ahead, so the steps before this one can no longer change

    def known_total(self) -> int | None:
        return None if self.total == MAX_STEPS else self.total

    def total_at(self, step: int) -> int:
        return next((total for until, total in self.earlier_plans if step < until), self.total)

    def image_progress(self, step: int) -> float:
        """Return the point of the run, from 0 to 1, whose image size this step has."""
        return 1.0 if step in _FULL_SIZE_STEPS else step / self.total_at(step)

    def learning_rate(self, step: int) -> float:
        return self.config.learning_rate(step, self.total_at(step))

    def steps_from(self, first: int) -> Iterator[tuple[int, float]]:
        """Yield each step with its `image_progress`, until the total as it is by then."""
        self.next_to_load = first
        while (step := self.next_to_load) < self.total:
            self.next_to_load += 1
            yield step, self.image_progress(step)

    def change_total(self, total: int, from_step: int) -> None:
        plans = [(until, earlier) for until, earlier in self.earlier_plans if until < from_step]
        self.earlier_plans, self.total = [*plans, (from_step, self.total_at(from_step - 1))], total

    def evaluation_is_due(self, steps: int, evaluated_step: int) -> bool:
        """Return whether to evaluate now that `steps` are done."""
        if steps <= evaluated_step:
            return False
        if steps == self.total:
            return True
        total = self.total_at(steps - 1)
        interval = self.evaluation_interval(total)
        if not self._has_time_budget():
            return steps % interval == 0
        return steps - evaluated_step >= interval and total - steps >= interval / 2

    def evaluations_left(self, steps: int, evaluated_step: int, total: int) -> int:
        """Count the evaluations still to come if the run ends at `total`, the last one among them."""
        interval = self.evaluation_interval(total)
        if not self._has_time_budget():
            return 1 + max(0, (total - 1) // interval - max(evaluated_step, steps - 1) // interval)
        first = max(steps, evaluated_step + interval)
        return 1 + max(0, math.floor((total - interval / 2 - first) / interval) + 1)

    def evaluation_interval(self, total: int) -> int:
        if self.config.eval_every is not None:
            return self.config.eval_every or total
        if self.config.patience:  # it counts evaluations, so they must not grow rarer in a longer run
            return self._whole_epochs(_MIN_EVAL_INTERVAL)
        affordable = min(self.evaluation_cost / _MAX_EVALUATION_SHARE, total / 2)
        interval = max(_MIN_EVAL_INTERVAL, total / _MAX_EVALUATIONS, affordable)
        # A budget needs one evaluation on the way, to learn how long the last will take.
        return math.ceil(min(interval, total / 2)) if self._has_time_budget() else self._whole_epochs(interval)

    def _has_time_budget(self) -> bool:
        """Return whether evaluations follow a total that `train.minutes` set, in this run or in the one it repeats."""
        has_budget = bool(self.config.minutes or self.earlier_plans)
        return has_budget and self.config.eval_every is None and not self.config.patience

    def _whole_epochs(self, steps: float) -> int:
        return self.steps_per_epoch * math.ceil(steps / self.steps_per_epoch)
