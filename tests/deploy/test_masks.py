"""Exports of a model with masks."""

import pytest
import torch

import detector
from detector.deploy import comparison
from detector.deploy.comparison import Mismatch
from tests.deploy.test_keypoints import assert_same_points
from tests.deploy.test_tracing import open_session

pytestmark = pytest.mark.usefixtures("onnx_export")
SMALL = {"masks": True, "dcn_stages": (), "stem_channels": 4, "max_detections": 10}


@pytest.fixture
@torch.no_grad()
def model(untrained, picture):
    """About half of each mask is filled."""
    model = untrained(**SMALL)
    model.heads["masks"].predictor.weight.normal_(std=0.3)
    model.heads["masks"].predictor.bias -= model([picture(0)], pasted=False)[0]["masks"].logit().median()
    return model


def assert_same_masks(found, expected, most_wrong=0.002):
    assert len(found["masks"]) == len(expected["masks"]) > 0 and expected["masks"].areas().sum() > 100
    order = torch.cdist(expected["boxes"], found["boxes"]).argmin(1)
    wrong = found["masks"][order].dense() != expected["masks"].dense()
    assert wrong.sum() <= most_wrong * expected["masks"].areas().sum()


@pytest.mark.slow
@pytest.mark.parametrize("batch", [False, True])
def test_an_onnx_file_predicts_the_models_masks(model, batch, picture, tmp_path, openvino):
    path = detector.export(checkpoint=model, format="onnx", batch=batch, output=tmp_path)
    for image, keys in [(picture(0, 150, 200), {}), (picture(1, 256, 256), {"tile": 128})]:
        assert_same_masks(detector.predict(path, image, **keys)[0], detector.predict(model, image, **keys)[0])

    pixels = picture(0, 150, 200).numpy()
    inputs, session = {"images": pixels[None]} if batch else {"image": pixels}, open_session(path)
    assert session.get_outputs()[-1].shape == [*(["batch", 10] if batch else ["detections"]), 28, 28]
    assert openvino(path)(inputs)["masks"] == pytest.approx(session.run(["masks"], inputs)[0], abs=1e-3)


@pytest.mark.slow
def test_an_onnx_file_in_fp16_and_one_that_finds_nothing(model, picture, tmp_path):
    half = detector.export(checkpoint=model, format="onnx", dtype="fp16", output=tmp_path)
    [result] = detector.predict(half, picture(0))
    assert result["masks"].areas().sum() > 100
    model.score_threshold = 1.0
    blind = detector.export(checkpoint=model, format="onnx", output=tmp_path)
    assert open_session(blind).run(["masks"], {"image": picture(0).numpy()})[0].shape == (0, 28, 28)


@pytest.mark.slow
@torch.no_grad()
def test_pt2_gives_the_models_grids_and_keypoints(untrained, picture, tmp_path):
    model = untrained(**SMALL, aligned_masks=False, shared_regressor=True, keypoints=True, keypoint_convs=(8,))
    torch.nn.init.normal_(model.heads["masks"].predictor.weight, std=0.3)
    module = torch.export.load(detector.export(checkpoint=model, format="pt2", output=tmp_path)).module()
    for images in (picture(0, 97, 131)[None], torch.stack([picture(1), picture(2)])):
        outputs = module(images)
        for index, expected in enumerate(model(images, pasted=False)):
            torch.testing.assert_close(outputs["masks"][index], expected["masks"], rtol=0, atol=1e-3)
            assert_same_points({name: output[index] for name, output in outputs.items()}, expected)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_safetensors_hold_the_head(model, dtype, picture, tmp_path):
    path = detector.export(checkpoint=model, format="safetensors", dtype=dtype, output=tmp_path)
    torch.testing.assert_close(
        detector.load(path).heads["masks"].state_dict(), model.heads["masks"].state_dict(), rtol=1e-3, atol=1e-6
    )


@torch.no_grad()
@pytest.mark.parametrize(
    "spoil", [lambda masks: masks.mT, lambda masks: masks.roll(1, 0), lambda masks: masks * torch.nan]
)
def test_the_check_catches_wrong_masks(model, spoil):
    def run(calls, spoil):
        for images, threshold in calls:
            model.score_threshold = 0.05 if threshold is None else threshold
            [result] = model(images[-1:], pasted=False)
            result = {name: value[None] for name, value in (result | {"masks": spoil(result["masks"])}).items()}
            yield result | {"counts": torch.tensor([result["scores"].shape[1]])}

    assert "so do their masks" in comparison.compare_program(model, lambda calls: list(run(calls, torch.clone)))
    with pytest.raises(Mismatch, match="logits of the masks"):
        comparison.compare_program(model, lambda calls: list(run(calls, spoil)))


def test_a_head_that_overflows_in_fp16_is_refused(model, tmp_path):
    for conv in model.heads["masks"].convs:
        conv.weight.data *= 100
    with pytest.raises(detector.UserError, match="the mask head overflows"):
        detector.export(checkpoint=model, format="safetensors", dtype="fp16", output=tmp_path)
