"""The training loop: step, validate, save. step.py holds the step itself."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from detector.batch import Batch
from detector.errors import Interrupted, TrainingFailed, UserError
from detector.loading.loader import TrainingBatches
from detector.reports.board import Board
from detector.reports.progress import ProgressBar
from detector.runtime import ranks
from detector.runtime.devices import peak_memory_mib
from detector.runtime.log import log
from detector.runtime.prefetch import prefetch, worker_count
from detector.runtime.stop import Stop
from detector.training.checkpoints import BEST, LAST, Checkpointer, quoted
from detector.training.health import DivergenceTest, require_healthy
from detector.training.resume import CUSTOM_WEIGHTS
from detector.training.schedule import BUDGET_TOLERANCE, Pace, Schedule
from detector.training.step import Stepper
from detector.training.timing import Stopwatch
from detector.training.validation import Validator

_LONG_RUN_SECONDS, _MIN_STEPS_TO_SUGGEST = 30 * 60, 10


@dataclass
class Trainer:
    """All ranks run it together."""

    stepper: Stepper
    batches: TrainingBatches
    schedule: Schedule
    validator: Validator
    checkpointer: Checkpointer
    board: Board
    stopwatch: Stopwatch
    stop: Stop

    def __post_init__(self) -> None:
        self._config, self._first_step = self.stepper.config.train, self.stepper.steps
        self._pace = Pace(self.schedule, self.stepper.config.augment)
        self._bar = ProgressBar("step", self.schedule.known_total(), self._first_step, visible=ranks.index() == 0)
        self._divergence: DivergenceTest | None = None  # made from the first batch
        self._last_line = self._first_step, self.stopwatch.in_steps()
        self._may_suggest_minutes = not self._config.minutes

    def train(self, on_evaluation: Callable[[dict[str, Any]], object] | None = None) -> None:
        """Train until the last step, or until the patience is out."""
        stepper, schedule, self._on_evaluation = self.stepper, self.schedule, on_evaluation
        with self.board, self._saying_how_to_go_on(), closing(self._bar), self._loader() as loader:
            self._begin()
            while (step := stepper.steps) < schedule.total and not self.validator.out_of_patience():
                self.stop.deferred = True  # from here a signal waits until the step is saved
                stepper.step(self._next_batches(loader), schedule.learning_rate(step))
                self._keep_pace(step)

                is_stopping = ranks.highest(self.stop.signal)
                if self._evaluation_is_due() and not is_stopping:
                    self._validate_and_save()
                elif is_stopping or stepper.steps % self._config.checkpoint_every == 0:
                    self._save()
                    self._allow_stopping()
                elif step == self._first_step or stepper.steps % self._config.log_every == 0:
                    self._log()
        self._report_the_end()

    def _validate_and_save(self) -> None:
        """Evaluate, and then save once, with the scores. If the evaluation is cut short, save without them."""
        validator, is_unsaved = self.validator, self._check_unsaved_steps()
        try:
            self._allow_stopping()  # a large split takes longer than a scheduler waits
            with self.stopwatch.timing("validation"):
                scores = validator.evaluate(self.stopwatch.in_steps())
            self.stop.deferred = True
        except BaseException:
            if is_unsaved:
                self.checkpointer.save(validator.history, alone=True)
            raise
        self.checkpointer.save(validator.history)
        self.checkpointer.save_scores(validator.history)
        self._pace.evaluation_done()
        if is_last := self.stepper.steps == self.schedule.total or validator.out_of_patience():
            self._bar.close()
        log.info(validator.describe(scores, in_full=is_last))
        if call := self._on_evaluation:
            ranks.on_first(partial(_tell, call, self.checkpointer.metrics))
        self._allow_stopping()

    def _save(self) -> None:
        if self._check_unsaved_steps():
            self.checkpointer.save(self.validator.history)

    def _check_unsaved_steps(self) -> bool:
        """Say whether there are steps since the last checkpoint, and stop the run if they have made it diverge."""
        if self.stepper.steps == self.checkpointer.saved_step or self._divergence is None:
            return False
        self._log()
        with self.stopwatch.timing("saving"):
            self._divergence.check()
        return True

    def _begin(self) -> None:
        """Take up a resumed run where it was stopped. Its best score counts only with the same val and its weights."""
        history = self.validator.history
        if history.evaluated_step and not self.checkpointer.has_best():
            log.info(f"{self.checkpointer.folder / BEST} is missing, so the best AP and the patience start afresh.")
            self.validator.forget_best()
        elif history.evaluated_step and self.validator.val_has_changed:
            kept = self.checkpointer.set_best_aside(history.best_step)
            log.info(f"val has changed, so the best AP and the patience start afresh. The earlier best is now {kept}")
            self.validator.forget_best()
        runs = ranks.on_first(lambda: self.board.start(self.stepper.steps, history.logger_runs))
        self.validator.history = replace(self.validator.history, logger_runs=runs)
        self.stopwatch.switch_to("steps")
        if self._evaluation_is_due():
            self._validate_and_save()

    def _evaluation_is_due(self) -> bool:
        return self.schedule.evaluation_is_due(self.stepper.steps, self.validator.history.evaluated_step)

    @contextmanager
    def _loader(self) -> Iterator[Iterator[list[Batch]]]:
        device, workers = self.stepper.device, self.stepper.config.data.workers
        on_gpu = device.type == "cuda"
        workers = worker_count(on_gpu) if workers is None else workers
        steps = self.schedule.steps_from(self._first_step)
        with prefetch(partial(_read, self.batches), steps, workers, pin=on_gpu) as batches:
            yield self.stopwatch.waiting_for(batches, partial(_is_idle, device), workers)

    def _next_batches(self, loader: Iterator[list[Batch]]) -> list[Batch]:
        """If any rank cannot read its images, save before the run ends."""
        try:
            batches = ranks.on_each(lambda: next(loader))
        except UserError:
            self._save()
            raise
        if self._divergence is None:
            with self.stopwatch.timing("start_up"):
                self._divergence = DivergenceTest(self.stepper, batches[0])
        return batches

    def _keep_pace(self, step: int) -> None:
        """Time the step, and change the total if the run would end too early or too late for `train.minutes`."""
        self._pace.step_done(step)
        self._bar.advance()
        if not self._config.minutes:
            return
        now = self.stepper.steps, self.validator.history.evaluated_step, self.stopwatch.total()
        total = ranks.highest(self._pace.better_total(*now) if ranks.index() == 0 else 0)
        if total and self.schedule.change_total(total):
            self._bar.set_total(self.schedule.total)

    def _log(self) -> None:
        """Report the steps since the last line, and stop a run whose steps keep failing. Waits for the device."""
        summary, step = self.stepper.read(), self.stepper.steps
        (logged_step, since), self._last_line = self._last_line, (step, self.stopwatch.in_steps())
        if step > logged_step:
            speed = (step - logged_step) * self._config.batch_size / (self._last_line[1] - since)
            loss = sum(summary.losses.values()) if summary.losses else math.nan
            skipped = f", {summary.skipped} skipped" if summary.skipped else ""
            left = self._pace.seconds_left(step, self.validator.history.evaluated_step, self.schedule.total)
            self._bar.show(f"loss {loss:.3f}, {speed:.{1 if speed >= 1 else 2}f} images/s{skipped}", left)
            is_long = self._pace.timed_steps >= _MIN_STEPS_TO_SUGGEST and (left or 0) > _LONG_RUN_SECONDS
            if is_long and self._may_suggest_minutes:
                self._may_suggest_minutes = False
                log.info("This run is long. To fit it to the time that you have, start it with train.minutes=N.")
            scalars = {
                "loss": loss,
                **summary.losses,
                "lr": self.schedule.learning_rate(step - 1),
                "loss_scale": summary.loss_scale,
                "skipped_steps": summary.skipped,
                "images_per_second": speed,
                "peak_memory_mib": peak_memory_mib(self.stepper.device),
            }
            ranks.on_first(lambda: self.board.write(step, {f"train/{name}": value for name, value in scalars.items()}))
        require_healthy(self.stepper, summary, self.batches, self.schedule)

    def _allow_stopping(self) -> None:
        """End the run if any rank has had a signal, and from now on let a signal end it at once."""
        self.stop.deferred = False
        if signal := ranks.highest(self.stop.signal):
            raise Interrupted(signal)

    @contextmanager
    def _saying_how_to_go_on(self) -> Iterator[None]:
        checkpointer, folder = self.checkpointer, self.checkpointer.folder
        advice = f"Go on with: detector train resume={quoted(folder)}"
        if self.stepper.config.weights == CUSTOM_WEIGHTS:
            advice = f"Go on with: detector.train(model=model, resume={str(folder)!r})"
        try:
            try:
                yield
            except KeyboardInterrupt:  # in a program or a notebook, where it can land anywhere in a step
                if ranks.count() == 1 and not self.stepper.is_updating:
                    self._save()
                log.info(f"Interrupted at step {checkpointer.saved_step}. {advice}")
                raise
        except Interrupted as error:
            raise Interrupted(error.signal, f"Interrupted at step {checkpointer.saved_step}. {advice}") from None
        except (UserError, TrainingFailed) as error:
            step = checkpointer.saved_step
            saved = f"{folder / LAST} holds step {step}." if step else "No step has been saved."
            raise type(error)(f"{error}\n{saved} {advice}") from error

    def _report_the_end(self) -> None:
        stepper, history = self.stepper, self.validator.history
        minutes, taken = self._config.minutes, self.stopwatch.total() / 60
        if minutes and stepper.steps > self._first_step and taken > minutes * (1 + BUDGET_TOLERANCE):
            log.warning(f"The run took {taken:.3g} minutes, which is over train.minutes={minutes:g}.")
        if stepper.steps < self.schedule.total:
            log.info(f"Stopped early: no better AP in {history.evaluations_since_best} evaluations.")
        if skipped := stepper.read().skipped:
            log.info(f"{skipped} of {stepper.steps} steps were skipped because their gradients were not finite.")
        if stepper.replayed_steps:
            log.info(f"{stepper.replayed_steps:,} steps were replayed as CUDA graphs.")
        log.info(self.stopwatch.describe())
        best = self.checkpointer.folder / BEST
        log.info(f"Best {history.main_metric} {history.best_ap:.3f}, at step {history.best_step}: {best}")


def _tell(on_evaluation: Callable[[dict[str, Any]], object], metrics: dict[str, Any]) -> None:
    """Keep the caller's function from changing the run's own metrics, and its result from going to the other ranks."""
    on_evaluation(copy.deepcopy(metrics))


def _read(batches: TrainingBatches, step_and_progress: tuple[int, float]) -> list[Batch]:
    return batches.read(*step_and_progress)


def _is_idle(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.current_stream(device).query()
