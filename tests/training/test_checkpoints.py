"""What a checkpoint remembers of its run: the best threshold, and how the training images were resized."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import detector
from detector.config.model import ModelConfig
from detector.training import validation
from detector.training.starting_model import training_scale


@pytest.fixture
def keys(shapes, tmp_path):
    data = {"train": shapes / "train.json", "val": shapes / "val.json", "workers": 0}
    return {"data": data, "device": "cpu", "precision": "fp32", "output": tmp_path / "run"}


def findings(model):
    model = detector.load(model) if isinstance(model, Path) else model
    return model.best_threshold, model.training_scale


@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_each_checkpoint_has_the_threshold_of_its_own_evaluation(trained, keys, monkeypatch, before_step, ema_decay):
    validate, given = validation.validate, iter([(0.2, 0.25), (0.1, 0.75), (0.0, None)])

    def with_given_scores(*arguments):
        found, (ap, best) = validate(*arguments), next(given)
        metrics = found.scores.metrics | {"AP": ap, "best_f1_threshold": best and best + 0.125}
        thresholds = np.array([[(best or 0.5) + margin, 1, 1, 1] for margin in (0.125, -0.125)])
        return replace(found, scores=replace(found.scores, metrics=metrics, thresholds=thresholds))

    monkeypatch.setattr(validation, "validate", with_given_scores)
    before_step([1, 5], Mock(side_effect=[KeyboardInterrupt, None, KeyboardInterrupt, None]))
    start = detector.load(trained, min_size=64)
    start.best_threshold, start.training_scale = 0.9, 3.0  # of other weights and other images
    train, folder = {"steps": 6, "eval_every": 2, "ema_decay": ema_decay}, keys["output"]
    with pytest.raises(KeyboardInterrupt):
        detector.train(experiment=None, weights=detector.save(start, folder.with_name("start.pt")), train=train, **keys)
    assert findings(folder / "last.pt") == (None, 0.5)
    with pytest.raises(KeyboardInterrupt):
        detector.train(resume=folder)
    assert (findings(folder / "best.pt"), findings(folder / "last.pt")) == ((0.25, 0.5), (0.75, 0.5))
    detector.train(resume=folder)
    assert (findings(folder / "best.pt"), findings(folder / "last.pt")) == ((0.25, 0.5), (None, 0.5))


def test_a_model_that_is_trained_in_place_gets_them_and_keeps_them_on_resuming(trained, keys):
    model = detector.load(trained, min_size=96)
    run = detector.train(model=model, train={"steps": 1, "ema_decay": 0.9}, **keys)
    scores = detector.evaluate(checkpoint=run.best, device="cpu", output=run.folder.with_name("eval"))
    assert 0.05 < scores["best_f1_threshold"] < 1
    rows = json.loads((run.folder.with_name("eval") / "detections.json").read_bytes())
    below = max(row["score"] for row in rows if row["score"] < scores["best_f1_threshold"] - 1e-6)
    middle = pytest.approx((below + scores["best_f1_threshold"]) / 2, abs=1e-4)
    assert findings(model) == findings(run.best) == (middle, 0.75)
    again = detector.load(trained, min_size=96)
    detector.train(model=again, resume=run.folder)
    assert findings(again) == findings(model)


def test_a_resumed_run_of_an_earlier_format_knows_its_threshold(trained, tmp_path, before_step, stored):
    shutil.copy(trained.parents[1] / "v3/last.pt", tmp_path)
    threshold = stored(tmp_path)["training"]["history"]["metrics"]["best_f1_threshold"]
    shutil.copy(trained.parents[1] / "v3/last.pt", tmp_path / "best.pt")
    before_step([5], Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        detector.train(resume=tmp_path, train={"eval_every": 0})
    assert threshold is not None and findings(tmp_path / "last.pt")[0] == threshold


def test_the_pictures_show_the_detections_from_the_threshold_up(trained, keys, shapes, monkeypatch):
    draw = Mock(wraps=validation.draw_detections)
    monkeypatch.setattr(validation, "draw_detections", draw)
    monkeypatch.setattr(validation, "_PICTURES", len(json.loads((shapes / "val.json").read_bytes())["images"]))
    run = detector.train(experiment=None, weights=trained, train={"steps": 1}, **keys)
    lowest = min(score for call in draw.call_args_list for score in call.args[1].scores.tolist())
    assert lowest == pytest.approx(run.metrics["best_f1_threshold"], abs=1e-4)


@pytest.mark.parametrize(
    ("sizes", "keys", "scale"),
    [
        ([(200, 300), (400, 400), (4000, 3000)], {}, 0.5),
        ([(100, 1200)], {}, 0.25),  # the long side decides
        ([(4000, 3000), (50, 50)], {"tile": 100}, 2),
    ],
)
def test_the_scale_is_the_median_of_the_images_or_that_of_the_tiles(sizes, keys, scale):
    assert training_scale(np.array(sizes), ModelConfig(min_size=200, max_size=300, **keys)) == scale
