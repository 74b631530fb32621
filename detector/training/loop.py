"""The training loop: steps, and at intervals a log line, a checkpoint and an evaluation. Rank 0 writes."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from detector.batch import Batch
from detector.errors import Interrupted, TrainingFailed, UserError
from detector.loading.loader import TrainingBatches
from detector.runtime import ranks
from detector.runtime.devices import peak_memory_mib
from detector.runtime.files import write_json
from detector.runtime.log import log
from detector.runtime.prefetch import prefetch, worker_count
from detector.runtime.stop import Stop
from detector.training.budget import keep_to_budget, suggest_minutes, warn_if_over_budget
from detector.training.diagnosis import require_healthy
from detector.training.divergence import DivergenceTest
from detector.training.folder import BEST, LAST, METRICS, quoted
from detector.training.starvation import measure_data_wait
from detector.training.state import RunState, save_last, write_last
from detector.training.validation import evaluate, evaluation_is_due, out_of_patience


def train_steps(run: RunState, stop: Stop) -> None:
    """Train until the last step, or until the patience is out. All ranks call it together."""
    stepper, schedule, config = run.stepper, run.schedule, run.stepper.config
    first_step, on_gpu = stepper.steps, stepper.device.type == "cuda"
    workers = worker_count(on_gpu) if config.data.workers is None else config.data.workers
    with prefetch(partial(_read, run.batches), schedule.steps_from(first_step), workers, pin=on_gpu) as batches:
        loader = measure_data_wait(batches, stepper.device, workers, run.stopwatch)
        run.stopwatch.switch_to("steps")
        if evaluation_is_due(run):  # the run was stopped during one
            _evaluate_and_save(run, stop)
        while (step := stepper.steps) < schedule.total and not out_of_patience(run):
            stop.deferred = True  # from here a signal waits until the step is saved
            stepper.step(_next_batches(run, loader), schedule.learning_rate(step))
            run.pace.step_done(step)
            run.bar.advance()
            if config.train.minutes:
                keep_to_budget(run)

            if ranks.highest(stop.signal):
                _save_progress(run)
                _allow_stopping(stop)
            elif evaluation_is_due(run):
                _evaluate_and_save(run, stop)
            elif stepper.steps % config.train.checkpoint_every == 0:
                _save_progress(run)
                _allow_stopping(stop)
            elif step == first_step or stepper.steps % config.train.log_every == 0:
                _log_and_check_skips(run)


def run_training(run: RunState, stop: Stop) -> None:
    """Run `train_steps`, and say how the run ended and how to go on."""
    was_over = run.stepper.steps == run.history.evaluated_step == run.schedule.total or out_of_patience(run)
    try:
        with closing(run.bar), _saving_on_keyboard_interrupt(run):
            ranks.on_first(lambda: run.board.start(run.stepper.steps))
            train_steps(run, stop)
    except Interrupted as error:
        raise Interrupted(error.signal, f"Interrupted at step {run.saved_step}. {_how_to_go_on(run)}") from None
    except (UserError, TrainingFailed) as error:
        saved = f"{run.folder / LAST} holds step {run.saved_step}." if run.saved_step else "No step has been saved."
        raise type(error)(f"{error}\n{saved} {_how_to_go_on(run)}") from error
    if not was_over:  # a finished run that is queued again changes no file
        run.history.metrics["seconds"] = run.stopwatch.seconds()  # now with the last save
        ranks.on_first(lambda: write_json(run.folder / METRICS, run.history.metrics))
        warn_if_over_budget(run)
    _report_the_end(run)


def _report_the_end(run: RunState) -> None:
    stepper, history = run.stepper, run.history
    if stepper.steps < run.schedule.total:
        log.info(f"Stopped early: no better AP in {history.evaluations_since_best} evaluations.")
    if skipped := stepper.read().skipped:
        log.info(f"{skipped} of {stepper.steps} steps were skipped because their gradients were not finite.")
    if stepper.replayed_steps:
        log.info(f"{stepper.replayed_steps:,} steps were replayed as CUDA graphs.")
    log.info(run.stopwatch.describe())
    log.info(f"Best AP {history.best_ap:.3f}, at step {history.best_step}: {run.folder / BEST}")


@contextmanager
def _saving_on_keyboard_interrupt(run: RunState) -> Iterator[None]:
    """Save on Ctrl-C in a program or a notebook, where the interrupt can land anywhere in a step."""
    try:
        yield
    except KeyboardInterrupt:
        if ranks.count() == 1 and not run.stepper.half_updated:
            _save_progress(run)
        log.info(f"Interrupted at step {run.saved_step}. {_how_to_go_on(run)}")
        raise


def _allow_stopping(stop: Stop) -> None:
    """End the run if any rank has had a signal, and from now on let a signal end it at once."""
    stop.deferred = False
    if signal := ranks.highest(stop.signal):
        raise Interrupted(signal)


def _how_to_go_on(run: RunState) -> str:
    return f"Go on with: detector train resume={quoted(run.folder)}"


def _read(batches: TrainingBatches, step_and_progress: tuple[int, float]) -> list[Batch]:
    return batches.read(*step_and_progress)


def _next_batches(run: RunState, loader: Iterator[list[Batch]]) -> list[Batch]:
    """If any rank cannot read its images, save before the run ends."""
    try:
        batches = ranks.on_each(lambda: next(loader))
    except UserError:
        _save_progress(run)
        raise
    if run.divergence is None:
        with run.stopwatch.timing("start_up"):
            run.divergence = DivergenceTest(run.stepper, batches[0])
    return batches


def _save_progress(run: RunState) -> None:
    """Save the steps since the last checkpoint, if there are any."""
    if run.stepper.steps > run.saved_step:
        _log_and_check_divergence(run)
        save_last(run)


def _evaluate_and_save(run: RunState, stop: Stop) -> None:
    """Evaluate, and then save once, with the scores. If the evaluation is cut short, save without them."""
    if run.stepper.steps > run.saved_step:
        _log_and_check_divergence(run)
    try:
        _allow_stopping(stop)  # a large split takes longer than a scheduler waits
        with run.stopwatch.timing("validation"):
            evaluate(run)
        stop.deferred = True
    except BaseException:
        if ranks.index() == 0 and run.stepper.steps > run.saved_step:
            write_last(run)  # alone, since the other ranks may have ended
        run.saved_step = run.stepper.steps
        raise
    save_last(run)
    run.pace.evaluation_done()
    _allow_stopping(stop)


def _log_and_check_divergence(run: RunState) -> None:
    """Stop the run if the steps since the last checkpoint have made it diverge."""
    _log_and_check_skips(run)
    with run.stopwatch.timing("saving"):
        fault = run.divergence.fault() if run.divergence else None
    if fault:
        raise TrainingFailed(
            f"Stopped at step {run.stepper.steps}: training has diverged, so these weights are not saved. {fault}\n"
            "Try a lower train.lr or more train.warmup_steps."
        )


def _log_and_check_skips(run: RunState) -> None:
    """Report the steps since the last line, and stop a run whose steps keep failing. Waits for the device."""
    summary, step, train = run.stepper.read(), run.stepper.steps, run.stepper.config.train
    if step > run.logged_step:
        seconds = time.monotonic() - run.clock
        run.history.seconds += seconds
        speed = (step - run.logged_step) * train.batch_size / seconds
        loss = sum(summary.losses.values()) if summary.losses else math.nan
        skipped = f", {summary.skipped} skipped" if summary.skipped else ""
        run.bar.show(f"loss {loss:.3f}, {speed:.{1 if speed >= 1 else 2}f} images/s{skipped}", run.seconds_left())
        suggest_minutes(run)
        scalars = {
            "loss": loss,
            **summary.losses,
            "lr": run.schedule.learning_rate(step - 1),
            "loss_scale": summary.loss_scale,
            "skipped_steps": summary.skipped,
            "images_per_second": speed,
            "peak_memory_mib": peak_memory_mib(run.stepper.device),
        }
        ranks.on_first(lambda: run.board.write(step, {f"train/{name}": value for name, value in scalars.items()}))
    require_healthy(run.stepper, summary, run.batches, run.schedule)
    run.logged_step, run.clock = step, time.monotonic()
