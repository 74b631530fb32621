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
from detector.loading.decoding import decode_image


@pytest.fixture
def model(trained):
    return detector.load(trained)


def test_a_stream_reads_on_demand_and_keeps_no_image(model, shapes):
    picture, made = decode_image(shapes / "val/00001.jpg").pixels, []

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
    with pytest.raises(detector.UserError, match="Did you mean 'score_threshold'"):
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


@pytest.mark.parametrize("batch_size", [2, 3, 16])
def test_batches_give_the_results_of_single_images_in_order(model, shapes, batch_size):
    pictures = [decode_image(path).pixels for path in sorted((shapes / "val").iterdir())]
    images = [*pictures[:3], pictures[3][:, :80], pictures[4][:, :82], pictures[5][..., :70], *pictures[5:]]
    singles, calls = detector.predict(model, images), []
    model.register_forward_pre_hook(lambda module, inputs: calls.append(len(inputs[0])))
    for found, single in zip(detector.predict(model, images, batch_size=batch_size), singles, strict=True):
        assert found.pop("names") == single.pop("names")
        torch.testing.assert_close(found, single, rtol=0, atol=1e-3)
    assert calls == {2: [2, 1, 2, 1, 2], 3: [3, 2, 1, 2], 16: [3, 2, 1, 2]}[batch_size]


def test_a_generator_is_read_a_batch_ahead_and_may_reuse_its_tensor(model, shapes):
    paths, read = sorted((shapes / "val").iterdir()), []

    def camera(frame):
        for path in paths:
            read.append(path)
            yield frame.copy_(decode_image(path).pixels[:, : frame.shape[1]])

    def frames():
        wide, square = torch.zeros(3, 64, 128, dtype=torch.uint8), torch.zeros(3, 128, 128, dtype=torch.uint8)
        return itertools.chain(camera(wide), camera(square))

    expected = detector.predict(model, frames())
    for batch_size in (2, 3):
        read.clear()
        for number, found in enumerate(detector.stream(model, frames(), batch_size=batch_size)):
            assert len(read) <= number + batch_size
            torch.testing.assert_close(found | {"names": 0}, expected[number] | {"names": 0}, rtol=0, atol=1e-3)
        assert number == 13


def test_the_images_before_an_unreadable_one_get_their_results(model, shapes):
    results = detector.stream(model, [shapes / "val/00001.jpg", "absent.jpg"], batch_size=4)
    assert next(results)["path"].name == "00001.jpg"
    with pytest.raises(detector.UserError, match=r"absent\.jpg"):
        next(results)


def test_a_batch_that_does_not_fit_in_memory_goes_an_image_at_a_time(model, shapes):
    def fit_one(module, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    expected = [found["boxes"] for found in detector.predict(model, shapes / "val")]
    model.register_forward_pre_hook(fit_one)
    results = detector.predict(model, shapes / "val", batch_size=4)
    torch.testing.assert_close([found["boxes"] for found in results], expected, rtol=0, atol=0)


def test_what_else_a_model_returns_reaches_the_caller(model, shapes):
    model.register_forward_hook(lambda module, inputs, results: [one | {"mood": torch.ones(2)} for one in results])
    [found] = detector.predict(model, shapes / "val/00001.jpg")
    assert list(found) == ["boxes", "scores", "labels", "names", "mood", "path"] and found["mood"].tolist() == [1, 1]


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
