import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torchvision.models import ResNet18_Weights, resnet18

import detector
from detector.weights.checkpoint import Checkpoint

SMALL = {"stem_channels": 8, "fpn_channels": 16, "head_channels": 32}
SHAPES = ["circle", "square", "triangle"]


@torch.no_grad()
@pytest.mark.parametrize("name, version", [("r18_lite", 2), ("r18_lite_dcn", 2), ("r18_lite_dcn", 1)])
def test_imagenet_backbone_computes_what_the_classifier_does(hub_weights, name, version):
    classifier, pixels = resnet18().eval(), torch.randn(1, 3, 64, 64)
    classifier.load_state_dict(load_file(hub_weights("timm/resnet18.a1_in1k")))
    model = detector.build(name, ["a"], "imagenet", dcn_version=version)
    expected = torch.nn.Sequential(*list(classifier.children())[:-2])(pixels)
    torch.testing.assert_close(model.backbone(pixels)[-1], expected, rtol=1e-3, atol=1e-4)
    trained = {name.split(".")[0] for name, weight in model.backbone.named_parameters() if weight.requires_grad}
    assert (model.config.norm, trained) == ("frozen_bn", {"layer2", "layer3", "layer4"})


def test_torchvision_backbone_by_name_and_by_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path, classifier = tmp_path / "hub/checkpoints" / ResNet18_Weights.IMAGENET1K_V1.url.rpartition("/")[2], resnet18()
    path.parent.mkdir(parents=True)
    torch.save(classifier.state_dict(), path)
    for weights in ("torchvision/IMAGENET1K_V1", path):
        backbone = detector.build("r18_lite", ["a"], weights).backbone
        assert torch.equal(backbone.layer4[1].conv2.weight, classifier.layer4[1].conv2.weight)
    with pytest.raises(detector.UserError, match="do not fit the model"):
        detector.build("r50_fpn", ["a"], path)


def test_from_scratch_is_group_norm_with_zero_offsets():
    model = detector.build("r18_lite_dcn", ["a"], backbone="resnet101", stem_channels=2, dcn_stages=[4])
    offsets = {name: weight for name, weight in model.named_parameters() if "offset" in name}
    assert model.config.norm == "gn" and all(parameter.requires_grad for parameter in model.parameters())
    assert len(offsets) == 2 * 23 and all("layer3" in name and not weight.any() for name, weight in offsets.items())


@pytest.mark.slow
def test_a_missing_download_says_how_to_fetch_it(tmp_path, shapes):
    with socket.socket() as unheard:  # bound, but it never listens
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "empty")}
        command = [sys.executable, "-m", "detector", "train", "experiment=lite", f"data.train={shapes}"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "Retrying" not in result.stderr and "Traceback" not in result.stderr
    assert f"Fetch {endpoint}/timm/resnet18.a1_in1k/resolve/main/model.safetensors" in result.stderr
    assert not (tmp_path / "outputs").exists()


def test_other_classes_keep_their_rows_by_name(trained, caplog):
    old, new = (
        detector.load(trained).roi_heads.stages[0],
        detector.build("tiny", ["triangle", "star", "circle"], trained, **SMALL),
    )
    assert torch.equal(new.roi_heads.stages[0].classifier.weight[[0, 1, 3]], old.classifier.weight[[0, 3, 1]])
    assert torch.equal(new.roi_heads.stages[0].regressor.bias.view(3, 4)[[0, 2]], old.regressor.bias.view(3, 4)[[2, 0]])
    assert new.roi_heads.stages[0].classifier.bias[2] == 0 and not new.roi_heads.stages[0].regressor.bias[4:8].any()
    assert "kept from the weights: triangle, circle. Started afresh: star." in caplog.text


@torch.no_grad()
def test_adding_dcn_keeps_the_output(trained, images):
    expected = detector.load(trained, score_threshold=0.0)(images)
    model = detector.build("tiny", SHAPES, trained, dcn_stages=[2, 3, 4, 5], score_threshold=0.0, **SMALL).eval()
    assert len(expected[0]["boxes"]) and hasattr(model.backbone.layer1[0].conv2, "conv_offset_mask")
    torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-3)


def test_the_users_anchors_and_sizes_stay(trained):
    keys = {"anchor_sizes": (8, 16, 24, 40, 80), "anchor_ratios": (1.0, 4.0), "min_size": 200}
    model = detector.build("tiny", SHAPES, trained, **keys, **SMALL)
    assert {key: getattr(model.config, key) for key in keys} == keys
    assert model.rpn.anchors.shapes[0].tolist() == [[-4, -4, 4, 4], [-2, -8, 2, 8]]
    assert torch.equal(model.rpn.predictor.weight[:5], detector.load(trained).rpn.predictor.weight[5:10])


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_a_bare_state_dict_may_have_prefixes(trained, tmp_path, prefix):
    weights = detector.load(trained).state_dict()
    torch.save({prefix + name: tensor for name, tensor in weights.items()}, tmp_path / "bare.pt")
    model = detector.build("tiny", SHAPES, tmp_path / "bare.pt", **SMALL)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"fpn_channels": 32}, "of another shape: fpn.lateral.0.weight"),
        ({"dcn_stages": []}, "not in the model: backbone.layer3.0.conv2.conv_offset_mask"),
        ({"dcn_version": 1}, "of another shape"),
        ({"backbone": "resnet18"}, "missing: backbone.layer1.1"),
        ({"norm": "frozen_bn"}, "missing: backbone.bn1.running_mean"),
    ],
)
def test_any_other_mismatch_is_an_error(trained, keys, message):
    with pytest.raises(detector.UserError, match=message):
        detector.build("tiny", SHAPES, trained, **SMALL | keys)


def test_batch_norm_is_not_loaded_into_group_norm(tmp_path):
    Checkpoint.of(detector.build("tiny", ["a"], norm="bn")).save(tmp_path / "bn.pt")
    with pytest.raises(detector.UserError, match=r"not in the model: backbone\.bn1\.running_mean"):
        detector.build("tiny", ["a"], tmp_path / "bn.pt", norm="gn")
