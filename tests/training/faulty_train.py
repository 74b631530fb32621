"""`python faulty_train.py FAULT train ARGUMENTS`: the command line, with a fault set off at an exact moment.

FAULT is Python that calls the functions below, like "in_step(3, kill)". Steps count from 0 and calls from 1.
"""

import fcntl
import itertools
import math
import multiprocessing
import os
import resource
import signal
import sys
import termios
import time
from pathlib import Path

import torch

from detector.batch import Batch
from detector.cli import main
from detector.datasets.annotations import Annotations
from detector.loading import loader
from detector.reports.board import Board
from detector.runtime import prefetch
from detector.training import validation
from detector.training.step import Stepper

RANK = int(os.environ.get("RANK", 0))
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def send(name, group=False, times=1):
    def action():
        for _ in range(times):
            (os.killpg if group else os.kill)(os.getsid(0), signal.Signals[name])

    return action


def in_a_terminal():
    """Make a new terminal this session's own. Returns the action of closing its window."""
    window, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for stream in (1, 2):
        os.dup2(terminal, stream)
    return lambda: os.close(window)


def kill_a_worker():
    worker = multiprocessing.active_children()[0]
    worker.kill()
    worker.join()


def fill_disk():
    """No file can grow from here on."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def pause():
    """Until SIGUSR2."""
    woken = []
    signal.signal(signal.SIGUSR2, lambda *_: woken.append(True))
    os.write(1, b"paused\n")
    while not woken:
        time.sleep(0.01)


def before(owner, name, action, when):
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        if when(*arguments):
            action()
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def on_call(number):
    calls = itertools.count(1)
    return lambda *_: next(calls) == number


def in_step(step, action, calls=1):
    """Once that many Python calls and returns have passed since the step began."""
    due = on_call(calls)

    def count(*_):
        if due():
            sys.setprofile(None)
            action()

    before(Stepper, "step", lambda: sys.setprofile(count), lambda stepper, *_: stepper.steps == step)


def in_save(name, number, action, fraction=0.5):
    """With that fraction of the file written."""
    due = on_call(number)

    def write_bytes(path, content):
        with path.open("wb", buffering=0) as file:
            written = file.write(content[: int(fraction * len(content))])
            if path.name.endswith(name) and due():
                action()
            file.write(content[written:])

    Path.write_bytes = write_bytes


def in_evaluation(number, action):
    before(validation, "draw_detections", action, on_call(number))


def as_tensorboard_opens(action):
    before(Board, "start", action, on_call(1))


def as_a_worker_starts(action):
    before(prefetch, "_prepare_worker", action, lambda worker, *_: worker == 0)


def change_batches(change, steps):
    original = Stepper.step

    def step(stepper, batches, rate):
        original(stepper, [change(batch) for batch in batches] if stepper.steps in steps else batches, rate)

    Stepper.step = step


def poisoned(batch):
    return batch._replace(images=torch.full(batch.images.shape, math.inf))


def without_boxes(batch):
    return Batch(batch.images, batch.sizes, batch.gt_boxes * 0, batch.gt_labels * 0)


def poison_reads():
    """Unlike `change_batches`, this also reaches the diagnosis."""
    original = loader.TrainingBatches.read
    loader.TrainingBatches.read = lambda batches, *when: [poisoned(batch) for batch in original(batches, *when)]


def replay_graphs():
    """Says how many have proven themselves at each reading."""
    from tests.training.recording import with_graphs

    with_graphs().start()
    original = Stepper.read

    def read(stepper):
        os.write(1, b"%d proven\n" % sum(graph.verified for graph in stepper.replayer.graphs.values()))
        return original(stepper)

    Stepper.read = read


def lose_images():
    """From now on this process finds none."""
    Annotations.path = lambda annotations, index: Path("lost.jpg")


def forbid_writing():
    def refuse(event, arguments):
        writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and isinstance(arguments[0], str | Path) and Path(arguments[0]).resolve().is_relative_to(Path.cwd()):
            raise AssertionError(f"rank {RANK} writes {arguments[0]}")

    sys.addaudithook(refuse)


def keep_weights(path):
    """This rank's own weights at the end."""
    original = Stepper.read

    def read(stepper):
        torch.save(dict(stepper.model.named_parameters()), path)
        return original(stepper)

    Stepper.read = read


def start(fault, arguments):
    if arguments[0] == "torchrun":
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *arguments[1:]])
    torch.set_num_threads(1)
    exec(fault)
    main(arguments)


def start_forked(fault, arguments, folder, output, environment):
    """In a copy of a process that has already imported torch, make it look like one that a shell has started."""
    global RANK
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    RANK = int(os.environ.get("RANK", 0))
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    output.close()
    sys.stdout, sys.stderr = os.fdopen(1, "w", closefd=False), os.fdopen(2, "w", 1, closefd=False)
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    start(fault, arguments)


if __name__ == "__main__":
    start(sys.argv[1], sys.argv[2:])
elif __name__ == "forked":
    start_forked(*globals()["JOB"])
