"""safetensors exports."""

import json

import pytest
import safetensors.torch
import torch

import detector
from detector import UserError
from detector.portable.migration import FORMAT_VERSION
from detector.weights.checkpoint import read_file


def test_fp32_gives_the_very_same_detections(trained, exported, picture):
    images = [picture(0, 97, 131), picture(1, 333, 250)]
    found, wanted = detector.load(exported(trained, "safetensors"))(images), detector.load(trained)(images)
    assert all(len(result["boxes"]) for result in wanted)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_fp16_is_the_weights_rounded_once(trained, exported):
    stored = safetensors.torch.load_file(exported(trained, "safetensors", "fp16"))
    torch.testing.assert_close(
        stored, {name: x.half() for name, x in read_file(trained).weights.items()}, rtol=0, atol=0
    )


def test_the_metadata_has_overrides_and_names_but_no_training_state(altered, exported):
    classes, ids = ["猫 🐈", 'قطة, "big"\n', "${oc.env:HOME}\udcff"], [17, "n02", 0]
    source = altered(classes=classes, category_ids=ids, training={"momentum": torch.ones(3)})
    path = exported(source, "safetensors", min_size=96)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["detector"])
        assert set(file.keys()) == set(read_file(source).weights)
    assert header.pop("model") == read_file(source).header()["model"] | {"min_size": 96}
    assert (header.pop("best_threshold"), header.pop("training_scale")) == (None, None)
    assert header == {"format_version": FORMAT_VERSION, "classes": classes, "category_ids": ids, "precision": "fp16"}
    model = detector.load(path)
    assert (model.classes, model.category_ids, model.config.min_size) == (classes, ids, 96)


@pytest.mark.parametrize("norm", ["frozen_bn", "bn"])
def test_batch_norm_stays_fp32(untrained, export_model, norm):
    model = untrained(norm=norm)
    weights = model.state_dict()
    weights["backbone.bn1.running_var"][0] = 1e-9  # 0 in fp16
    weights["backbone.bn1.weight"][0] = 1e-3
    stored = safetensors.torch.load_file(export_model(model, "safetensors", "fp16"))
    wanted = {name: x if ".bn" in name or "downsample.1" in name else x.half() for name, x in weights.items()}
    torch.testing.assert_close(stored, wanted, rtol=0, atol=0)


def test_fp16_weights_that_round_to_another_model_are_refused(altered, exported):
    # GroupNorm undoes the factor, so only rounding tells this model from the trained one.
    path = altered({"backbone.conv1.weight": lambda weight: weight * 1e-7})
    exported(path, "safetensors", norm_eps=1e-20)
    with pytest.raises(UserError, match=r"(?s)does not match.*features_0 differs.*dtype=fp32"):
        exported(path, "safetensors", "fp16", norm_eps=1e-20)
