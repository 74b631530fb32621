"""The one loop that predicts, as Python, `predict` and `eval` use it."""

import gc
import itertools
import json
import shutil
import weakref

import pytest
import torch

import detector
from detector.inference.predictor import Predictor
from detector.loading.decoding import read_image
from detector.runtime.log import log


@pytest.fixture
def model(trained):
    return detector.load(trained)


def test_a_stream_reads_on_demand_and_keeps_no_image(model, shapes):
    picture, made = read_image(shapes / "val/00001.jpg"), []

    def endless():
        while True:
            made.append(weakref.ref(frame := picture.numpy().transpose(1, 2, 0).copy()))
            made.append(weakref.ref(tensor := picture.clone()))
            yield from (frame, tensor)

    results = detector.stream(model.train(), endless())
    assert not made
    kept = list(itertools.islice(results, 20))
    gc.collect()
    assert len(made) == 20 and sum(reference() is not None for reference in made) == 2
    assert len(kept[0]["boxes"]) and torch.equal(kept[0]["boxes"], kept[-1]["boxes"])
    assert model.training and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")  # between two results


def test_a_stream_raises_for_a_wrong_key_at_the_call(model):
    with pytest.raises(detector.UserError, match=r"Did you mean 'model\.score_threshold'"):
        detector.stream(model, [], score_treshold=0.5)


@pytest.mark.parametrize("tile", [None, 96])
def test_python_and_both_commands_find_the_same(run, trained, shapes, tmp_path, tile):
    keys = f"checkpoint={trained}", "device=cpu", "data.workers=0", f"model.tile={tile or 'null'}"
    run("predict", *keys, f"source={shapes / 'val'}", "pictures=false", "output=predicted")
    run("eval", *keys, f"data.val={shapes / 'val.json'}", "data.val_batch_size=1", "output=scored")
    predicted, scored = (
        json.loads((tmp_path / name / "detections.json").read_text()) for name in ("predicted", "scored")
    )
    results = list(detector.stream(trained, shapes / "val", tile=tile, device="cpu"))
    assert len(scored) > 7 and [{key: row[key] for key in scored[0]} for row in predicted] == scored
    assert torch.cat([one["scores"] for one in results]).tolist() == [row["score"] for row in scored]
    corners = torch.cat([one["boxes"][:, :2] for one in results])
    torch.testing.assert_close(corners, torch.tensor([row["bbox"][:2] for row in scored]), rtol=0, atol=1e-3)


def test_python_names_the_first_image_that_hits_the_cap(model, shapes, monkeypatch):
    notes = []
    monkeypatch.setattr(log, "info", notes.append)
    detector.predict(model, shapes / "val")
    assert not notes
    detector.predict(model, shapes / "val", max_detections=1)
    assert len(notes) == 1 and "00001.jpg hit the cap of 1 detections" in notes[0]


def test_what_else_a_model_returns_reaches_the_caller(model, shapes):
    model.register_forward_hook(lambda module, inputs, results: [one | {"mood": torch.ones(2)} for one in results])
    [found] = detector.predict(model, shapes / "val/00001.jpg")
    assert list(found) == ["boxes", "scores", "labels", "mood", "path"] and found["mood"].tolist() == [1, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_eval_may_skip_an_image_that_breaks_while_it_runs(run, trained, shapes, tmp_path, monkeypatch, workers):
    content = json.loads(shutil.copyfile(shapes / "val.json", tmp_path / "val.json").read_text())
    damaged, stream = tmp_path / "val/00002.jpg", Predictor.stream

    def stream_after_damage(*arguments):
        damaged.write_bytes(damaged.read_bytes()[:1000])
        return stream(*arguments)

    def evaluate(*keys, status=0):
        shutil.copytree(shapes / "val", tmp_path / "val", dirs_exist_ok=True)
        return run("eval", f"checkpoint={trained}", "device=cpu", f"data.workers={workers}", *keys, status=status)

    monkeypatch.setattr(Predictor, "stream", stream_after_damage)
    printed = evaluate("data.val=val.json", status=2)
    assert "00002.jpg cannot be read" in printed and "data.skip_unreadable=true" in printed
    keys = "data.skip_unreadable=true", "data.val_batch_size=1"
    printed = evaluate("data.val=val.json", *keys, "output=skipped")
    assert printed.count(f"val: left out, since {damaged}") == 1

    content["images"] = [image for image in content["images"] if image["id"] != 2]
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] != 2]
    (tmp_path / "rest.json").write_text(json.dumps(content))
    evaluate("data.val=rest.json", *keys, "output=rest")
    for name in ("metrics.json", "detections.json"):
        assert (tmp_path / "skipped" / name).read_text() == (tmp_path / "rest" / name).read_text()
