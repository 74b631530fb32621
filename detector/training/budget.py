"""`train.minutes`: fitting the number of steps to a budget of wall time."""

from bisect import bisect_right
from dataclasses import replace

from detector.runtime import ranks
from detector.runtime.log import log
from detector.training.folder import write_config
from detector.training.schedule import MAX_STEPS
from detector.training.state import RunState

_MIN_TIMED_STEPS = 2
_LONG_RUN_SECONDS, _MIN_STEPS_TO_SUGGEST = 30 * 60, 10
# Shares of the budget.
_AIM, _TOLERANCE = 0.98, 0.01
_SPENT = 0.9  # a finished run that used less has been given more time
# The plan stands while its error is below this share of the time left, since later changes can make up for that.
_EARLY_TOLERANCE = 0.1


def first_total(minutes: float, steps: int, stored_total: int, seconds_used: float) -> int:
    """Return the total to start with, before this process knows its pace. `steps` are those of a resumed run."""
    if not steps:
        return MAX_STEPS
    if steps < stored_total:
        return stored_total
    share_used = seconds_used / (60 * minutes)
    return steps if share_used > _SPENT else min(MAX_STEPS, int(steps * _AIM / share_used))


def keep_to_budget(run: RunState) -> None:
    """Change the total if the run would end too early or too late, and store the change. All ranks call it together."""
    total = ranks.highest(_better_total(run) if ranks.index() == 0 else 0)
    if not total:
        return
    schedule, config = run.schedule, run.stepper.config
    from_step = ranks.highest(schedule.next_to_load)
    total = max(total, from_step)
    if from_step >= schedule.total or total == schedule.total:  # a loader has already come to the end
        return
    schedule.change_total(total, from_step)
    fitted = replace(config.train, steps=total, earlier_plans=tuple(schedule.earlier_plans))
    run.stepper.config = replace(config, train=fitted)
    run.bar.set_total(total)
    ranks.on_first(lambda: write_config(run.folder, run.stepper.config))


def suggest_minutes(run: RunState) -> None:
    """Name the key, once, in a run that will take long."""
    if run.minutes_hint_shown or run.stepper.config.train.minutes or run.pace.timed_steps < _MIN_STEPS_TO_SUGGEST:
        return
    if (run.seconds_left() or 0) > _LONG_RUN_SECONDS:
        run.minutes_hint_shown = True
        log.info("This run is long. To fit it to the time that you have, start it with train.minutes=N.")


def warn_if_over_budget(run: RunState) -> None:
    minutes, taken = run.stepper.config.train.minutes, run.stopwatch.total() / 60
    if minutes and taken > minutes * (1 + _TOLERANCE):
        log.warning(f"The run took {taken:.3g} minutes, which is over train.minutes={minutes:g}.")


def _better_total(run: RunState) -> int:
    """Return the most steps that fit the budget, or 0 if the current plan is close enough."""
    steps, budget = run.stepper.steps, 60 * (run.stepper.config.train.minutes or 0)
    available = _AIM * budget - run.stopwatch.total()
    if run.pace.timed_steps < _MIN_TIMED_STEPS and available > 0:
        return 0

    def needed(total: int) -> float:
        return run.seconds_left(total) or 0.0

    if abs(needed(run.schedule.total) - available) < max(_TOLERANCE * budget, _EARLY_TOLERANCE * available):
        return 0
    return steps + bisect_right(range(steps + 1, MAX_STEPS), available, key=needed)
