"""`data.classes` and `data.rename` in predict, stream and eval."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torchvision.ops import nms

import detector
from detector import UserError
from detector.loading.decoding import decode_image

ONNX = Path(__file__).parents[1] / "fixtures/onnx/0.2.onnx"
MERGE = {"circle": "thing", "square": "thing", "triangle": "thing"}
ROOMY = {"test_proposals": 100, "test_candidates": 1000}
SWAP = {"circle": "square", "square": "circle"}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mosaic(shapes):
    return torch.cat([decode_image(path).pixels for path in sorted(shapes.glob("val/*"))[:3]], 2)


@pytest.fixture
def evaluate(shapes):
    def evaluate(checkpoint, **data):
        return detector.evaluate(checkpoint=checkpoint, data={"val": shapes / "val.json", "workers": 0, **data})

    return evaluate


def as_run(trained, classes, **data):
    """The trained weights, as a run with these keys would have left them."""
    model = detector.load(trained)
    model.classes = classes
    detector.save(model, "run/best.pt")
    config = yaml.safe_load(trained.with_name("config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"data": data}))
    return "run"


@pytest.mark.parametrize("keys", [{}, {"tile": 128}, {"agnostic_nms": True}, {"test_flip": True}])
def test_choosing_classes_is_filtering_what_all_give(trained, mosaic, keys):
    keys = keys | ROOMY | {"score_threshold": 0.0, "max_detections": 5000}
    [every] = detector.predict(trained, mosaic, **keys)
    [found] = detector.predict(trained, mosaic, data={"classes": ["triangle", "square"]}, **keys)
    kept = every["labels"] > 1
    assert 0 < kept.sum() < len(kept) and found["names"] == [name for name in every["names"] if name != "circle"]
    assert all(torch.equal(found[key], every[key][kept]) for key in ("boxes", "scores", "labels"))


@pytest.mark.parametrize("keys", [{}, {"agnostic_nms": True}])
def test_a_class_that_is_left_out_takes_no_slot_and_raises_no_cap(trained, mosaic, keys, caplog):
    keys = keys | ROOMY
    [every] = detector.predict(trained, mosaic, score_threshold=0.5, **keys)
    rarest = min(set(every["names"]), key=every["names"].count)
    count = every["names"].count(rarest)
    assert len(every["names"]) > count + 1
    model, calls = detector.load(detector.save(detector.load(trained, max_detections=count + 1, **keys), "low.pt")), []
    model.register_forward_hook(lambda *_: calls.append(1))
    [found] = detector.predict(model, mosaic, score_threshold=0.5, data={"classes": [rarest]})
    assert found["names"] == [rarest] * count and calls == [1] and "may hold more" not in caplog.text
    [again] = detector.predict(model, mosaic, score_threshold=0.5)
    assert set(again["names"]) >= set(every["names"]) and len(calls) > 2  # with all classes, the cap is raised


@pytest.mark.parametrize("keys", [{}, {"tile": 128}])
def test_merged_classes_find_an_object_once(trained, mosaic, keys):
    keys = keys | ROOMY | {"score_threshold": 0.0}
    [every] = detector.predict(trained, mosaic, max_detections=5000, **keys)
    [found] = detector.predict(trained, mosaic, data={"rename": MERGE}, max_detections=5000, **keys)
    assert set(found["names"]) == {"thing"} and len(found["names"]) < len(every["names"])
    assert len(nms(found["boxes"], found["scores"], 0.5001)) == len(found["names"])
    [capped] = detector.predict(trained, mosaic, data={"rename": MERGE}, max_detections=20, **keys)
    assert torch.equal(capped["scores"][:10], found["scores"][:10]) and len(capped["scores"]) == 20


def test_an_onnx_file_takes_both_keys(mosaic):
    pytest.importorskip("onnxruntime")
    for keys in ({}, {"tile": 128}):
        [every] = detector.predict(ONNX, mosaic, **keys)
        name = every["names"][0]
        [found] = detector.predict(ONNX, mosaic, data={"rename": {name: "new"}, "classes": ["new"]}, **keys)
        expected = every["scores"][every["labels"] == every["labels"][0]]
        assert set(found["names"]) == {"new"} and torch.equal(found["scores"][: len(expected)], expected)


def test_every_file_of_predict_follows(run, trained, shapes):
    keys = "data.rename={circle:square}", "data.classes=[square]", "labels=coco", "output=out"
    run("predict", f"checkpoint={trained}", f"source={shapes / 'val'}", *keys)
    header, *rows = csv.reader(Path("out/counts.csv").read_text(encoding="utf-8-sig").splitlines())
    truth = json.loads((shapes / "val.json").read_text())["annotations"]
    assert header == ["file_name", "square"]
    assert sum(int(row[1]) for row in rows) == pytest.approx(sum(row["category_id"] < 3 for row in truth), abs=2)
    found = json.loads(Path("out/detections.json").read_text())
    assert {(row["category_id"], row["category_name"]) for row in found} == {(2, "square")}
    labels = json.loads(next(Path("out/labels").glob("*.json")).read_text())
    assert labels["categories"] == [{"id": 2, "name": "square"}]


@pytest.mark.parametrize("keys", [{"classes": ["circle", "fish"]}, {"classes": ["fish"]}, {"rename": {"fish": "a"}}])
def test_an_unknown_name_is_refused_with_the_models(trained, evaluate, keys):
    for call in (lambda: detector.stream(trained, [], data=keys), lambda: evaluate(trained, **keys)):
        with pytest.raises(UserError, match=r"the model has no class fish\. It has circle, square, triangle"):
            call()


def test_eval_scores_renamed_merged_and_chosen_classes(trained, evaluate):
    plain = evaluate(trained)["per_class"]
    renamed = evaluate(trained, rename={"circle": "ball"}, classes=["triangle", "ball"])["per_class"]
    assert renamed == {"triangle": plain["triangle"], "ball": plain["circle"]} and plain["circle"] > 0.2
    assert evaluate(trained, rename=SWAP)["per_class"] == {SWAP.get(name, name): ap for name, ap in plain.items()}
    merged = evaluate(trained, rename=MERGE)
    assert list(merged["per_class"]) == ["thing"] and merged["AP50"] > 0.8


def test_eval_renames_the_datas_classes_to_the_models(trained, evaluate):
    model = detector.load(trained)
    model.classes = ["ball", "square", "triangle"]
    assert evaluate(model, rename={"circle": "ball"})["AP"] == evaluate(trained)["AP"]


def test_a_runs_own_renaming_is_not_applied_to_its_model_again(run, trained, shapes, evaluate):
    plain, swapped = evaluate(trained)["per_class"], as_run(trained, ["square", "circle", "triangle"], rename=SWAP)
    expected = {SWAP.get(name, name): ap for name, ap in plain.items()}
    assert evaluate(swapped)["per_class"] == evaluate(swapped, rename=SWAP)["per_class"] == expected
    assert evaluate(swapped, rename={"square": "ball"}, classes=["ball"])["per_class"] == {"ball": plain["circle"]}
    assert evaluate(swapped, classes=["square"])["per_class"] == {"square": plain["circle"]}
    for pair in ([trained, swapped], [swapped, trained]):
        assert evaluate(pair)["tables"]["AP"]["all"]["differences"][0]["interval"] == [0, 0]

    Path("mine.yaml").write_text(yaml.safe_dump({"data": {"rename": SWAP}}))
    keys = "predict", "checkpoint=run", f"source={shapes / 'val'}", "pictures=false"
    run(*keys, "output=plain")
    run(*keys, "--config-dir=.", "--config-name=mine", "output=by_file")
    assert Path("plain/counts.csv").read_bytes() == Path("by_file/counts.csv").read_bytes()


def test_other_classes_do_not_change_which_images_a_run_held_out(run, quick):
    run(*quick, "train.steps=1", "data.rename={circle:ball}", "output=run")
    images = []
    for keys in ([], ["data.classes=[ball]"], ["data.rename={ball:square,triangle:square}"]):
        shutil.rmtree("out", ignore_errors=True)
        run("eval", "checkpoint=run", "data.workers=0", "model.score_threshold=0", "output=out", *keys)
        images.append({row["image_id"] for row in json.loads(Path("out/detections.json").read_text())})
    assert images[0] == images[1] == images[2] != set()
    assert list(json.loads(Path("out/metrics.json").read_text())["per_class"]) == ["square"]
