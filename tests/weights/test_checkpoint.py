import json
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import detector
from detector import UserError
from detector.cli import main
from detector.weights.checkpoint import Checkpoint, read_file

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
both_formats = pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
both_fixtures = pytest.mark.parametrize("name", ["best.pt", "model.safetensors"])


@pytest.fixture
def content():
    return torch.load(FIXTURES / "best.pt", weights_only=True)


def renamed(weights):
    """Those of a version 1 file, under today's names."""
    return {name.replace("box_head.", "roi_heads.stages.0."): tensor for name, tensor in weights.items()}


def write(folder, content, suffix=".pt"):
    """By the documented format, and not through the product's writer."""
    path = folder / f"stored{suffix}"
    if suffix == ".pt":
        torch.save(content, path)
    else:
        header = {key: value for key, value in content.items() if key not in ("weights", "training")}
        weights = {name: tensor.contiguous() for name, tensor in content["weights"].items()}
        safetensors.torch.save_file(weights, path, {"detector": json.dumps(header)})
    return path


def refusal(path, **overrides):
    with pytest.raises(UserError) as caught:
        detector.load(path, **overrides)
    message = str(caught.value)
    assert str(path) in message
    assert len(message) < 1000
    return message


def assert_same_weights(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


def scene():
    """A red square, a green disc and a blue triangle."""
    y, x = torch.meshgrid(torch.arange(120), torch.arange(160), indexing="ij")
    image = (50 + (7 * x + 13 * y) % 9).repeat(3, 1, 1)
    for inside, colour in (
        ((x >= 10) & (x < 54) & (y >= 12) & (y < 56), (240, 70, 60)),
        ((x - 115) ** 2 + (y - 35) ** 2 <= 22**2, (80, 235, 90)),
        ((y < 110) & (2 * (x - 70).abs() <= y - 68), (90, 120, 250)),
    ):
        image[:, inside] = torch.tensor(colour)[:, None]
    return image.to(torch.uint8)


# x1, y1, x2, y2, score and label in `scene`.
DETECTIONS = {
    "best.pt": [
        [50.184, 67.99, 90.729, 110.069, 0.99652, 3],
        [9.925, 11.964, 54.215, 54.424, 0.73687, 2],
        [94.695, 15.94, 135.42, 55.114, 0.63634, 2],
        [5.905, 11.042, 57.636, 55.548, 0.59154, 1],
        [94.15, 15.001, 137.769, 56.682, 0.51976, 1],
    ],
    "model.safetensors": [
        [50.182, 67.987, 90.733, 110.07, 0.99651, 3],
        [9.924, 11.965, 54.209, 54.426, 0.73673, 2],
        [94.694, 15.942, 135.415, 55.116, 0.63631, 2],
        [5.904, 11.037, 57.634, 55.552, 0.59155, 1],
        [94.15, 15.003, 137.769, 56.684, 0.51995, 1],
    ],
}


@both_fixtures
def test_version_1_gives_the_detections_it_gave_when_it_was_stored(name):
    with torch.no_grad():
        [found] = detector.load(FIXTURES / name, score_threshold=0.3)([scene()])
    wanted = torch.tensor(DETECTIONS[name])
    assert found["labels"].tolist() == wanted[:, 5].tolist()
    torch.testing.assert_close(found["boxes"], wanted[:, :4], rtol=0, atol=0.01)
    torch.testing.assert_close(found["scores"], wanted[:, 4], rtol=0, atol=2e-4)


@pytest.mark.parametrize("name, dtype", [("best.pt", torch.float32), ("model.safetensors", torch.float16)])
def test_version_1_opens_whole(name, dtype, content):
    stored, model = read_file(FIXTURES / name), detector.load(FIXTURES / name)
    assert (model.classes, model.category_ids) == (["circle", "square", "triangle"], [1, 2, 3])
    assert (stored.precision, stored.training, model.training) == ("fp16", None, False)
    assert content["model"].items() <= Checkpoint.of(model).header()["model"].items()
    assert {tensor.dtype for tensor in stored.weights.values()} == {dtype}
    assert_same_weights(
        model.state_dict(), {key: x.to(dtype).float() for key, x in renamed(content["weights"]).items()}
    )


@both_fixtures
def test_version_2_opens_whole_and_gives_the_detections_it_gave_when_it_was_stored(name):
    path = FIXTURES.with_name("v2") / name
    config = detector.load(path).config
    assert (config.version, config.head_norm, config.cascade_ious, config.tile) == (2, "bn", (0.5, 0.6), 96)
    [found] = detector.predict(path, scene(), device="cpu", max_detections=1, score_threshold=0)
    wanted = torch.tensor([[42.5269, 112.4653, 157.3135, 120.0, 0.2513, 1]])
    torch.testing.assert_close(
        torch.column_stack([found[key] for key in ("boxes", "scores", "labels")]), wanted, rtol=2e-4, atol=1e-4
    )


@both_fixtures
def test_version_3_opens_whole_and_gives_the_detections_it_gave_when_it_was_stored(name):
    path = FIXTURES.with_name("v3") / name
    config = detector.load(path).config
    assert (config.first_stage, config.roi_pooling, config.voting_iou) == ("dense", "deformable", 0.65)
    assert config.iou_aware and config.cascade_ious == (0.5, 0.65)
    [found] = detector.predict(path, scene(), device="cpu", max_detections=1)
    assert found.pop("masks").areas().tolist() == pytest.approx([5713], abs=5)
    wanted = torch.tensor([[0.02967, 0.019, 72.4052, 101.4054, 0.11737, 2]])
    torch.testing.assert_close(
        torch.column_stack([found[key] for key in ("boxes", "scores", "labels")]), wanted, rtol=2e-4, atol=1e-4
    )


@both_fixtures
def test_version_4_opens_whole_and_gives_the_detections_it_gave_when_it_was_stored(name):
    path = FIXTURES.with_name("v4") / name
    model = detector.load(path)
    assert (model.best_threshold, model.training_scale) == pytest.approx((0.117133, 0.5), abs=1e-6)
    [found] = detector.predict(path, scene(), device="cpu", max_detections=1)
    assert found["masks"].areas().tolist() == pytest.approx([5711], abs=5)
    assert found["rotated_boxes"][0].tolist() == pytest.approx([36.2205, 50.7289, 72.3264, 101.31, 0.0231], abs=0.01)
    wanted = torch.tensor([[0.02897, 0.01876, 72.4217, 101.4054, 0.11736, 2]])
    torch.testing.assert_close(
        torch.column_stack([found[key] for key in ("boxes", "scores", "labels")]), wanted, rtol=2e-4, atol=1e-4
    )


def test_version_4_keeps_its_bands_and_keypoints():
    model = detector.load(FIXTURES.with_name("v4") / "keypoints.safetensors")
    config = model.config
    assert (config.channels, config.point_names) == (4, ("left_end", "right_end"))
    assert (config.keypoint_flips, config.keypoint_sigmas) == ((1, 0), (0.1,))
    [found] = detector.predict(model, torch.cat([scene(), scene()[:1]]), device="cpu", max_detections=1)
    wanted = torch.tensor([[[46.5425, 54.8399, 0.02117], [66.393, 51.096, 0.02072]]])
    torch.testing.assert_close(found["keypoints"], wanted, rtol=2e-4, atol=1e-4)


@both_formats
def test_what_is_saved_comes_back(tmp_path, suffix):
    saved = replace(read_file(FIXTURES / "best.pt"), classes=["猫", "no", "1"], category_ids=[7, "n02", 0])
    saved.save(tmp_path / f"saved{suffix}")
    found = read_file(tmp_path / f"saved{suffix}")
    assert found.header() == saved.header()
    assert_same_weights(found.weights, saved.weights)


@pytest.mark.parametrize("name, other", [("best.pt", "a.safetensors"), ("model.safetensors", "a.pt")])
def test_the_content_decides_the_format_and_not_the_suffix(tmp_path, name, other):
    (tmp_path / other).write_bytes((FIXTURES / name).read_bytes())
    assert_same_weights(read_file(tmp_path / other).weights, read_file(FIXTURES / name).weights)


def test_loading_leaves_the_random_numbers_alone():
    before = torch.get_rng_state()
    detector.load(FIXTURES / "best.pt")
    assert torch.equal(torch.get_rng_state(), before)


class LeavesMarker:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize("container", ["zip", "legacy", "pickle"])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol", "ignore:Environment variable TORCH_FORCE")
def test_python_objects_are_never_unpickled(tmp_path, content, container, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker, path = tmp_path / "marker", tmp_path / "last.pt"
    content["training"] = {"config": LeavesMarker(marker)}
    if container == "pickle":
        path.write_bytes(pickle.dumps(LeavesMarker(marker)))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=container == "zip")

    assert "never unpickled" in refusal(path)
    with pytest.raises(UserError, match="never unpickled"):
        detector.build("tiny", ["a"], weights=path)
    with pytest.raises(SystemExit, match="2"):
        main(["train", f"resume={tmp_path}"])
    assert "never unpickled" in capsys.readouterr().err
    assert not marker.exists()

    if container == "pickle":
        pickle.loads(path.read_bytes())
    else:
        torch.load(path, weights_only=False)
    assert marker.exists()  # so the payload is live


@both_formats
def test_interpolations_in_names_stay_text(tmp_path, content, suffix, monkeypatch, capsys):
    monkeypatch.setenv("PRIVATE", "from-the-environment")
    classes, ids = ["${oc.env:PRIVATE}", "!!python/name:os.getcwd", "???"], ["${oc.env:PRIVATE}", "$PRIVATE", 3]
    path = write(tmp_path, content | {"classes": classes, "category_ids": ids}, suffix)
    main(["export", f"checkpoint={path}", f"output={tmp_path / 'out'}"])
    for file in (path, tmp_path / "out" / "model.safetensors"):
        model = detector.load(file)
        assert (model.classes, model.category_ids) == (classes, ids)
    assert "from-the-environment" not in "".join(capsys.readouterr())


@both_formats
@pytest.mark.parametrize(
    "key, value", [("backbone", "${oc.env:BACKBONE}"), ("min_size", "${oc.decode:128}"), ("_target_", "os.getcwd")]
)
def test_a_stored_config_is_not_interpolated_or_instantiated(tmp_path, content, suffix, key, value, monkeypatch):
    monkeypatch.setenv("BACKBONE", content["model"]["backbone"])  # which would load, if it were read
    content["model"][key] = value
    assert f"model.{key}" in refusal(write(tmp_path, content, suffix))


@both_formats
def test_a_newer_format_is_refused_before_anything_else_is_read(tmp_path, suffix):
    newer = {"format_version": 5, "model": "laid out anew", "weights": {"a": torch.ones(1)}}
    message = refusal(write(tmp_path, newer, suffix))
    assert "format version 5" in message and "up to 4" in message and "Upgrade" in message


@both_formats
@pytest.mark.parametrize(
    "key, value, named",
    [
        ("format_version", 0, "format version"),
        ("format_version", "1", "format version"),
        ("format_version", True, "format version"),
        ("model", None, "model must be"),
        ("model", {"nms_iou": float("nan")}, "model.nms_iou"),
        ("model", {"key_of_a_later_release": 1}, "upgrade"),
        ("classes", "abc", "classes"),
        ("classes", [], "classes"),
        ("classes", [1, 2, 3], "classes"),
        ("category_ids", [1, 2], "category_ids"),
        ("category_ids", [1, None, [3]], "category_ids"),
        ("precision", "fp8", "precision"),
        ("weights", {}, "no weights"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, content, suffix, key, value, named):
    assert named in refusal(write(tmp_path, content | {key: value}, suffix))


@both_fixtures
@pytest.mark.parametrize("length", [0, 1, 8, 9, 200, 100_000, -1])
def test_an_empty_or_truncated_file(tmp_path, name, length):
    (tmp_path / name).write_bytes((FIXTURES / name).read_bytes()[:length])
    assert "damaged" in refusal(tmp_path / name)


def test_one_flipped_bit_in_a_checkpoint(tmp_path, content):
    data = bytearray((FIXTURES / "best.pt").read_bytes())
    data[data.index(content["weights"]["box_head.fc2.weight"].numpy().tobytes()) + 100] ^= 1
    (tmp_path / "best.pt").write_bytes(data)
    assert "checksum" in refusal(tmp_path / "best.pt")


@pytest.mark.parametrize(
    "data", [b"<!DOCTYPE html><title>404</title>", bytes(4096), b"\xff" * 8 + b"{}", b"PK\x05\x06" + bytes(18)]
)
def test_a_file_of_another_kind(tmp_path, data):
    (tmp_path / "best.pt").write_bytes(data)
    assert "no checkpoint" in refusal(tmp_path / "best.pt")


@pytest.mark.parametrize("header", ["", "{", "[1]", "[" * 100_000], ids=["empty", "cut", "list", "deep"])
def test_damaged_safetensors_metadata(tmp_path, header):
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "a.safetensors", {"detector": header})
    assert "damaged" in refusal(tmp_path / "a.safetensors")


def test_paths_that_hold_no_detector(tmp_path, content):
    assert "not a file" in refusal(tmp_path / "absent.pt")
    assert "no best.pt" in refusal(tmp_path)
    assert "no weights" in refusal(write(tmp_path, [1, 2]))
    assert "weights=" in refusal(write(tmp_path, content["weights"]))
    (tmp_path / "model.onnx").touch()
    assert "only eval and predict" in refusal(tmp_path / "model.onnx")


def test_a_file_that_may_not_be_read_is_not_called_damaged(monkeypatch):
    def deny(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "open", deny)  # chmod would not stop root
    assert refusal(FIXTURES / "best.pt") == f"Cannot read {FIXTURES / 'best.pt'}: Permission denied."


@pytest.mark.parametrize(
    "tensor, named",
    [
        (None, "1 missing: rpn.conv.bias"),
        (torch.zeros(3), "rpn.conv.bias is [3], not [16]"),
        (torch.zeros(16, dtype=torch.int8), "rpn.conv.bias is torch.int8"),
    ],
    ids=["missing", "shape", "integer"],
)
def test_weights_that_do_not_fit(tmp_path, content, tensor, named):
    del content["weights"]["rpn.conv.bias"]
    content["weights"] |= {} if tensor is None else {"rpn.conv.bias": tensor}
    assert named in refusal(write(tmp_path, content))


def test_weights_that_the_model_has_no_place_for(tmp_path, content):
    content["weights"]["mask_head.weight"] = torch.ones(1)
    assert "1 not in the model: mask_head.weight" in refusal(write(tmp_path, content))


def deflated(path):
    with zipfile.ZipFile(path) as plain, zipfile.ZipFile(path.with_stem("zipped"), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name in plain.namelist():
            zipped.writestr(name, plain.read(name))
    return path.with_stem("zipped")


def test_a_compressed_checkpoint_opens(tmp_path, content):
    assert_same_weights(read_file(deflated(write(tmp_path, content))).weights, renamed(content["weights"]))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
@pytest.mark.parametrize("wrapper", [None, "model", "state_dict", "checkpoint"])
def test_the_prefixes_of_ddp_and_compile_are_dropped(tmp_path, content, prefix, wrapper):
    prefixed = {prefix + name: tensor for name, tensor in content["weights"].items()}
    if wrapper == "checkpoint":
        found = detector.load(write(tmp_path, content | {"weights": prefixed})).state_dict()
    else:
        found = read_file(write(tmp_path, {wrapper: prefixed, "epoch": 3} if wrapper else prefixed))
    assert_same_weights(found, renamed(content["weights"]))


def test_a_submodule_that_was_compiled_by_itself(tmp_path, content):
    compiled = {name.replace("backbone.", "backbone._orig_mod."): x for name, x in content["weights"].items()}
    assert_same_weights(read_file(write(tmp_path, compiled)), renamed(content["weights"]))


def test_batch_counters_may_be_absent_or_spare(tmp_path):
    Checkpoint.of(detector.build("tiny", ["a"], norm="bn", stem_channels=4)).save(tmp_path / "bn.pt")
    frozen = detector.load(tmp_path / "bn.pt", norm="frozen_bn")
    Checkpoint.of(frozen).save(tmp_path / "frozen.pt")
    thawed = detector.load(tmp_path / "frozen.pt", norm="bn")
    assert_same_weights(thawed.state_dict(), read_file(tmp_path / "bn.pt").weights)


def test_what_was_measured_of_weights_comes_back_but_starts_no_new_model(tmp_path):
    path, model = tmp_path / "a.pt", detector.build("tiny", ["a"], stem_channels=4)
    replace(Checkpoint.of(model), best_threshold=0.25, training_scale=2.0).save(path)
    for opened in (
        detector.load(path, score_threshold="best"),
        detector.load(path, model=model, score_threshold="best"),
    ):
        assert (opened.best_threshold, opened.training_scale, opened.given_keys) == (0.25, 2.0, {"score_threshold"})
        assert 0.2499 < opened.score_threshold < 0.25
    started = detector.build("tiny", ["a"], path, stem_channels=4)
    assert started.best_threshold is started.training_scale is None
    with pytest.raises(detector.UserError, match="has none stored"):
        started.score_threshold = "best"
