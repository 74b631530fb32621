"""Exports of a model with rotated boxes, whose NMS is in the file."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

import detector
from detector.deploy import comparison
from detector.deploy.comparison import Mismatch
from detector.ops import box_iou_rotated

pytestmark = pytest.mark.usefixtures("onnx_export")


@pytest.fixture
@torch.no_grad()
def model(untrained):
    """Its boxes are thin and tilted, so that upright NMS would keep other ones."""
    model = untrained(rotated=True, dcn_stages=(), stem_channels=4, max_detections=20, voting_iou=0.4, nms_iou=0.2)
    model.heads["rotated"].predictor.weight.mul_(30)
    model.heads["rotated"].predictor.bias[4] = 3
    return model


def assert_same_boxes(found, expected):
    boxes = torch.as_tensor(found["rotated_boxes"])
    assert len(boxes) == len(expected["rotated_boxes"]) > 5 and (boxes[:, 4].abs() > 10).any()
    assert box_iou_rotated(boxes, expected["rotated_boxes"]).amax(1).min() > 0.99


@pytest.mark.slow
def test_an_onnx_file_and_its_runner_predict_the_models_boxes(model, picture, tmp_path, openvino):
    path, image = detector.export(checkpoint=model, format="onnx", output=tmp_path), picture(0, 150, 200)
    [expected], tiled = detector.predict(model, image), picture(1, 256, 256)
    assert_same_boxes(detector.predict(path, tiled, tile=128)[0], detector.predict(model, tiled, tile=128)[0])
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    printed = subprocess.check_output([sys.executable, tmp_path / "run_model.py", tmp_path / "a.png"])
    assert_same_boxes(json.loads(printed), expected)
    assert_same_boxes(openvino(path)({"image": image.numpy()}), expected)


@pytest.mark.slow
def test_an_onnx_file_in_fp16_and_one_that_finds_nothing(model, picture, tmp_path):
    half = detector.export(checkpoint=model, format="onnx", dtype="fp16", output=tmp_path)
    assert detector.predict(half, picture(0))[0]["rotated_boxes"].dtype == torch.float32
    model.score_threshold = 1.0
    blind = detector.export(checkpoint=model, format="onnx", output=tmp_path)
    assert detector.predict(blind, picture(0))[0]["rotated_boxes"].shape == (0, 5)


@pytest.mark.slow
@torch.no_grad()
def test_pt2_gives_the_models_boxes(model, picture, tmp_path):
    module = torch.export.load(detector.export(checkpoint=model, format="pt2", output=tmp_path)).module()
    images = torch.stack([picture(1, 97, 131), picture(2, 97, 131)])
    outputs = module(images)
    for boxes, count, expected in zip(outputs["rotated_boxes"], outputs["counts"], model(images), strict=True):
        assert_same_boxes({"rotated_boxes": boxes[:count]}, expected)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_safetensors_hold_the_head(model, dtype, tmp_path):
    stored = detector.load(detector.export(checkpoint=model, format="safetensors", dtype=dtype, output=tmp_path))
    torch.testing.assert_close(stored.heads.state_dict(), model.heads.state_dict(), rtol=1e-3, atol=1e-6)


@torch.no_grad()
def test_the_check_catches_wrong_boxes_and_takes_any_way_to_write_the_right_ones(model):
    def run(calls, spoil):
        for images, threshold in calls:
            model.score_threshold = 0.05 if threshold is None else threshold
            [result] = model(images[-1:])
            result["rotated_boxes"] = spoil(result["rotated_boxes"])
            yield {name: value[None] for name, value in result.items()} | {
                "counts": torch.tensor([len(result["boxes"])])
            }

    def check(spoil):
        return comparison.compare_program(model, lambda calls: list(run(calls, spoil)))

    turn = torch.eye(5)[4]
    assert "so do their rotated boxes" in check(lambda boxes: boxes[:, [0, 1, 3, 2, 4]] + 90 * turn)
    for spoil in (turn.add, torch.eye(5)[0].add, (1 - 2 * turn).mul, lambda boxes: boxes * torch.nan):
        with pytest.raises(Mismatch, match="the rotated boxes"):
            check(spoil)
