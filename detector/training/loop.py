"""The training loop: steps, and at intervals a log line, a checkpoint and an evaluation."""

import math
import shlex
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from detector.data.annotations import Annotations
from detector.data.loader import TrainingBatches
from detector.errors import Interrupted
from detector.reports.board import Board
from detector.reports.progress import ProgressBar
from detector.reports.scores import format_scores
from detector.runtime import ranks
from detector.runtime.devices import peak_memory_mib
from detector.runtime.files import write_json
from detector.runtime.log import log
from detector.runtime.prefetch import prefetch
from detector.runtime.stop import Stop
from detector.training.diagnosis import require_healthy
from detector.training.folder import BEST, LAST, METRICS
from detector.training.state import History, training_state
from detector.training.step import Stepper
from detector.training.validation import validate
from detector.weights.checkpoint import Checkpoint

_FEWEST_STEPS_BETWEEN_EVALUATIONS = 50


class Loop:
    """All ranks run it in step, and rank 0 writes."""

    def __init__(
        self, stepper: Stepper, batches: TrainingBatches, val: Annotations, folder: Path, history: History, total: int
    ) -> None:
        self.stepper, self.batches, self.val, self.folder, self.history = stepper, batches, val, folder, history
        self.config, self.total, epoch = stepper.config.train, total, batches.steps_per_epoch
        every = self.config.eval_every
        self.eval_every = epoch * math.ceil(_FEWEST_STEPS_BETWEEN_EVALUATIONS / epoch) if every is None else every
        self.board = Board(folder)
        self.bar = ProgressBar("step", self.total, stepper.steps, visible=ranks.index() == 0)
        self._logged_step, self._saved_step, self._clock = stepper.steps, stepper.steps, time.monotonic()

    def run(self, stop: Stop) -> None:
        stepper, steps = self.stepper, range(self.stepper.steps, self.total)
        loading = prefetch(self.batches.read, steps, stepper.config.data.workers, pin=stepper.device.type == "cuda")
        ranks.on_first(lambda: self.board.start(stepper.steps))
        try:
            with closing(self.bar), loading as loader:
                if self._evaluation_is_due():  # the run was stopped during one
                    self._evaluate()
                while stepper.steps < self.total and not self._out_of_patience():
                    stop.deferred = True
                    stepper.step(next(loader), self.config.learning_rate(stepper.steps, self.total))
                    self.bar.advance()
                    signal = ranks.highest(stop.signal)
                    save = signal or self._evaluation_is_due() or stepper.steps % self.config.checkpoint_every == 0
                    if save or stepper.steps % self.config.log_every == 0 or stepper.steps == steps.start + 1:
                        self._log()
                    if save:
                        self._save_last()
                        stop.deferred = False  # nothing is unsaved now
                        if signal := ranks.highest(stop.signal):
                            raise Interrupted(signal)
                    if self._evaluation_is_due():
                        self._evaluate()
        except Interrupted as error:
            advice = f"Go on with: detector train resume={shlex.quote(str(self.folder))}"
            raise Interrupted(error.signal, f"Interrupted at step {self._saved_step}. {advice}") from None
        self._summarise()

    def _evaluation_is_due(self) -> bool:
        step = self.stepper.steps
        return step > self.history.evaluated_step and (
            step == self.total or step % (self.eval_every or self.total) == 0
        )

    def _out_of_patience(self) -> bool:
        return self.history.evaluations_since_best >= (self.config.patience or math.inf)

    def _log(self) -> None:
        reading, step = self.stepper.read(), self.stepper.steps
        seconds = time.monotonic() - self._clock
        speed = (step - self._logged_step) * self.config.batch_size / seconds
        self.history.seconds += seconds
        loss = sum(reading.losses.values()) if reading.losses else math.nan
        skipped = f", {reading.skipped} skipped" if reading.skipped else ""
        self.bar.show(f"loss {loss:.3f}, {speed:.1f} images/s{skipped}")
        scalars = {
            "loss": loss,
            **reading.losses,
            "lr": self.config.learning_rate(step - 1, self.total),
            "loss_scale": reading.loss_scale,
            "skipped_steps": reading.skipped,
            "images_per_second": speed,
            "peak_memory_mib": peak_memory_mib(self.stepper.device),
        }
        ranks.on_first(lambda: self.board.write(step, {f"train/{name}": value for name, value in scalars.items()}))
        require_healthy(self.stepper, reading, self.batches)
        self._logged_step, self._clock = step, time.monotonic()

    def _evaluate(self) -> None:
        stepper, history, step = self.stepper, self.history, self.stepper.steps
        validation = validate(stepper.scored_model(), self.val, stepper.config, stepper.device)
        metrics, reading = dict(validation.scores.metrics), stepper.read()
        if validation.losses and math.isfinite(loss := sum(validation.losses.values())):
            metrics["loss"] = loss
        ap = metrics["AP"] or 0.0
        improved = ap > history.best_ap
        history.evaluated_step = step
        history.evaluations_since_best = 0 if improved else history.evaluations_since_best + 1
        if improved:
            history.best_ap, history.best_step = ap, step
        history.metrics = {
            **metrics,
            "step": step,
            "best_AP": history.best_ap,
            "best_step": history.best_step,
            "precision": stepper.config.precision,
            "skipped_steps": reading.skipped,
            "lowest_loss_scale": reading.lowest_loss_scale,
            "images_per_second": step * self.config.batch_size / history.seconds,
            "peak_memory_mib": peak_memory_mib(stepper.device),
        }

        def write() -> None:
            if improved:
                self._checkpoint().save(self.folder / BEST)
            write_json(self.folder / METRICS, history.metrics)
            scalars = {f"val/{name}": value for name, value in {**metrics, **validation.losses}.items()}
            scalars |= {f"val_class_AP/{name}": value for name, value in metrics["per_class"].items()}
            self.board.write(step, scalars, validation.pictures)

        ranks.on_first(write)
        self._save_last()
        if step == self.total or self._out_of_patience():
            self.bar.close()
            self.bar.write(format_scores(validation.scores, per_class=len(self.val.classes) <= 20))
        else:
            shown = [f"{name} {metrics[name]:.3f}" for name in ("AP", "AP50", "loss") if metrics.get(name) is not None]
            self.bar.write(f"val at step {step}: {', '.join(shown)}{' (best)' if improved else ''}")

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint.of(self.stepper.scored_model(), self.stepper.config.precision)

    def _save_last(self) -> None:
        def write() -> None:
            replace(self._checkpoint(), training=training_state(self.stepper, self.history)).save(self.folder / LAST)

        ranks.on_first(write)
        self._saved_step, self._clock = self.stepper.steps, time.monotonic()

    def _summarise(self) -> None:
        history = self.history
        if self.stepper.steps < self.total:
            log.info(f"Stopped early: no better AP in {history.evaluations_since_best} evaluations.")
        if skipped := self.stepper.read().skipped:
            log.info(f"{skipped} of {self.stepper.steps} steps were skipped because their gradients were not finite.")
        log.info(f"Best AP {history.best_ap:.3f}, at step {history.best_step}: {self.folder / BEST}")
