"""The Python interface, as a notebook or a program uses it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector import UserError

TINY = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64, "test_proposals": 20}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photo(shapes):
    return shapes / "val" / "00001.jpg"


@pytest.fixture
def model(trained):
    return detector.load(trained)


def tensors(result):
    return [result[key] for key in ("boxes", "scores", "labels")]


def test_the_whole_job_in_a_thread_and_twice(shapes, photo):
    seen = []

    def job(output):
        keys = {"model": {"preset": "tiny", **TINY}, "train": {"steps": np.int64(2), "lr": np.float32(1e-3)}}
        keys["on_evaluation"] = seen.append
        run = detector.train(**keys, data={"train": shapes / "train.json", "workers": 0}, device="cpu", output=output)
        metrics = detector.evaluate(checkpoint=run.best, data={"val": shapes / "val.json"}, device="cpu")
        return run, metrics, detector.export(checkpoint=run.folder, output=f"{output}-export")

    with ThreadPoolExecutor(1) as thread:
        (run, metrics, exported), (again, _, _) = thread.map(job, ["first", "second"])
    assert run.best == run.folder / "best.pt" and run.metrics == json.loads((run.folder / "metrics.json").read_text())
    assert metrics["AP"] == run.metrics["AP"] and seen == [run.metrics, again.metrics]
    found = [detector.predict(path, photo, score_threshold=0, device="cpu")[0] for path in (exported, again.folder)]
    assert len(found[0]["boxes"])
    torch.testing.assert_close(tensors(found[0]), tensors(found[1]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function, keys, message",
    [
        ("train", {"experiment": "lit"}, "no experiment 'lit'"),
        ("train", {"train": {"epoch": 3}}, "Did you mean 'train.epochs'"),
        ("train", {"epochs": 3}, "Did you mean 'train.epochs'"),
        ("train", {"data": "coco"}, "data.root is not set"),
        ("train", {"data": "my_export"}, r"goes in data\.train"),
        ("train", {"experiment": {"epochs": 3}}, "experiment"),
        ("train", {}, "data.train"),
        ("evaluate", {}, "checkpoint="),
        ("export", {}, "checkpoint="),
        ("export", {"checkpoint": "nowhere.pt"}, "nowhere.pt"),
        ("export", {"checkpoint": torch.nn.Linear(1, 1)}, "Linear is not our detector"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(tmp_path, function, keys, message):
    with pytest.raises(UserError, match=message):
        getattr(detector, function)(**keys)
    assert not list(tmp_path.iterdir())


def test_predict_takes_an_image_in_any_form(model, photo):
    picture = Image.open(photo)
    array = np.asarray(picture)
    tensor = torch.tensor(array).permute(2, 0, 1)
    with torch.no_grad():
        [expected] = model([tensor])
    bgr = array[..., ::-1].copy()
    forms = [photo, str(photo), picture, picture.convert("RGBA"), array, bgr[..., ::-1], array / 255, tensor / 255]
    forms += [np.asarray(picture.convert("RGBA")), array[None], tensor[None], (tensor for _ in range(1))]
    together = detector.predict(model, forms)
    assert len(expected["boxes"]) and len(together) == len(forms)
    for found in [*together, *detector.predict(model, array), *detector.predict(model, tensor)]:
        torch.testing.assert_close(tensors(found), tensors(expected), rtol=0, atol=1e-2)
    grey = picture.convert("L")
    torch.testing.assert_close(*(tensors(detector.predict(model, form)[0]) for form in (np.asarray(grey), grey)))
    assert detector.predict(model, []) == []


def test_results_carry_their_names(model, photo):
    [found] = detector.predict(model, photo)
    assert found["names"] == [model.classes[label - 1] for label in found["labels"]] != []


def test_check_data_returns_what_it_writes(shapes, tmp_path):
    report = detector.check_data(data={"train": shapes / "train.json"}, model="tiny", output="check")
    assert report == json.loads((tmp_path / "check/check.json").read_text())


def test_predict_names_the_files_of_a_folder(model, shapes):
    paths = sorted((shapes / "val").iterdir())
    assert [found["path"] for found in detector.predict(model, shapes / "val")] == paths
    assert [found["path"] for found in detector.predict(model, f"{shapes}/val/*2.jpg")] == paths[1:2]


@pytest.mark.parametrize(
    "image, message",
    [
        (np.full((40, 50, 3), 200.0), "divide it by 255"),
        (torch.full((3, 40, 50), 200.0), "divide it by 255"),
        (np.zeros((3, 40, 50), np.uint8), r"\[H, W, channels\]"),
        (torch.zeros(40, 50, 3), r"\[3, H, W\]"),
        (np.zeros((40, 50, 3), np.int64), "uint8"),
        (np.zeros((0, 50, 3), np.uint8), "uint8"),
        ("nowhere.jpg", "no image at nowhere.jpg"),
        (None, "NoneType"),
    ],
)
def test_a_wrong_image_is_named(model, image, message):
    with pytest.raises(UserError, match=message):
        detector.predict(model, image)


def test_predict_takes_keys_and_leaves_the_model_as_it_was(model, photo):
    config, scores = model.config, detector.predict(model, photo, score_threshold=0)[0]["scores"]
    model.train().fpn.eval()
    assert torch.equal(detector.predict(model, photo, score_threshold=scores.numpy()[2])[0]["scores"], scores[:2])
    assert model.config == config and model.training and model.rpn.training and not model.fpn.training
    with pytest.raises(UserError, match=r"model\.roi_size is part of the layers"):
        detector.predict(model, photo, roi_size=3)


def test_draw_returns_a_picture_of_the_same_size(model, photo):
    [found], plain = detector.predict(model, photo, score_threshold=0.3), np.asarray(Image.open(photo))
    pictures = [detector.draw(image, found, model.classes) for image in (photo, plain, plain / 255)]
    assert all(np.array_equal(picture, pictures[0]) for picture in pictures)
    assert np.shape(pictures[0]) == plain.shape and not np.array_equal(pictures[0], plain)
    assert np.array_equal(detector.draw(photo, {"boxes": [], "labels": []}, model.classes), plain)
    with pytest.raises(UserError, match=r"results\[0\]"):
        detector.draw(photo, [found], model.classes)


@pytest.mark.parametrize("name", ["mine.pt", "deep/mine.safetensors"])
def test_a_model_from_ones_own_loop_is_saved_loaded_scored_and_exported(shapes, photo, name):
    model = detector.build("tiny", ["circle", "square", "triangle"], "auto", score_threshold=0, **TINY)
    model.backbone.layer1 = torch.compile(model.backbone.layer1, backend="eager")
    path = detector.save(torch.nn.DataParallel(model) if not torch.cuda.is_available() else model, name)
    model.backbone.layer1 = model.backbone.layer1._orig_mod
    expected = detector.predict(model, photo)
    assert len(expected[0]["boxes"])
    for stored in (path, detector.export(checkpoint=model, output="out")):
        torch.testing.assert_close(tensors(detector.predict(detector.load(stored), photo)[0]), tensors(expected[0]))
    data = {"val": shapes / "val.json", "workers": 0}
    assert detector.evaluate(checkpoint=model, data=data) == detector.evaluate(checkpoint=path, data=data, device="cpu")
    assert model.training


def test_a_model_that_could_not_be_loaded_is_not_saved(model, tmp_path):
    model.roi_heads.stages[0].classifier = torch.nn.Linear(32, 9)
    with pytest.raises(UserError, match=r"roi_heads\.stages\.0\.classifier"):
        detector.save(model, "changed.pt")
    assert not list(tmp_path.iterdir())


def test_a_backbone_of_ones_own_is_passed_again_to_load(plain_backbone, photo):
    model = detector.build("tiny", ["a"], backbone=plain_backbone(), score_threshold=0, **TINY)
    detector.save(model, "mine.pt")
    with pytest.raises(UserError, match="backbone="):
        detector.load("mine.pt")
    found = detector.predict(detector.load("mine.pt", backbone=plain_backbone()), photo)[0]
    assert len(found["boxes"])
    torch.testing.assert_close(tensors(found), tensors(detector.predict(model, photo)[0]))


def test_a_runs_folder_stands_for_its_best_checkpoint(trained, tmp_path, model):
    shutil.copy(trained, tmp_path)
    tuned = detector.build("tiny", model.classes, tmp_path, stem_channels=8, fpn_channels=16, head_channels=32)
    torch.testing.assert_close([detector.load(tmp_path).state_dict(), tuned.state_dict()], [model.state_dict()] * 2)
