"""The model's parts can be wrapped, replaced and run by themselves."""

import copy
from functools import partial

import pytest
import torch
import torchvision
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

import detector
from detector.config.model import ModelConfig
from detector.model.backbones.resnet import ResNet
from detector.model.faster_rcnn import FasterRCNN
from detector.model.heads.box_stage import BoxStage
from detector.model.postprocess import select_detections
from tests.ops.support import random_boxes

SMALL = {"fpn_channels": 8, "head_channels": 16, "min_size": 64, "max_size": 128, "score_threshold": 0.0}
SMALL |= {"train_proposals": 50, "test_proposals": 20, "roi_samples": 16}


def frozen_resnet():
    backbone = ResNet(ModelConfig("resnet18", 4, (4,), norm="frozen_bn", train_norm_affine=True))
    for tensor in backbone.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1)
    return backbone


def outputs_and_gradients(backbone, pixels):
    maps = backbone(pixels)
    return maps, torch.autograd.grad(sum(one.square().mean() for one in maps), list(backbone.parameters()))


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, partial(torch.compile, backend="eager"), nn.Sequential])
def test_a_wrapped_block_still_runs(wrap):
    plain, pixels = frozen_resnet(), torch.randn(2, 3, 64, 64)
    wrapped = copy.deepcopy(plain)
    for stage in (wrapped.layer1, wrapped.layer3):
        stage[0] = wrap(stage[0])
    torch.testing.assert_close(outputs_and_gradients(wrapped, pixels), outputs_and_gradients(plain, pixels))


def test_a_replaced_convolution_keeps_its_norm():
    backbone, pixels = frozen_resnet(), torch.randn(1, 3, 64, 64)
    expected, ordinary = backbone(pixels), nn.Conv2d(4, 4, 3, padding=1, bias=False)
    ordinary.load_state_dict(backbone.layer1[0].conv1.state_dict())
    backbone.layer1[0].conv1 = ordinary
    torch.testing.assert_close(backbone(pixels), expected, rtol=1e-4, atol=1e-4)


def test_a_hook_sees_its_layer_before_the_relu_and_pruning_takes_effect():
    backbone, pixels, seen = frozen_resnet(), torch.randn(1, 3, 64, 64), []
    conv, expected = backbone.layer1[0].conv1, backbone(pixels)
    with conv.register_forward_hook(lambda module, inputs, output: seen.append(output.min())):
        torch.testing.assert_close(backbone(pixels), expected)
    assert seen[0] < 0
    prune.l1_unstructured(conv, "weight", 0.5)
    for _ in range(2):
        backbone(pixels)[0].sum().backward()
    assert torch.equal(conv.weight_orig.grad != 0, conv.weight_mask != 0)


@torch.no_grad()
@pytest.mark.parametrize("norm", ["gn", "bn", "frozen_bn"])
def test_every_module_runs_by_itself(images, norm):
    model = FasterRCNN(ModelConfig("resnet10", 4, norm=norm, **SMALL), ["a"]).eval()
    calls = []

    def record(module, inputs, output):
        calls.append((module, copy.deepcopy((inputs, output))))

    parts = {model.backbone, model.fpn, model.rpn, model.roi_heads, model.pooler, *model.roi_heads.stages}
    hooks = [part.register_forward_hook(record) for part in parts]
    model(images)
    for hook in hooks:
        hook.remove()
    assert {part for part, _ in calls} == parts
    for part, (inputs, output) in calls:
        torch.testing.assert_close(part(*inputs), output)
    block, features = model.backbone.layer2[0], torch.randn(1, 4, 8, 8)
    by_layer = block.bn2(block.conv2(block.bn1(block.conv1(features)).relu())) + block.downsample(features)
    torch.testing.assert_close(block(features), by_layer.relu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (8, 16)])
def test_a_backbone_of_ordinary_layers_trains_and_detects(plain_backbone, images, targets, dtype, strides):
    keys = SMALL | {"anchor_sizes": [32] * (len(strides) + 1)}
    model = detector.build("tiny", ["a", "b"], backbone=plain_backbone(strides), **keys)
    found = {}
    for half in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", dtype, enabled=half):
            found[half] = sum(model(images, targets).values())
    torch.testing.assert_close(found[True], found[False], rtol=0.05, atol=0)
    found[True].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(parameter.grad.any() for parameter in model.backbone.parameters())
    with torch.no_grad(), torch.autocast("cpu", dtype):
        assert len(model.eval()(images)[0]["boxes"])


@pytest.mark.parametrize(
    ("strides", "divisor", "padded"),
    [((16, 32, 64), 1, (128, 128)), ((7, 14), 1, (98, 140)), ((8, 16), 80, (160, 160))],
)
def test_a_backbone_gets_the_padding_that_it_needs(plain_backbone, images, strides, divisor, padded):
    backbone, seen = plain_backbone(strides), {}
    backbone.size_divisor = divisor
    keys = {"min_size": 90, "max_size": 120, "anchor_sizes": [32] * (len(strides) + 1), "anchor_ratios": [1]}
    model = detector.build("tiny", ["a"], backbone=backbone, **keys).eval()
    backbone.register_forward_pre_hook(lambda _, inputs: seen.update(images=inputs[0]))
    model.rpn.anchors.register_forward_hook(lambda _, inputs, anchors: seen.update(anchors=anchors.boxes))
    model(images[:1])
    assert seen["images"].shape[2:] == padded and model.strides == list(strides)
    assert seen["images"][..., :90, :120].all() and seen["images"].count_nonzero() == 3 * 90 * 120
    last_cell = seen["anchors"][(padded[0] // strides[0]) * (padded[1] // strides[0]) - 1]
    assert (last_cell[:2] + 16).tolist() == [padded[1] - strides[0], padded[0] - strides[0]]


@pytest.mark.parametrize(
    "changes, message",
    [({"strides": ()}, "`strides`"), ({"strides": (4, 16)}, "must double"), ({}, "anchor_sizes must hold 3")],
)
def test_a_backbone_that_does_not_fit_is_named(plain_backbone, changes, message):
    backbone = plain_backbone((8, 16))
    vars(backbone).update(changes)
    with pytest.raises(detector.UserError, match=message):
        detector.build("tiny", ["a"], backbone=backbone)


def test_the_pooler_and_the_stages_can_be_replaced(images, targets):
    config = ModelConfig("resnet10", 4, norm="gn", **SMALL)
    pooled = []

    class Pooler(nn.Module):
        def forward(self, levels, boxes, valid):
            pooled.append(boxes)
            return levels[0][:, :, :7, :7].repeat_interleave(boxes.shape[1], 0)

    stages = [BoxStage(config, 2) for _ in range(2)]
    model = FasterRCNN(config, ["a", "b"])
    model.roi_heads.pooler, model.roi_heads.stages = Pooler(), nn.ModuleList(stages)
    losses = model(images, targets)
    assert {"loss_box_reg", "loss_box_reg_2"} < losses.keys()
    sum(losses.values()).backward()
    assert all(parameter.grad.any() for stage in stages for parameter in stage.parameters())
    model.eval()(images)
    assert len(pooled) == 4 and not torch.equal(pooled[2], pooled[3])
    model.pooler = Pooler()
    with pytest.raises(detector.UserError, match=r"Replace model\.roi_heads\.pooler"):
        model(images)


@torch.no_grad()
def test_the_threshold_of_a_loaded_model_can_be_changed(trained, images):
    model = detector.load(trained, score_threshold=0)
    scores = model(images)[0]["scores"]
    model.score_threshold = scores[2]
    assert torch.equal(model(images)[0]["scores"], scores[:2])
    with pytest.raises(detector.UserError, match=r"model\.score_threshold must be"):
        model.score_threshold = 50


def test_float_images_in_the_range_of_bytes_are_refused(trained, images):
    with pytest.raises(detector.UserError, match=r"images\[1\] .* divide it by 255"):
        detector.load(trained)([images[0], images[1] * 255])
    in_bytes = {key: [255 * value for value in getattr(ModelConfig, key)] for key in ("image_mean", "image_std")}
    found = detector.load(trained, score_threshold=0, **in_bytes)([images[0] * 255])
    torch.testing.assert_close(found, detector.load(trained, score_threshold=0)(images[:1]), rtol=0, atol=1e-2)


def test_agnostic_nms_is_plain_nms_over_all_classes():
    torch.manual_seed(0)
    scores, boxes = torch.rand(2, 3, 40), random_boxes(2, 3, 40).clamp(min=0) + torch.tensor([0, 0, 1, 1])
    found = select_detections(
        scores, boxes, torch.full((2, 2), 999), ModelConfig(agnostic_nms=True, score_threshold=0.2)
    )
    for image, count in enumerate(found.counts.tolist()):
        kept = torchvision.ops.nms(boxes[image].flatten(0, 1), scores[image].flatten(), 0.5)
        kept = kept[scores[image].flatten()[kept] > 0.2]
        assert torch.equal(found.boxes[image, :count], boxes[image].flatten(0, 1)[kept])
        assert torch.equal(found.labels[image, :count], kept // 40 + 1)
    assert (
        found.counts
        < select_detections(scores, boxes, torch.full((2, 2), 999), ModelConfig(score_threshold=0.2)).counts
    ).all()


@pytest.mark.parametrize("tile", [None, 64])
def test_with_agnostic_nms_no_box_lies_on_a_better_one(trained, shapes, tile):
    def worst_overlap(agnostic):
        [found] = detector.predict(
            trained, next(shapes.glob("val/*")), score_threshold=0, agnostic_nms=agnostic, tile=tile
        )
        return torchvision.ops.box_iou(found["boxes"], found["boxes"]).triu(1).max()

    assert worst_overlap(True) <= 0.5001 < worst_overlap(False)
