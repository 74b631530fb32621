"""Exports of a model whose backbone is a vision transformer."""

import pytest
import torch

import detector
from tests.deploy.test_shipped import NAMES, assert_equals_the_model
from tests.deploy.test_tracing import agreement, open_session

pytest.importorskip("timm")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("onnx_export")]
KEYS = {"dcn_stages": (), "first_stage": "dense", "max_detections": 10}
SIZES = [(150, 200), (140, 90), (97, 400)]


@pytest.fixture
def vit(untrained, tmp_path):
    return detector.save(untrained(backbone="timm/test_vit", attention_windows=3, **KEYS), tmp_path / "model.pt")


def test_a_transformer_with_windows_takes_any_size_in_onnx(vit, exported, picture, openvino):
    images = [picture(number, *size) for number, size in enumerate(SIZES)]
    path, model = exported(vit, "onnx", "fp32"), detector.load(vit)
    assert agreement(open_session(path), model, images, 1e-3) >= 0.95
    compiled = openvino(path)
    for image, expected in zip(images, detector.predict(model, images)):
        boxes = torch.tensor(compiled({"image": image.numpy()})["boxes"])
        assert len(boxes) and torch.cdist(expected["boxes"], boxes).min(1).values.median() < 0.1
    exported(vit, "onnx", "fp16")  # which compares the layers' outputs


def test_a_transformer_takes_batches_in_int8(vit, shapes, picture, tmp_path):
    model = detector.load(vit)
    model.classes = ["circle", "square"]
    keys = {"format": "onnx", "dtype": "int8", "batch": True, "data": {"val": shapes / "val.json"}}
    path, images = detector.export(checkpoint=model, output=tmp_path / "out", **keys), [picture(0), picture(1)]
    for found, expected in zip(*(detector.predict(one, images, batch_size=2) for one in (path, model))):
        torch.testing.assert_close(found["scores"], expected["scores"], atol=0.05, rtol=0)


def test_a_transformer_with_windows_takes_any_size_and_batch_in_pt2(vit, exported, picture):
    program = torch.export.load(exported(vit, "pt2")).module()
    for count, size in enumerate(SIZES, 1):
        images = torch.stack([picture(number, *size) for number in range(count)])
        outputs = program(images)
        assert_equals_the_model([outputs[name] for name in NAMES], detector.load(vit), images)
