"""Counts are not cut short in silence: by a cap, by shrinking the image, or by the wrong threshold."""

import csv
import json

import pytest
import torch
from torchvision.ops import box_iou

import detector
from detector.loading.decoding import decode_image

CAPS = {"max_detections": 5000, "test_proposals": 5000, "test_candidates": 10000}
WHOLE = {"min_size": 1024, "max_size": 1024}


@pytest.fixture(scope="module")
def crowd(shapes):
    """64 of the model's images side by side, and the boxes of their objects."""
    content = json.loads((shapes / "train.json").read_bytes())
    picture, boxes = torch.zeros(3, 1024, 1024, dtype=torch.uint8), []
    for number in range(64):
        image, left, top = content["images"][number % 22], number % 8 * 128, number // 8 * 128
        picture[:, top : top + 128, left : left + 128] = decode_image(shapes / image["file_name"]).pixels
        own = [row["bbox"] for row in content["annotations"] if row["image_id"] == image["id"]]
        boxes += [[left + x, top + y, left + x + width, top + y + height] for x, y, width, height in own]
    return picture, torch.tensor(boxes)


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr("detector.runtime.log.log.warning", (notes := []).append)
    return notes


def count(model, image, **keys):
    return int((detector.predict(model, image, **keys)[0]["scores"] >= 0.5).sum())


def recall(model, crowd, **keys):
    [found] = detector.predict(model, crowd[0], **keys)
    return float((box_iou(crowd[1], found["boxes"][found["scores"] >= 0.5]) > 0.5).any(1).float().mean())


@pytest.mark.parametrize("cap, low", [("max_detections", 30), ("test_proposals", 40), ("test_candidates", 60)])
def test_a_cap_is_raised_unless_the_user_set_it(trained, crowd, notes, tmp_path, cap, low):
    stored = detector.save(detector.load(trained, **WHOLE, **CAPS | {cap: low}), tmp_path / "low.pt")
    assert recall(stored, crowd) > 0.98 and not notes
    for model, keys in ((stored, {cap: low}), (detector.load(stored, **{cap: low}), {})):
        assert recall(model, crowd, **keys) < 0.75 and f"model.{cap}={low}" in notes.pop()


def test_a_cap_that_cuts_only_low_scores_is_neither_raised_nor_named(trained, shapes, notes, tmp_path):
    stored = detector.save(detector.load(trained, score_threshold=0, max_detections=12), tmp_path / "low.pt")
    model, calls = detector.load(stored), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert [len(found["boxes"]) for found in detector.predict(model, shapes / "val")] == [12] * len(calls) == [12] * 7
    detector.predict(model, shapes / "val", max_detections=12)
    assert not notes


def test_tiles_need_no_key_for_the_caps(trained, crowd, notes):
    image, _ = crowd
    assert count(trained, image, tile=128) == count(trained, image, tile=128, max_detections=5000) > 100 and not notes
    assert count(trained, image, tile=128, max_detections=50) == 50 and "max_detections=50" in notes[0]


@pytest.mark.slow
def test_an_onnx_file_says_that_its_caps_bind(trained, crowd, shapes, notes, tmp_path):
    pytest.importorskip("onnxscript")
    image, _ = crowd
    path = detector.export(checkpoint=trained, format="onnx", model=WHOLE | {"max_detections": 200}, output=tmp_path)
    sparse = torch.zeros_like(image) + image[:, :1, :1]
    sparse[:, :128, :128] = image[:, :128, :128]
    assert count(path, sparse) and not notes
    assert count(path, image) <= 100 and "test_proposals=100. Export the model again" in notes[0]


@pytest.fixture(scope="module")
def resumed(trained, shapes, tmp_path_factory):
    """A run of this release, with the weights of the stored model."""
    data = {"train": shapes / "train.json", "val": shapes / "val.json", "workers": 0}
    train, output = {"steps": 1, "lr": 1e-12}, tmp_path_factory.mktemp("run")
    return detector.train(
        experiment=None, weights=trained, data=data, train=train, precision="fp32", device="cpu", output=output
    )


def test_a_larger_scene_is_named_once_with_its_tile(resumed, crowd, shapes, notes):
    image, _ = crowd
    detector.predict(resumed.best, [shapes / "val", image[:, :200, :200]])
    assert not notes
    detector.predict(resumed.best, [image, image])
    assert len(notes) == 1 and "8.0 times" in notes[0] and "model.tile=128" in notes[0]
    assert recall(resumed.best, crowd) < 0.2 and recall(resumed.best, crowd, tile=128) > 0.8


def test_the_best_threshold_is_stored_and_counts_by_default(run, resumed, trained, shapes, tmp_path):
    best = resumed.metrics["best_f1_threshold"]
    scores = torch.cat([found["scores"] for found in detector.predict(resumed.best, shapes / "val")])
    expected = int((scores >= best - 1e-5).sum())
    assert expected != (scores >= 0.5).sum() and expected < len(scores)
    exported = detector.export(checkpoint=resumed.best, output="shipped")
    own = detector.load(exported)
    own.score_threshold = "best"
    keys = {"score_threshold": "best"}
    for model, more in ((resumed.best, keys), (exported, keys), (detector.load(exported, **keys), {}), (own, {})):
        assert sum(len(found["boxes"]) for found in detector.predict(model, shapes / "val", **more)) == expected
    for output, more in (("default", []), ("asked", ["model.score_threshold=best"])):
        printed = run("predict", f"checkpoint={exported}", f"source={shapes / 'val'}", f"output={output}", *more)
        _, *rows = csv.reader((tmp_path / output / "counts.csv").read_text(encoding="utf-8-sig").splitlines())
        assert sum(int(cell) for row in rows for cell in row[1:]) == expected
        assert printed.splitlines()[-1].startswith(f"{expected} ")
    arguments = f"checkpoint={trained}", f"source={shapes / 'val'}", "model.score_threshold=best"
    assert "none stored" in run("predict", *arguments, status=2)
    assert "what training finds out" in run("train", "experiment=demo", "model.score_threshold=best", status=2)
