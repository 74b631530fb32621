"""Measuring how fast a run goes, to predict how long the rest of it takes."""

from statistics import median
from time import monotonic

import numpy as np

from detector.config.data import AugmentConfig
from detector.training.schedule import Schedule

INFERENCE_COST = 0.35  # of training on the same image; it serves until an evaluation has been timed
_FIXED_SHARE = 0.2  # of a step at full size, what smaller images make no cheaper; likewise only a first guess
_MIN_MEMORY = 4  # steps
_EARLY_STEPS = 20


class Pace:
    """Costs are in steps at the full image size, so that one measured speed holds for all sizes and for evaluations."""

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
