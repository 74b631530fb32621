"""Exports of a model with keypoints. The pt2 file in test_masks.py has them too."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

import detector
from detector.deploy import comparison
from detector.deploy.comparison import Mismatch

pytestmark = pytest.mark.usefixtures("onnx_export")


@pytest.fixture
def model(untrained):
    keys = {"keypoints": True, "keypoint_names": ("a", "b", "c"), "keypoint_convs": (8, 8)}
    return untrained(**keys, dcn_stages=(), stem_channels=4, max_detections=10)


def assert_same_points(found, expected):
    """Rounding may decide a near tie."""
    assert len(found["boxes"]) == len(expected["boxes"]) > 0
    order = torch.cdist(expected["boxes"], torch.as_tensor(found["boxes"])).argmin(1)
    errors = (torch.as_tensor(found["keypoints"])[order] - expected["keypoints"]).abs()
    assert (errors < 0.01).all(2).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("batch", [False, True])
def test_an_onnx_file_and_its_runner_predict_the_models_points(model, batch, picture, tmp_path, openvino):
    path, image = detector.export(checkpoint=model, format="onnx", batch=batch, output=tmp_path), picture(0, 150, 200)
    [expected], tiled = detector.predict(model, image), picture(1, 256, 256)
    assert_same_points(detector.predict(path, tiled, tile=128)[0], detector.predict(model, tiled, tile=128)[0])
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    printed = subprocess.check_output([sys.executable, tmp_path / "run_model.py", tmp_path / "a.png"])
    assert_same_points(json.loads(printed), expected)
    if not batch:
        outputs = openvino(path)({"image": image.numpy()})
        assert_same_points({name: outputs[name] for name in ("boxes", "keypoints")}, expected)


@pytest.mark.slow
def test_an_onnx_file_in_fp16_searches_in_fp32_and_one_may_find_nothing(model, picture, tmp_path):
    import onnx

    half = detector.export(checkpoint=model, format="onnx", dtype="fp16", output=tmp_path)
    products = [node for node in onnx.load(half).graph.node if node.op_type == "Einsum"]
    assert len(products) == 4 and not any(name.startswith("fp16.") for node in products for name in node.input)
    assert detector.predict(half, picture(0), score_threshold=1.0)[0]["keypoints"].shape == (0, 3, 3)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_safetensors_hold_the_head(model, dtype, tmp_path):
    stored = detector.load(detector.export(checkpoint=model, format="safetensors", dtype=dtype, output=tmp_path))
    assert stored.config.keypoint_names == ("a", "b", "c")
    torch.testing.assert_close(stored.heads.state_dict(), model.heads.state_dict(), rtol=1e-3, atol=1e-6)


@torch.no_grad()
def test_the_check_catches_wrong_points(model):
    def run(calls, spoil):
        for images, threshold in calls:
            model.score_threshold = 0.05 if threshold is None else threshold
            [result] = model(images[-1:])
            result = {name: value[None] for name, value in (result | {"keypoints": spoil(result["keypoints"])}).items()}
            yield result | {"counts": torch.tensor([result["scores"].shape[1]])}

    assert "so do their keypoints" in comparison.compare_program(model, lambda calls: list(run(calls, torch.clone)))
    shifted, unsure = torch.tensor([1.0, 0, 0]), torch.tensor([1, 1, 0.9])
    for spoil in (lambda points: points.roll(1, 1), shifted.add, unsure.mul, lambda points: points * torch.nan):
        with pytest.raises(Mismatch, match="the keypoints"):
            comparison.compare_program(model, lambda calls, spoil=spoil: list(run(calls, spoil)))
