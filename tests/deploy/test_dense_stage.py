"""Exports of a model with the dense first stage, a cascade and box voting."""

import pytest
import torch

import detector
from tests.deploy.test_shipped import NAMES, assert_equals_the_model
from tests.deploy.test_tracing import agreement, open_session

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("onnx_export")]


@pytest.fixture
def checkpoint(untrained, tmp_path):
    keys = {"first_stage": "dense", "cascade_ious": (0.5, 0.6), "voting_iou": 0.65, "iou_aware": True}
    model = untrained(**keys, dcn_stages=(), stem_channels=4, max_detections=10)
    return detector.save(model, tmp_path / "model.pt")


def test_onnx_agrees_with_the_model(checkpoint, exported, picture):
    model, images = detector.load(checkpoint), [picture(0, 150, 200), picture(1, 140, 90)]
    assert agreement(open_session(exported(checkpoint, "onnx", "fp32")), model, images, 1e-3) >= 0.95


def test_batched_onnx_pt2_and_safetensors_agree_with_the_model(checkpoint, picture, tmp_path):
    paths = {
        format: detector.export(checkpoint=checkpoint, format=format, output=tmp_path / format, dtype="fp32", **keys)
        for format, keys in {"onnx": {"batch": True}, "pt2": {}, "safetensors": {}}.items()
    }
    model, images = detector.load(checkpoint), torch.stack([picture(0, 97, 131), picture(1, 97, 131)])
    outputs = open_session(paths["onnx"]).run(NAMES, {"images": images.numpy()})
    assert_equals_the_model(map(torch.from_numpy, outputs), model, images)
    outputs = torch.export.load(paths["pt2"]).module()(images)
    assert_equals_the_model([outputs[name] for name in NAMES], model, images)
    assert detector.load(paths["safetensors"]).config == model.config
