"""Exports with `model.test_flip`."""

import pytest
import torch

import detector
from tests.deploy.test_shipped import NAMES, assert_equals_the_model
from tests.deploy.test_tracing import agreement, open_session

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("onnx_export")]


def test_every_graph_holds_the_flip(untrained, picture, tmp_path):
    plain = untrained(first_stage="dense", dcn_stages=(), stem_channels=4, max_detections=10)
    checkpoint = detector.save(plain, tmp_path / "model.pt")
    model, images = detector.load(checkpoint, test_flip=True), torch.stack([picture(0, 97, 131), picture(1, 97, 131)])

    def export(name, **keys):
        return detector.export(checkpoint=checkpoint, model={"test_flip": True}, output=tmp_path / name, **keys)

    session = open_session(export("single", format="onnx"))
    assert agreement(session, model, images) >= 0.95 > agreement(session, plain, images)
    outputs = open_session(export("batched", format="onnx", batch=True)).run(NAMES, {"images": images.numpy()})
    assert_equals_the_model(map(torch.from_numpy, outputs), model, images)
    outputs = torch.export.load(export("program", format="pt2")).module()(images)
    assert_equals_the_model([outputs[name] for name in NAMES], model, images)
