"""Diverged weights never replace healthy ones."""

import json
import math
import shutil
import signal
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from detector.cli import main
from detector.errors import TrainingFailed
from detector.training.health import DivergenceTest
from detector.training.run import train

RECKLESS = ["train", "resume=run", "train.steps=40", "train.lr=1", "train.warmup_steps=0"]


@pytest.fixture(scope="module")
def healthy(trained, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    keys = "train device=cpu data.workers=0 train.loss_scale=64 train.steps=1 train.batch_size=2"
    main(
        [
            *keys.split(),
            "experiment=null",
            f"weights={trained}",
            f"data.train={shapes / 'train.json'}",
            f"output={folder}",
        ]
    )
    return folder


@pytest.fixture
def unchanged(healthy, tmp_path):
    """Makes tmp_path/run, and tells whether its checkpoints are still the same."""
    folder = shutil.copytree(healthy, tmp_path / "run")
    return lambda: all((folder / name).read_bytes() == (healthy / name).read_bytes() for name in ("last.pt", "best.pt"))


@pytest.mark.parametrize(
    "keys",
    [
        "train.checkpoint_every=10",  # before enough steps were skipped to stop the run
        "train.eval_every=2 precision=fp32",  # no step is skipped, and all is finite
        pytest.param("train.lr=0.1 train.checkpoint_every=30 precision=fp32", marks=pytest.mark.slow),  # it settles
    ],
)
def test_not_on_schedule_and_a_sane_rate_trains_on(run, unchanged, tmp_path, keys):
    printed = run(*RECKLESS, *keys.split(), status=1)
    assert "training has diverged" in printed and "run/last.pt holds step 1." in printed and unchanged()
    assert "skipped" not in run("train", "resume=run", "train.steps=2", "train.lr=1e-4")
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["AP"] > 0.3


def test_not_on_ctrl_c_in_the_very_step_that_does_the_damage(run, unchanged, before_step):
    before_step([1], lambda: signal.raise_signal(signal.SIGINT))
    assert "Stopped at step 2: training has diverged" in run(*RECKLESS, status=1) and unchanged()


def test_not_on_a_keyboard_interrupt(unchanged, before_step, tmp_path):
    before_step([2], Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(TrainingFailed, match=r"last\.pt holds step 1\."):
        train({"resume": tmp_path / "run", "train": {"steps": 9, "lr": 1, "warmup_steps": 0}})
    assert unchanged()


def test_a_run_that_diverges_before_its_first_checkpoint_says_so(run, quick, tmp_path):
    assert "No step has been saved" in run(*quick, "train.lr=10", "train.steps=2", "precision=fp32", status=1)
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(
    "losses, peak, diverged",
    [
        ([2.2, 0.4, 0.9], 30, False),  # noise, and a hard batch
        ([0.01, 0.01, 3], 3, False),  # a batch that was learnt by heart
        ([500, 600, 90], 900, False),  # a start from unsuitable weights
        ([2.2, 2, 0.9], 1e4, False),  # a spike that has passed
        ([2.2, 0.4, 0.9], 1e4, True),
        ([0.4, 9, 80], 80, True),  # a rise in small stages
        ([0.4, 0.4, math.nan], 1, True),
    ],
)
def test_what_counts_as_diverged(losses, peak, diverged, monkeypatch):
    monkeypatch.setattr("detector.training.health.trial_loss", Mock(side_effect=losses))
    test = DivergenceTest(Mock(log=Mock(take_peak_loss=Mock(side_effect=[0, peak]))), None)
    test.check()
    with pytest.raises(TrainingFailed, match="has diverged") if diverged else nullcontext():
        test.check()
