import sys

import pytest
import torch

import detector

timm = pytest.importorskip("timm")
SMALL = {"min_size": 64, "max_size": 96, "dcn_stages": []}


@pytest.mark.parametrize(
    "name", ["convnext_atto", "regnetx_002", pytest.param("swin_tiny_patch4_window7_224", marks=pytest.mark.slow)]
)
def test_it_trains_in_fp16_and_comes_back_from_a_file(images, targets, tmp_path, name):
    model = detector.build("tiny", ["a", "b"], backbone=f"timm/{name}", score_threshold=0, **SMALL)
    with torch.autocast("cpu", torch.float16):
        losses = model(images, targets)
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    expected = [found | {"names": 0} for found in detector.predict(model, images)]
    assert len(expected[0]["boxes"])
    torch.testing.assert_close(
        [
            found | {"names": 0}
            for found in detector.predict(
                detector.save(model, tmp_path / "a.pt"), images, device="cpu", score_threshold=0
            )
        ],
        expected,
    )


def test_timms_resnet_is_our_own(hub_weights):
    hub_weights("timm/resnet18.a1_in1k")
    ours = detector.build("r18_lite", ["a"], "auto")
    theirs = detector.build("r18_lite", ["a"], "auto", backbone="timm/resnet18.a1_in1k")
    pixels = torch.randn(2, 3, 64, 96)
    torch.testing.assert_close(theirs.backbone(pixels), ours.backbone(pixels), rtol=1e-3, atol=1e-3)  # in train mode

    def trained(module):
        return [name for name, parameter in module.named_parameters() if parameter.requires_grad]

    assert trained(theirs.backbone.body) == trained(ours.backbone)


@pytest.mark.parametrize("name", ["convnext_atto", "mobilenetv4_conv_small_035", "test_vit"])
def test_a_classifiers_file_loads_silently_unless_it_lacks_a_weight(tmp_path, caplog, name):
    state = timm.create_model(name).state_dict()
    first = next(key for key in state if state[key].dim() == 4)
    torch.save(state, path := tmp_path / "weights.pt")
    body = detector.build("tiny", ["a"], str(path), backbone=f"timm/{name}", **SMALL).backbone.body
    assert torch.equal(next(one for one in body.parameters() if one.dim() == 4), state.pop(first))
    assert not [record for record in caplog.records if record.name.startswith("timm")]
    torch.save(state, path)
    with pytest.raises(detector.UserError, match=f"does not fit.*{first}"):
        detector.build("tiny", ["a"], str(path), backbone=f"timm/{name}", **SMALL)


def test_frozen_stages_end_at_their_stride():
    body = detector.build("tiny", ["a"], backbone="timm/convnext_atto", frozen_stages=3, **SMALL).backbone.body
    trained = {name.split(".")[0] for name, parameter in body.named_parameters() if parameter.requires_grad}
    assert trained == {"stages_2", "stages_3"}


def test_it_brings_its_own_mean_and_deviation_unless_they_are_set():
    keys = SMALL | {"backbone": "timm/tf_mobilenetv3_small_minimal_100"}
    config = detector.build("tiny", ["a"], image_std=[1, 1, 1], **keys).config
    assert (config.image_mean, config.image_std) == ((0.5, 0.5, 0.5), (1, 1, 1))


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"backbone": "timm/resnet19"}, "no model 'resnet19'"),
        ({"backbone": "timm/resnet18.nothing"}, "no model"),
        ({"backbone": "timm/eva02_tiny_patch14_224"}, r"strides \[14\], not 4, 8, 16, 32"),
        ({"backbone": "timm/regnetx_002", "attention_windows": 2}, "attention_windows=1"),
        ({"backbone": "timm/deit_tiny_distilled_patch16_224"}, "otherwise than a plain"),
        ({"backbone": "convnext_atto"}, "timm/NAME"),
        ({"backbone": "timm/regnetx_002", "dcn_stages": [5]}, r"dcn_stages=\[\]"),
    ],
)
def test_what_cannot_be_a_backbone_is_named(keys, message):
    with pytest.raises(detector.UserError, match=message):
        detector.build("tiny", ["a"], **SMALL | keys)


def test_a_missing_package_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(detector.UserError, match="pip install timm"):
        detector.build("tiny", ["a"], backbone="timm/convnext_atto", **SMALL)
