"""A plain vision transformer as the backbone."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import detector
from benchmarks.counting import count_ops, saved_bytes
from detector.config.training import RunConfig, TrainConfig
from detector.training.optimizer import make_optimizer
from detector.training.step import Stepper
from tests.model.test_fake_cuda import Recorder, cuda_autocast  # noqa: F401
from tests.training.test_step import CPU, make_batch

timm = pytest.importorskip("timm")
SMALL = {"backbone": "timm/test_vit", "min_size": 64, "max_size": 96, "fpn_channels": 8, "head_channels": 16}
SMALL |= {"roi_samples": 8, "test_proposals": 20}


def build(weights=None, **keys):
    """Its six blocks make stages that end with blocks 1, 3, 4 and 6."""
    model = detector.build("dinov2_s", ["a", "b"], weights, **SMALL | {"attention_windows": 2} | keys)
    for name, parameter in model.backbone.named_parameters():
        if name.endswith(("token", "pos_embed")) and not weights:  # timm's are all but zero
            parameter.data.normal_()
    return model


def patches_of(backbone, images):
    """What the transformer gives the new layers."""
    seen = []
    with backbone.adapter.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1])):
        backbone(images)
    return seen[0]


@pytest.mark.parametrize("name", ["test_vit", "test_vit2"], ids=["class token", "register"])
def test_without_windows_it_is_timms_model(name):
    backbone, images = build(backbone=f"timm/{name}", attention_windows=1).backbone, torch.randn(2, 3, 160, 160)
    blocks = [end - 1 for end in backbone.stage_ends]
    expected = backbone.body.forward_intermediates(images, blocks, norm=True, intermediates_only=True)
    torch.testing.assert_close(patches_of(backbone, images), torch.cat(expected, 1))


def test_a_window_sees_only_itself_until_a_stage_ends():
    backbone, images = build().backbone, torch.randn(2, 3, 64, 96, requires_grad=True)

    def pixels_seen(whole_image_blocks):
        for end in backbone.stage_ends:
            backbone.body.blocks[end - 1].attn.proj.weight.data.normal_(0, 0.02 * whole_image_blocks)
        return torch.autograd.grad(patches_of(backbone, images)[1, -1, 3, 2], images)[0].any(1)

    expected = torch.zeros(2, 64, 96, dtype=torch.bool)
    expected[1, 32:, :48] = True
    assert torch.equal(pixels_seen(False), expected)
    expected[1] = True
    assert torch.equal(pixels_seen(True), expected)


def test_dinov2_at_patches_of_16_gives_its_features_at_14(hub_weights):
    file = str(hub_weights(name := "timm/vit_small_patch14_dinov2.lvd142m"))
    backbone = detector.build("dinov2_s", ["a"], "auto", attention_windows=1).backbone
    theirs = timm.create_model(name[5:], True, pretrained_cfg_overlay={"file": file}, dynamic_img_size=True)
    scene = torch.randn(1, 3, 9, 12)
    small, large = (functional.interpolate(scene, (18 * side, 24 * side), mode="bicubic") for side in (14, 16))
    with torch.no_grad():
        expected = theirs.forward_intermediates(small, [2, 5, 8, 11], norm=True, intermediates_only=True)
        assert torch.cosine_similarity(patches_of(backbone, large), torch.cat(expected, 1)).mean() > 0.98


@pytest.mark.parametrize(("windows", "first_stage"), [(2, "dense"), (3, "rpn")])
def test_fp16_gives_the_losses_of_fp32_and_every_weight_a_gradient(images, targets, windows, first_stage):
    model, losses = build(attention_windows=windows, first_stage=first_stage, masks=True), {}
    for image, target in zip(images, targets):
        target["masks"] = torch.ones(len(target["boxes"]), *image.shape[1:], dtype=torch.bool)
    for half in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.float16, enabled=half):
            losses[half] = sum(model(images, targets).values())
    torch.testing.assert_close(losses[True], losses[False], rtol=0.02, atol=0)
    (256 * losses[True]).backward()
    assert all(one.grad.isfinite().all() and one.grad.any() for one in model.backbone.parameters())


def test_recomputing_saves_memory_and_changes_no_gradient():
    images, found = torch.randn(2, 3, 64, 96), {}
    for recompute in (False, True):
        torch.manual_seed(0)
        backbone = build(recompute=recompute).backbone
        backbone.body.blocks[2].mlp.drop1.p = 0.5
        sum(features.square().sum() for features in backbone(images)).backward()
        saved = saved_bytes(lambda backbone=backbone: backbone(images), backbone.parameters())
        found[recompute] = [one.grad for one in backbone.parameters()], saved
    torch.testing.assert_close(found[True][0], found[False][0], rtol=0, atol=0)
    assert found[True][1] < 0.7 * found[False][1]


@pytest.mark.parametrize(("stages", "blocks"), [(1, "012345"), (2, "12345"), (4, "45"), (5, "")])
def test_frozen_stages_leave_the_later_blocks_and_the_new_layers(stages, blocks):
    backbone = build(frozen_stages=stages).backbone
    trained = {name.split(".")[2] for name, one in backbone.named_parameters() if one.requires_grad and "body" in name}
    assert trained == ({*blocks, "weight", "bias"} if blocks else set())  # and the last norm
    assert all(one.requires_grad for one in backbone.adapter.parameters())


@pytest.mark.parametrize(("backbone_lr", "last"), [(None, 0.075), (4e-4, 0.2)])
def test_the_transformer_learns_slowly_under_adamw_and_the_new_layers_under_muon(backbone_lr, last):
    model, config = build(), TrainConfig(optimizer="muon", lr=2e-3, backbone_lr=backbone_lr, layer_decay=0.5)
    groups = {one: group for group in make_optimizer(model, config).param_groups for one in group["params"]}
    expected = {"adapter.join.weight": ("new", 1), "body.norm.weight": (None, last)}
    expected |= {"body.blocks.5.attn.qkv.weight": (None, last), "body.blocks.3.mlp.fc1.weight": (None, last / 4)}
    for name, (kind, factor) in expected.items():
        group = groups[model.backbone.get_parameter(name)]
        assert (group.get("muon"), group["rate_factor"]) == (kind, pytest.approx(factor)), name
    assert groups[model.backbone.body.pos_embed]["weight_decay"] == 0


def test_a_step_reads_nothing_from_the_device():
    train = TrainConfig(optimizer="muon", backbone_lr=1e-5, layer_decay=0.8, ema_decay=0.9, loss_scale=16)
    stepper, batch = Stepper(build(attention_windows=3, recompute=True), RunConfig(train=train), CPU), make_batch()
    counts = count_ops(lambda: stepper.step([batch], 1e-3))
    assert counts.ops > 500 and not counts.host_reads and not stepper.read().skipped


@pytest.mark.parametrize(("recipe", "backbone"), [("dinov2", "test_vit"), ("edge", "mobilenetv4_conv_small_035")])
@pytest.mark.slow
def test_the_recipe_trains_and_resumes_on_tiles_with_masks_and_opens_without_a_download(
    run, shapes, with_masks, monkeypatch, recipe, backbone
):
    monkeypatch.setattr("detector.weights.download.from_hub", None)
    keys = {**SMALL, "backbone": f"timm/{backbone}", "tile": 96, "attention_windows": 2 if recipe == "dinov2" else 1}
    model = [f"model.{key}={value}" for key, value in keys.items()]
    data = [*with_masks, f"data.val={shapes / 'val.json'}", "data.workers=0", "device=cpu"]
    run("train", f"experiment={recipe}", "weights=null", *model, *data, "train.steps=2", "output=run")
    assert "resumed at step 2" in run("train", "resume=run", "train.steps=3")
    [found] = detector.predict("run", torch.zeros(3, 100, 150, dtype=torch.uint8), device="cpu", score_threshold=0)
    assert len(found["boxes"]) == len(found["masks"]) > 0


def test_on_a_gpu_attention_is_in_fp16_and_the_tokens_between_blocks_in_fp32(cuda_autocast):  # noqa: F811
    torch.set_autocast_dtype("cuda", torch.float16)
    backbone, seen = build().backbone, set()
    for block in backbone.body.blocks:
        block.register_forward_hook(lambda _, inputs, tokens: seen.add(("tokens", tokens.dtype)))
        block.attn.register_forward_hook(lambda _, inputs, tokens: seen.add(("attention", tokens.dtype)))
    with FakeTensorMode(), torch.no_grad():
        weights = {name: torch.empty(one.shape, device="cuda") for name, one in backbone.named_parameters()}
        images = torch.empty(2, 3, 576, 768, dtype=torch.float16, device="cuda")
        with Recorder() as recorder:
            maps = torch.func.functional_call(backbone, weights, images)
    assert seen == {("tokens", torch.float32), ("attention", torch.float16)} and not recorder.blocking_copies
    assert [(one.dtype, 768 // one.shape[3]) for one in maps] == [(torch.float16, stride) for stride in (4, 8, 16, 32)]
