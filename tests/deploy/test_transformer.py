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


def test_a_transformer_with_windows_takes_any_size_in_onnx(vit, exported, picture):
    images = [picture(number, *size) for number, size in enumerate(SIZES)]
    assert agreement(open_session(exported(vit, "onnx", "fp32")), detector.load(vit), images, 1e-3) >= 0.95
    exported(vit, "onnx", "fp16")  # which compares the layers' outputs


def test_a_transformer_with_windows_takes_any_size_and_batch_in_pt2(vit, exported, picture):
    program = torch.export.load(exported(vit, "pt2")).module()
    for count, size in enumerate(SIZES, 1):
        images = torch.stack([picture(number, *size) for number in range(count)])
        outputs = program(images)
        assert_equals_the_model([outputs[name] for name in NAMES], detector.load(vit), images)
