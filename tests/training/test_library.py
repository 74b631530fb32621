"""`train` as a function in someone else's program."""

import errno
import itertools
import json
import signal
import threading
import warnings
from unittest.mock import Mock

import filelock
import pytest
import torch

from detector import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime.log import log
from detector.training.run import train
from detector.training.step_state import MovingAverage


@pytest.fixture
def keys(shapes, tmp_path):
    model = {"backbone": "resnet10", "stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64}
    model |= {"dcn_stages": [5], "train_proposals": 50, "test_proposals": 20, "roi_samples": 32, "norm": "bn"}

    def keys(name, workers=0, **train):
        data = {"train": str(shapes / "train.json"), "workers": workers}
        train = {"steps": 4, "loss_scale": 16, "ema_decay": 0.9, **train}
        rest = {"weights": None, "device": "cpu", "output": str(tmp_path / name)}
        return {"model": model, "data": data, "train": train, **rest}

    return keys


def test_a_thread_with_workers_gives_the_same_run(keys, assert_same_run, tmp_path):
    runs = []
    with torch.inference_mode():
        runs.append(train(keys("main")))
    thread = threading.Thread(target=lambda: runs.append(train(keys("thread", workers=1))))
    thread.start()
    thread.join()
    first, second = runs
    assert (first.folder, first.best) == (tmp_path / "main", tmp_path / "main" / "best.pt")
    assert first.metrics == json.loads((first.folder / "metrics.json").read_text()) and first.metrics["step"] == 4
    assert_same_run(first.folder, second.folder)


@pytest.mark.slow
def test_the_callers_state_is_left_as_it_was(keys, monkeypatch):
    def state():
        flags = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.is_grad_enabled()
        return torch.get_rng_state().tolist(), flags, list(warnings.filters)

    train(keys("first", steps=1))  # what it imports may add warning filters
    monkeypatch.setattr(signal, "signal", Mock(wraps=signal.signal))
    monkeypatch.setattr(torch.utils.data._utils.signal_handling, "_SIGCHLD_handler_set", False)
    with torch.no_grad():
        before = state()
        train(keys("second", workers=1, steps=1, val_loss=True))
        assert state() == before
    signal.signal.assert_not_called()


def interrupt_call(patch, owner, name, number):
    """Raise KeyboardInterrupt once the call in that step, counted from 1, has done its work."""
    original, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments):
        result = original(*arguments)
        if torch.is_grad_enabled() and next(calls) == number:
            raise KeyboardInterrupt
        return result

    patch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(
    "owner, name, saved",
    [(FasterRCNN, "losses", 3), pytest.param(MovingAverage, "update", 2, marks=pytest.mark.slow)],
)
def test_an_interrupt_saves_the_last_whole_step(keys, stored, assert_same_run, tmp_path, caplog, owner, name, saved):
    chosen = keys("run", checkpoint_every=2)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(log, "propagate", True)
        interrupt_call(patch, owner, name, 4)
        train(chosen)
    assert stored(tmp_path / "run")["training"]["stepper"]["steps"] == saved
    assert f"Interrupted at step {saved}." in caplog.text
    assert_same_run(train({**chosen, "resume": "auto"}).folder, train(keys("whole")).folder)


def test_a_second_run_in_the_process_cannot_enter_a_running_one(keys, before_step):
    before_step([1], lambda: train({**keys("run"), "resume": "auto"}))
    with pytest.raises(UserError, match="another job is writing to"):
        train(keys("run"))


def test_a_file_system_without_locks_is_no_obstacle(keys, monkeypatch):
    monkeypatch.setattr(filelock.FileLock, "acquire", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    assert train(keys("run", steps=1)).best.is_file()
