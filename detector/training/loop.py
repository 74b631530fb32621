"""The training loop: steps, and at intervals a log line, a checkpoint and an evaluation. Rank 0 writes."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from detector.batch import Batch
from detector.errors import Interrupted, TrainingFailed, UserError
from detector.runtime import ranks
from detector.runtime.devices import peak_memory_mib
from detector.runtime.log import log
from detector.runtime.prefetch import prefetch, worker_count
from detector.runtime.stop import Stop
from detector.training.diagnosis import require_healthy
from detector.training.divergence import DivergenceTest
from detector.training.folder import BEST, LAST, quoted
from detector.training.starvation import noting_waits
from detector.training.state import RunState, save_last
from detector.training.validation import evaluate, evaluation_is_due, out_of_patience


def train_steps(run: RunState, stop: Stop) -> None:
    """Train until the last step, or until the patience is out. All ranks call it together."""
    stepper, config = run.stepper, run.stepper.config
    steps = range(stepper.steps, run.total_steps)
    on_gpu = stepper.device.type == "cuda"
    workers = worker_count(on_gpu) if config.data.workers is None else config.data.workers
    with prefetch(run.batches.read, steps, workers, pin=on_gpu) as batches:
        loader = noting_waits(batches, stepper.device, workers)
        if evaluation_is_due(run):  # the run was stopped during one
            evaluate(run)
        for step in steps:
            if out_of_patience(run):
                break
            stop.deferred = True  # from here a signal waits until the step is saved
            stepper.step(_next_batches(run, loader), config.train.learning_rate(step, run.total_steps))
            run.bar.advance()

            stopping = ranks.highest(stop.signal) != 0
            if stopping or evaluation_is_due(run) or stepper.steps % config.train.checkpoint_every == 0:
                _save_progress(run)
                stop.deferred = False
                if signal := ranks.highest(stop.signal):
                    raise Interrupted(signal)
            elif step == steps.start or stepper.steps % config.train.log_every == 0:
                _log_progress(run)
            if evaluation_is_due(run):
                evaluate(run)


def run_to_the_end(run: RunState, stop: Stop) -> None:
    """`train_steps`, and a last word on how it ended."""
    stepper, history = run.stepper, run.history
    try:
        with closing(run.bar), _saving_on_keyboard_interrupt(run):
            ranks.on_first(lambda: run.board.start(stepper.steps))
            train_steps(run, stop)
    except Interrupted as error:
        raise Interrupted(error.signal, f"Interrupted at step {run.saved_step}. {_how_to_go_on(run)}") from None
    except (UserError, TrainingFailed) as error:
        saved = f"{run.folder / LAST} holds step {run.saved_step}." if run.saved_step else "No step has been saved."
        raise type(error)(f"{error}\n{saved} {_how_to_go_on(run)}") from error
    if stepper.steps < run.total_steps:
        log.info(f"Stopped early: no better AP in {history.evaluations_since_best} evaluations.")
    if skipped := stepper.read().skipped:
        log.info(f"{skipped} of {stepper.steps} steps were skipped because their gradients were not finite.")
    log.info(f"Best AP {history.best_ap:.3f}, at step {history.best_step}: {run.folder / BEST}")


@contextmanager
def _saving_on_keyboard_interrupt(run: RunState) -> Iterator[None]:
    """For a program or a notebook, where the interrupt can land anywhere in a step."""
    try:
        yield
    except KeyboardInterrupt:
        if ranks.count() == 1 and not run.stepper.half_updated:
            _save_progress(run)
        log.info(f"Interrupted at step {run.saved_step}. {_how_to_go_on(run)}")
        raise


def _how_to_go_on(run: RunState) -> str:
    return f"Go on with: detector train resume={quoted(run.folder)}"


def _next_batches(run: RunState, loader: Iterator[list[Batch]]) -> list[Batch]:
    """If any rank cannot read its images, save before the run ends."""
    try:
        batches = ranks.on_each(lambda: next(loader))
    except UserError:
        _save_progress(run)
        raise
    run.divergence = run.divergence or DivergenceTest(run.stepper, batches[0])
    return batches


def _save_progress(run: RunState) -> None:
    """Save the steps since the last checkpoint, or stop the run if they have made it diverge."""
    if run.stepper.steps == run.saved_step:
        return
    _log_progress(run)
    if run.divergence and (fault := run.divergence.fault()):
        raise TrainingFailed(
            f"Stopped at step {run.stepper.steps}: training has diverged, so these weights are not saved. {fault}\n"
            "Try a lower train.lr or more train.warmup_steps."
        )
    save_last(run)


def _log_progress(run: RunState) -> None:
    """Report the steps since the last line, and stop a run whose steps keep failing. Waits for the device."""
    reading, step, train = run.stepper.read(), run.stepper.steps, run.stepper.config.train
    if step > run.logged_step:
        seconds = time.monotonic() - run.clock
        run.history.seconds += seconds
        speed = (step - run.logged_step) * train.batch_size / seconds
        loss = sum(reading.losses.values()) if reading.losses else math.nan
        skipped = f", {reading.skipped} skipped" if reading.skipped else ""
        run.bar.show(f"loss {loss:.3f}, {speed:.1f} images/s{skipped}")
        scalars = {
            "loss": loss,
            **reading.losses,
            "lr": train.learning_rate(step - 1, run.total_steps),
            "loss_scale": reading.loss_scale,
            "skipped_steps": reading.skipped,
            "images_per_second": speed,
            "peak_memory_mib": peak_memory_mib(run.stepper.device),
        }
        ranks.on_first(lambda: run.board.write(step, {f"train/{name}": value for name, value in scalars.items()}))
    require_healthy(run.stepper, reading, run.batches)
    run.logged_step, run.clock = step, time.monotonic()
