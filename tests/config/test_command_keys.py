"""A typed key is heard, or else it is an error."""

import re

import pytest
import yaml

import detector
from detector.config.keys import flatten


@pytest.mark.parametrize(
    "arguments, said",
    [
        ("predict data.val=val.json", "data.val has no effect on predict"),
        ("predict data.skip_unreadable=false", "It is a key of train and eval"),
        ("predict model.roi_samples=3", "It is a key of train."),
        ("eval train.lr=1", "train.lr has no effect on eval"),
        ("eval data.generate=shapes", "no effect on eval"),
        ("eval numbering=ids", "without detections="),
        ("eval detections=a.json model.nms_iou=0.3", "scored as they are"),
        ("export model.box_loss=giou", "no effect on export"),
        ("export data.classes=[a]", "without dtype=int8"),
        ("train experiment=quick model.anchor_ratios=[1]", "set model.first_stage=rpn"),
        ("train model=tiny model.dense_stride=4", "set model.first_stage=dense"),
        ("train model.cascade_ious=[0.6,0.7] model.roi_positive_iou=0.6", "beside model.cascade_ious"),
        ("predict epochs=3", "It would be 'train.epochs', which has no effect here"),
        ("train data=my_export", "goes in data.train"),
    ],
)
def test_a_key_without_an_effect_is_refused(run, arguments, said):
    assert said in run(*arguments.split(), "--cfg", status=2)


def test_python_refuses_them_too(trained, shapes):
    with pytest.raises(detector.UserError, match=r"model.roi_samples has no effect on detector.predict"):
        detector.predict(trained, shapes / "val", roi_samples=3)
    with pytest.raises(detector.UserError, match=r"data.val has no effect"):
        detector.stream(trained, shapes / "val", data={"val": "a"})
    with pytest.raises(detector.UserError, match=r"data.generate has no effect on eval"):
        detector.evaluate(checkpoint=trained, data={"generate": "shapes"})


@pytest.mark.parametrize("command", ["train", "check-data", "eval", "predict", "export"])
def test_a_file_serves_every_command(run, tmp_path, command):
    keys = {"data": {"val": "a"}, "model": {"nms_iou": 0.3, "roi_samples": 7}, "train": {"epochs": 2}, "source": "b"}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(keys))
    assert "nms_iou: 0.3" in run(command, "--config-dir", ".", "--config-name", "all", "--cfg")


@pytest.mark.parametrize(
    "command, typed, meant",
    [
        ("predict", "conf=0.4", "model.score_threshold"),
        ("export", "iou=0.4", "model.nms_iou"),
        ("predict", "imgsz=640", "model.min_size model.max_size"),
        ("train", "imgsz=640", "model.min_size model.max_size"),
        ("train", "epochs=3", "train.epochs"),
        ("train", "lr0=0.01", "train.lr"),
        ("train", "batch=2", "train.batch_size"),
        ("eval", "batch=2", "data.val_batch_size"),
        ("predict", "batch=2", "batch_size"),
        ("predict", "classes=[fish]", "data.classes"),
        ("eval", "classes=[fish]", "data.classes"),
        ("predict", "model=best.pt", "checkpoint"),
        ("predict", "weights=best.pt", "checkpoint"),
    ],
)
def test_a_peers_word_gets_the_key_that_this_command_takes(run, command, typed, meant):
    suggested = re.findall(r"'(.*?)'", run(command, typed, status=2).partition("Did you mean")[2])
    value = typed.partition("=")[2]
    config = flatten(yaml.safe_load(run(command, *(f"{key}={value}" for key in suggested), "--cfg")))
    assert suggested == meant.split() and all(config[key] == yaml.safe_load(value) for key in suggested)


@pytest.mark.parametrize("word, meant", [("conf", "'score_threshold'"), ("classes", 'data={"classes": ...}')])
def test_predict_suggests_its_own_keywords(trained, shapes, word, meant):
    with pytest.raises(detector.UserError, match=f"Unknown key '{word}'. Did you mean '?{re.escape(meant)}"):
        detector.predict(trained, shapes / "val", **{word: 1})
