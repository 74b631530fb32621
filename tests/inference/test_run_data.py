"""What `eval` and `predict` take over from training."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.config.data import DataConfig
from detector.datasets import annotations
from detector.datasets.splits import load_splits
from detector.loading.decoding import decode_image
from detector.portable.images import decode_array
from detector.portable.pixels import ReadOptions


def test_eval_scores_the_tenth_that_training_held_out(run, quick, shapes, tmp_path):
    whole = shapes / "val.json"
    val = load_splits(DataConfig(train=str(whole)), seed=0).val
    run(
        *quick,
        f"data.train={whole}",
        "train.steps=1",
        "data.rename={circle:ball}",
        "data.classes=[ball,square]",
        "output=run",
    )
    keys = "checkpoint=run", "data.workers=0", "device=cpu", "model.score_threshold=0"
    trained_on = json.loads((tmp_path / "run/metrics.json").read_text())
    for name, more in (("stored", []), ("named", [f"data.train={whole}"]), ("as_val", [f"data.val={whole}"])):
        assert "held out" in run("eval", *keys, f"output={name}", *more)
        found = json.loads((tmp_path / name / "detections.json").read_text())
        assert {row["image_id"] for row in found} == set(val.image_ids.tolist())
        assert list(json.loads((tmp_path / name / "metrics.json").read_text())["per_class"]) == ["ball", "square"]
    assert list(trained_on["per_class"]) == ["ball", "square"]


def test_one_rule_for_16_bits_serves_every_command(run, quick, trained, tmp_path, monkeypatch):
    values = np.full((64, 64), 7410, np.uint16)
    values[20:60, 10:50] = 7540
    for name in "ab":
        Image.fromarray(values).save(tmp_path / f"{name}.png")
    (tmp_path / "set.csv").write_text("file,x1,y1,x2,y2\na.png,10,20,50,60\nb.png,10,20,50,60")
    rules = []
    monkeypatch.setattr(
        annotations, "decode_array", lambda *given: rules.append(given[1].contrast) or decode_array(*given)
    )
    run(*quick, "data.train=[set.csv]", "train.steps=1", "output=run")
    run("eval", "checkpoint=run", "data.workers=0", "device=cpu", "output=scored")
    assert set(rules) == {"stretch"}

    stretched, flat = (
        decode_image(tmp_path / "a.png", ReadOptions(contrast=rule)).pixels for rule in ("stretch", "fixed")
    )
    for checkpoint, pixels in ((tmp_path / "run", stretched), (trained, flat)):
        given = [tmp_path / "a.png", values, pixels]
        *others, expected = detector.predict(checkpoint, given, score_threshold=0, device="cpu")
        assert all(torch.equal(other["scores"], expected["scores"]) for other in others)
        keys = "model.score_threshold=0", "device=cpu", "pictures=false", f"output=for_{checkpoint.name}"
        run("predict", f"checkpoint={checkpoint}", "source=a.png", *keys)
        rows = json.loads((tmp_path / f"for_{checkpoint.name}/detections.json").read_text())
        assert rows and [row["score"] for row in rows] == pytest.approx(expected["scores"].tolist())


def test_a_background_category_takes_no_label_of_a_nameless_model(trained, shapes, tmp_path):
    content = json.loads((shapes / "val.json").read_text())
    content["categories"] = [{"id": 0, "name": "_background_"}, *content["categories"][:2]]
    content["annotations"] = [row for row in content["annotations"] if row["category_id"] < 3]
    (tmp_path / "val.json").write_text(json.dumps(content))
    model = detector.load(trained)
    model.classes = ["1", "2", "3"]
    data = {"val": tmp_path / "val.json", "images": shapes, "workers": 0}
    assert detector.evaluate(checkpoint=model, data=data, output=tmp_path / "out")["AP50"] > 0.5
