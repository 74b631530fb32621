"""What a run reports, and the options that steer it."""

import io
import json
import math
import re
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from detector.cli import main
from detector.training import validation
from detector.weights.checkpoint import Checkpoint

TERMS = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")
SCORES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


@pytest.fixture(scope="module")
def fine_tuning(trained, shapes):
    """From a trained detector, so that the scores are not 0."""
    data = [f"data.train={shapes / 'train.json'}", f"data.val={shapes / 'val.json'}", "data.workers=0"]
    return [
        "train",
        "device=cpu",
        "experiment=null",
        f"weights={trained}",
        *data,
        "train.loss_scale=64",
        "train.warmup_steps=0",
    ]


@pytest.fixture(scope="module")
def reported(fine_tuning, tmp_path_factory):
    """A run's folder, and what it printed."""
    folder = tmp_path_factory.mktemp("reported")
    keys = "train.steps=6 train.log_every=2 train.eval_every=4 train.val_loss=true train.ema_decay=0.9 train.lr=3e-4"
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        main([*fine_tuning, *keys.split(), f"output={folder}"])
    return folder, printed.getvalue()


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_without_a_terminal_progress_is_plain_lines(reported, board):
    folder, printed = reported
    lines = re.findall(r"^step (\d)/6, loss ([\d.]+), [\d.]+ images/s(?:, \d\d:\d\d left)?$", printed, re.MULTILINE)
    assert re.findall(r"^step (\d)/6.* left$", printed, re.MULTILINE) == ["2", "4", "6"]  # the first sets no pace
    assert [int(step) for step, _ in lines] == [1, 2, 4, 6] and not re.search("[\r\x1b]", printed)
    logged = [loss for _, loss in board(folder)["train/loss"]]
    assert [float(loss) for _, loss in lines] == pytest.approx(logged, abs=5.1e-4)  # three decimals
    assert re.search(r"^val at step 4: AP 0\.\d+, AP50 [\d.]+, loss [\d.]+ \(best\)$", printed, re.MULTILINE)


def test_in_a_terminal_progress_is_a_bar(run, quick, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    printed = run(*quick, "train.steps=2")
    assert re.search(r"\rstep 2/2 \|.*loss", printed) and "step 1/2, loss" not in printed


def test_tensorboard_gets_the_training_curves(reported, board):
    curves = {tag: dict(points) for tag, points in board(reported[0]).items() if tag.startswith("train/")}
    names = ["loss", *TERMS, "lr", "loss_scale", "skipped_steps", "images_per_second", "peak_memory_mib"]
    assert {tag: list(points) for tag, points in curves.items()} == {f"train/{name}": [1, 2, 4, 6] for name in names}
    for step in (1, 2, 4, 6):
        at = {name: curves[f"train/{name}"][step] for name in names}
        assert at["loss"] == pytest.approx(sum(at[name] for name in TERMS), rel=1e-6)
        assert at["lr"] == pytest.approx(3e-4 * math.cos(math.pi * (step - 1) / 12) ** 2, rel=1e-6)
        assert (at["loss_scale"], at["skipped_steps"]) == (64, 0)
        assert at["images_per_second"] > 0 and 50 < at["peak_memory_mib"] < 50_000


def test_tensorboard_gets_scores_and_pictures(reported, board, shapes):
    events, metrics = board(reported[0]), metrics_of(reported[0])
    expected = {f"val/{name}": metrics[name] for name in ("AP", "AP50", "AR100", "loss")}
    expected |= {f"val_class_AP/{name}": ap for name, ap in metrics["per_class"].items()}
    assert {tag: dict(events[tag])[6] for tag in expected} == pytest.approx(expected, rel=1e-6)
    assert sum(dict(events[f"val/{name}"])[6] for name in TERMS) == pytest.approx(metrics["loss"], rel=1e-6)
    for number in range(1, 5):
        assert [step for step, _ in events[f"detections/{number}"]] == [4, 6]
        picture = Image.open(io.BytesIO(events[f"detections/{number}"][-1][1].encoded_image_string))
        plain = Image.open(shapes / "val" / f"{number:05}.jpg").resize(picture.size)
        changed = (np.abs(np.array(picture, int) - np.array(plain)).max(-1) > 60).mean()
        assert 0.01 < changed < 0.5  # the same image, with boxes on it


@pytest.mark.slow
def test_metrics_are_those_of_the_stored_moving_average(reported, run, shapes, stored, tmp_path):
    folder, metrics = reported[0], metrics_of(reported[0])
    assert (metrics["precision"], metrics["skipped_steps"], metrics["lowest_loss_scale"]) == ("fp16", 0, 64)
    assert metrics["step"] == 6 and metrics["images_per_second"] > 0 and metrics["peak_memory_mib"] > 50
    for name in ("last", "best"):
        run("eval", f"checkpoint={folder / name}.pt", f"data.val={shapes / 'val.json'}", "device=cpu", f"output={name}")
    last, best = metrics_of(tmp_path / "last"), metrics_of(tmp_path / "best")
    assert all(last[key] == metrics[key] for key in (*SCORES, "per_class"))
    assert 0.3 < metrics["AP"] <= metrics["best_AP"] == best["AP"] <= 1
    average, raw = stored(folder)["weights"], stored(folder)["training"]["stepper"]["raw_weights"]
    assert (average["rpn.conv.weight"] - raw["rpn.conv.weight"]).abs().max() > 0


@pytest.mark.slow
def test_validation_loss_follows_the_weights_and_nothing_else(run, fine_tuning, board, tmp_path):
    keys = ["train.eval_every=1", "train.val_loss=true", "train.schedule=constant"]
    run(*fine_tuning, *keys, "train.lr=0", "train.steps=2", "output=run")
    run("train", "resume=run", "train.lr=0.005", "train.steps=3")
    first, second, damaged = (loss for _, loss in board(tmp_path / "run")["val/loss"])
    assert first == second and damaged > 2 * first > 0


@pytest.mark.slow
def test_evaluations_leave_training_alone(run, quick, stored):
    arguments = [*quick, "model.norm=bn", "train.loss_scale=16", "train.steps=3"]
    run(*arguments, "train.eval_every=1", "train.val_loss=true", "output=often")
    run(*arguments, "train.eval_every=0", "output=never")
    weights = stored("often")["weights"]
    torch.testing.assert_close(weights, stored("never")["weights"], rtol=0, atol=0)
    assert weights["backbone.bn1.num_batches_tracked"] == 3  # BatchNorm is trained, on training batches alone
    assert weights["backbone.bn1.running_mean"].abs().min() > 0 and (weights["backbone.bn1.weight"] - 1).abs().min() > 0


@pytest.mark.slow
def test_early_stopping_keeps_the_best_weights(run, quick, stored, tmp_path, monkeypatch):
    validate, scores, weights = validation.validate, iter([0.2, 0.1, 0.4, 0.4, 0.3, 0.1]), []

    def validate_with_given_ap(stepper, *arguments):
        weights.append(stepper.model.rpn.conv.weight.detach().clone())
        found = validate(stepper, *arguments)
        return replace(found, scores=replace(found.scores, metrics={**found.scores.metrics, "AP": next(scores)}))

    monkeypatch.setattr(validation, "validate", validate_with_given_ap)
    arguments = [*quick, "precision=fp32", "train.steps=50", "train.eval_every=1", "output=run", "resume=auto"]
    for patience, step in [(2, 5), (2, 5), (3, 6)]:  # queued again it stays stopped, until the patience is raised
        printed = run(*arguments, f"train.patience={patience}")
        assert f"no better AP in {patience} evaluations" in printed and "Best AP 0.400, at step 3" in printed
        assert metrics_of(tmp_path / "run")["step"] == len(weights) == step
    best = stored("run", "best.pt")["weights"]["rpn.conv.weight"]
    assert [torch.equal(best, weight) for weight in weights] == [False, False, True, False, False, False]


@pytest.mark.slow
def test_a_sweep_gives_each_job_its_folder_and_its_own_run(run, quick, board, assert_same_run, tmp_path):
    arguments = [*quick, "train.steps=2", "train.lr=null", "train.warmup_steps=0", "train.loss_scale=16"]
    run(*arguments, "--multirun", "train.batch_size=1,4", "output=sweep")
    folders = sorted((tmp_path / "sweep").iterdir())
    assert [folder.name for folder in folders] == ["0-train.batch_size=1", "1-train.batch_size=4"]
    assert [board(folder)["train/lr"][0][1] for folder in folders] == pytest.approx([5e-5, 1e-4])  # AdamW: the root
    run(*arguments, "output=alone")
    assert_same_run(folders[1], "alone")


def test_the_wall_time_is_split_and_adds_up_over_a_resume(run, quick, tmp_path):
    began = time.monotonic()
    printed = run(*quick, "output=run")
    elapsed, first = time.monotonic() - began, metrics_of(tmp_path / "run")["seconds"]
    assert re.search(r"Took .+: start-up .+, steps .+, waiting for data .+, validation .+, saving .+\.", printed)
    assert list(first) == ["start_up", "steps", "data", "validation", "saving"]
    assert min(first.values()) > 0 and sum(first.values()) < elapsed
    run("train", "resume=run", "train.steps=12")
    second = metrics_of(tmp_path / "run")["seconds"]
    assert all(second[phase] > first[phase] for phase in ("start_up", "steps", "data", "validation"))


def test_last_is_written_once_for_each_evaluation(run, quick, monkeypatch, stored, tmp_path):
    saved, save = [], Checkpoint.save
    monkeypatch.setattr(Checkpoint, "save", lambda checkpoint, path: saved.append(path.name) or save(checkpoint, path))
    run(*quick, "train.eval_every=2", "train.checkpoint_every=2", "output=run")
    assert saved.count("last.pt") == 3 and stored(tmp_path / "run")["training"]["history"]["evaluated_step"] == 6
