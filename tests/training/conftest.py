import multiprocessing
import os
import runpy
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detector.training.step import Stepper

FAULTY_TRAIN = str(Path(__file__).with_name("faulty_train.py"))
SECONDS_UNTIL_HUNG = 180


class Job:
    """A real process in a session of its own. It is forked from one that has imported torch, which saves seconds."""

    def __init__(self, folder, arguments, fault="", environment=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["detector.cli.commands", "detector.training.run", "torch._dynamo"])
        self.pipe, output = context.Pipe(duplex=False)
        job = fault, [str(argument) for argument in arguments], folder, output, environment or {}
        self.process = context.Process(target=runpy.run_path, args=(FAULTY_TRAIN, {"JOB": job}, "forked"))
        self.process.start()
        output.close()
        self.printed = ""

    def read_until(self, text=None):
        """With no text, until the last process that holds the pipe has ended, so an orphaned worker fails the test."""
        deadline = time.monotonic() + SECONDS_UNTIL_HUNG
        while text is None or text not in self.printed:
            ready = select.select([self.pipe], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready, f"still running:\n{self.printed}"
            chunk = os.read(self.pipe.fileno(), 2**16)
            if not chunk:
                assert text is None, self.printed
                self.pipe.close()
                return
            self.printed += chunk.decode(errors="replace")

    def finish(self, status=0):
        if not self.pipe.closed:
            self.read_until()
        self.process.join(SECONDS_UNTIL_HUNG)
        assert self.process.exitcode == status and "Traceback" not in self.printed, self.printed
        return self.printed

    def stop(self):
        if not self.pipe.closed or self.process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


def _launcher(folder):
    jobs = []

    def launch(*arguments, fault="", environment=None):
        jobs.append(Job(folder, arguments, fault, environment))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.stop()


@pytest.fixture
def launch(tmp_path):
    """Start the command line in tmp_path as a Job, with one of faulty_train.py's faults."""
    yield from _launcher(tmp_path)


@pytest.fixture(scope="module")
def launch_once(tmp_path_factory):
    yield from _launcher(tmp_path_factory.mktemp("jobs"))


@pytest.fixture(scope="session")
def stateful(quick):
    """12 steps over three epochs, with every kind of state: BatchNorm, EMA, and a loss scale that has to fall."""
    keys = "train.steps=12 train.checkpoint_every=2 train.eval_every=5 train.ema_decay=0.9 train.loss_scale=262144"
    return [*quick, *keys.split(), "model.norm=bn", "augment.color=0.2", "train.val_loss=true"]


@pytest.fixture(scope="session")
def stored():
    return lambda folder, name="last.pt": torch.load(Path(folder, name), weights_only=True)


@pytest.fixture(scope="session")
def assert_same_run(stored):
    """Bit for bit: weights, optimiser, scaler, counters, the best weights and the scores."""

    def state(folder):
        last = stored(folder)
        history = last["training"]["history"]
        scores = [history[key] for key in ("best_ap", "best_step", "evaluated_step", "evaluations_since_best")]
        scores += [history["metrics"].get(key) for key in ("AP", "loss")]
        return [last["weights"], last["training"]["stepper"], stored(folder, "best.pt")["weights"], scores]

    return lambda folder, other: torch.testing.assert_close(state(folder), state(other), rtol=0, atol=0)


@pytest.fixture(scope="session")
def board():
    """From a run's folder to what TensorBoard shows: per tag, the (step, value or picture) pairs."""

    def read(folder):
        events = EventAccumulator(str(folder), {"scalars": 0, "images": 0}).Reload()
        scalars = {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        return scalars | {tag: [(one.step, one) for one in events.Images(tag)] for tag in events.Tags()["images"]}

    return read


NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def before_step(monkeypatch):
    """Call `action` before each of `steps`, counted from 0, of a run in this process."""

    def arrange(steps, action):
        step = Stepper.step

        def preceded(stepper, *arguments):
            if stepper.steps in steps:
                action()
            step(stepper, *arguments)

        monkeypatch.setattr(Stepper, "step", preceded)

    return arrange
