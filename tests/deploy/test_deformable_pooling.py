"""Exports of a model whose pooling offsets are far from zero."""

import pytest
import torch

import detector
from tests.deploy.test_shipped import NAMES, assert_equals_the_model
from tests.deploy.test_tracing import agreement, open_session

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("onnx_export")]


@pytest.fixture
def checkpoint(untrained, tmp_path):
    model = untrained(roi_pooling="deformable", roi_aligned=False, dcn_stages=(), stem_channels=4, max_detections=10)
    torch.nn.init.normal_(model.pooler.predictor.weight, std=5)
    return detector.save(model, tmp_path / "model.pt")


def test_onnx_agrees_with_the_model_and_not_with_rigid_pooling(checkpoint, exported, picture):
    model, images = detector.load(checkpoint), [picture(0, 150, 200), picture(1, 140, 90)]
    for dtype, tolerance in (("fp32", 1e-3), ("fp16", 1e-2)):
        session = open_session(exported(checkpoint, "onnx", dtype))
        assert agreement(session, model, images, tolerance) >= 0.95, dtype
    model.pooler.predictor.weight.data[: 2 * 49] = 0
    assert agreement(session, model, images, tolerance) < 0.5


def test_batched_onnx_pt2_and_safetensors_agree_with_the_model(checkpoint, picture, tmp_path):
    def export(format, **keys):
        return detector.export(checkpoint=checkpoint, format=format, output=tmp_path / format, **keys)

    model, images = detector.load(checkpoint), torch.stack([picture(0, 97, 131), picture(1, 97, 131)])
    outputs = open_session(export("onnx", batch=True)).run(NAMES, {"images": images.numpy()})
    assert_equals_the_model(map(torch.from_numpy, outputs), model, images)
    outputs = torch.export.load(export("pt2")).module()(images)
    assert_equals_the_model([outputs[name] for name in NAMES], model, images)
    torch.testing.assert_close(detector.load(export("safetensors", dtype="fp32")).state_dict(), model.state_dict())
