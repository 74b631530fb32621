"""How many steps a run takes, after which of them it evaluates, and how many fit into `train.minutes`."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from time import monotonic

import numpy as np

from detector.config.data import AugmentConfig
from detector.config.training import TrainConfig
from detector.errors import UserError
from detector.runtime import ranks

MAX_STEPS = 10**8  # also the total of a run with `train.minutes`, until its pace is known
# With progressive resizing these steps run at full size, to measure its speed and to run out of memory early.
_FULL_SIZE_STEPS = range(2, 5)
# Of a run that leaves `eval_every` open.
_MIN_EVAL_INTERVAL = 50
_MAX_EVALUATIONS = 15
_MAX_EVALUATION_SHARE = 0.05  # of the run's time
_INFERENCE_COST = 0.35  # of training on the same image; it serves until an evaluation has been timed
_FIXED_SHARE = 0.2  # of a step at full size, what smaller images make no cheaper; likewise only a first guess
_MIN_TIMED_STEPS, _MIN_MEMORY, _EARLY_STEPS = 2, 4, 20  # steps
# Shares of the budget.
_AIM, BUDGET_TOLERANCE = 0.98, 0.01
_SPENT = 0.9  # a finished run that used less has been given more time
# The plan stands while its error is below this share of the time left, since later changes can make up for that.
_EARLY_TOLERANCE = 0.1


@dataclass(frozen=True)
class Plan:
    """What last.pt holds of a schedule."""

    total: int | None = None
    earlier_plans: tuple[tuple[int, int], ...] = ()


@dataclass
class Schedule:
    """The rate and the image size follow a step's number over the planned total, which `train.minutes` may change."""

    config: TrainConfig
    total: int
    steps_per_epoch: int
    evaluation_cost: float  # a guess, in steps
    earlier_plans: list[tuple[int, int]] = field(default_factory=list)  # (until step, total steps)
    next_to_load: int = 0  # the loader reads ahead, so the steps before this one can no longer change

    @staticmethod
    def of(
        config: TrainConfig, steps_per_epoch: int, val_inputs: int, steps: int, seconds_used: float, stored: Plan
    ) -> "Schedule":
        """Make the plan to start with, before this process knows its pace. A resumed run has `steps` behind it."""
        total = config.steps or max(config.min_steps, config.epochs * steps_per_epoch)
        total = stored.total if config.minutes and stored.total else total
        plans = list(stored.earlier_plans) if total == stored.total else []
        if config.minutes and not steps:
            total, plans = MAX_STEPS, []
        elif config.minutes and steps >= total:
            share_used = seconds_used / (60 * config.minutes)
            total = steps if share_used > _SPENT else min(MAX_STEPS, int(steps * _AIM / share_used))
        if steps > total:
            raise UserError(f"resume: the run is at step {steps}, past the {total} asked for. Raise train.steps.")
        return Schedule(config, total, steps_per_epoch, val_inputs * _INFERENCE_COST / config.batch_size, plans)

    def plan(self) -> Plan:
        return Plan(self.total, tuple(self.earlier_plans))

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

    def change_total(self, total: int) -> bool:
        """Come as close to `total` as the steps allow that are being loaded, and say whether the plan has changed."""
        from_step = ranks.highest(self.next_to_load)
        total = max(total, from_step)
        if from_step >= self.total or total == self.total:  # a loader has already come to the end
            return False
        plans = [(until, earlier) for until, earlier in self.earlier_plans if until < from_step]
        self.earlier_plans, self.total = [*plans, (from_step, self.total_at(from_step - 1))], total
        return True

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
        """Return whether evaluations follow a total that `train.minutes` set, now or before it was resumed."""
        has_budget = bool(self.config.minutes or self.earlier_plans)
        return has_budget and self.config.eval_every is None and not self.config.patience

    def _whole_epochs(self, steps: float) -> int:
        return self.steps_per_epoch * math.ceil(steps / self.steps_per_epoch)


class Pace:
    """Measures how fast a run goes, to predict how long the rest of it takes.

    Costs are in steps at the full image size, so that one measured speed holds for all sizes and for evaluations.
    """

    def __init__(self, schedule: Schedule, augment: AugmentConfig) -> None:
        self.schedule = schedule
        self.timed_steps = -1  # the first also builds kernels and starts workers, so it is not timed
        self._pixel_shares = np.array([augment.scale_at(percent / 100) ** 2 for percent in range(101)])
        self._fixed_share, self._evaluation_cost = _FIXED_SHARE, schedule.evaluation_cost
        self._early_seconds: dict[float, list[float]] = {}  # by the share of pixels
        self._recent = np.zeros(3)  # decaying sums of seconds, steps and shares of pixels
        self._clock = monotonic()

    def step_done(self, step: int) -> None:
        seconds = self._lap()
        self.timed_steps += 1
        if not self.timed_steps:
            return
        pixel_share = self._pixel_shares[int(100 * self.schedule.image_progress(step))]
        kept = 1 - 1 / max(_MIN_MEMORY, self.timed_steps / 5)  # about the last fifth of the run counts
        self._recent = kept * self._recent + (seconds, 1, pixel_share)
        if self.timed_steps <= _EARLY_STEPS:
            self._early_seconds.setdefault(pixel_share, []).append(seconds)
            self._fit_fixed_share()

    def evaluation_done(self) -> None:
        seconds = self._lap()
        if self.timed_steps > 0:
            self._evaluation_cost = seconds / self._full_step_seconds()

    def seconds_left(self, steps: int, evaluated_step: int, total: int) -> float | None:
        """Predict the time from `steps` to the end of a run of `total` steps. None until a step has been timed."""
        if self.timed_steps < 1:
            return None
        cost = (total - steps) * self._step_cost(self._pixel_shares[int(100 * steps / total) :].mean())
        if evaluated_step < total:
            cost += self.schedule.evaluations_left(steps, evaluated_step, total) * self._evaluation_cost
        return float(cost * self._full_step_seconds())

    def better_total(self, steps: int, evaluated_step: int, seconds_used: float) -> int:
        """Return the most steps that fit the budget, or 0 if the current plan is close enough."""
        budget = 60 * (self.schedule.config.minutes or 0)
        available = _AIM * budget - seconds_used
        if self.timed_steps < _MIN_TIMED_STEPS and available > 0:
            return 0

        def needed(total: int) -> float:
            return self.seconds_left(steps, evaluated_step, total) or 0.0

        if abs(needed(self.schedule.total) - available) < max(BUDGET_TOLERANCE * budget, _EARLY_TOLERANCE * available):
            return 0
        return steps + bisect_right(range(steps + 1, MAX_STEPS), available, key=needed)

    def _fit_fixed_share(self) -> None:
        """Compare the steps on the smallest images with those at full size, if there have been both."""
        smallest = min(self._early_seconds)
        if smallest < 1 and 1 in self._early_seconds:
            cost = median(self._early_seconds[smallest]) / median(self._early_seconds[1])
            self._fixed_share = float(np.clip((cost - smallest) / (1 - smallest), 0, 1))

    def _step_cost(self, pixel_share: float) -> float:
        return self._fixed_share + (1 - self._fixed_share) * pixel_share

    def _full_step_seconds(self) -> float:
        seconds, steps, pixel_shares = self._recent
        return seconds / steps / self._step_cost(pixel_shares / steps)

    def _lap(self) -> float:
        start, self._clock = self._clock, monotonic()
        return self._clock - start
