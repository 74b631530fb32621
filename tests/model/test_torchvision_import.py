"""Equivalence with torchvision, which stands in for a run on full COCO."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

import detector
from detector.config.data import DataConfig
from detector.datasets.splits import load_splits
from detector.loading.decoding import DecodedImage
from detector.weights.torchvision_import import convert_weights

EVERY_CANDIDATE = {"rpn_batch_size_per_image": 10**6, "box_batch_size_per_image": 10**6}


def agreement(found, expected):
    """The share of detections, on the side that has more, with a twin within 0.1 px and 0.001 in score."""
    twins = total = 0
    for ours, theirs in zip(found, expected, strict=True):
        close = torch.cdist(ours["boxes"], theirs["boxes"], torch.inf) <= 0.1
        close &= (ours["scores"][:, None] - theirs["scores"]).abs() <= 1e-3
        close &= ours["labels"][:, None] == theirs["labels"]
        twins += min(close.any(0).sum(), close.any(1).sum())
        total += max(close.shape)
    assert total >= 20
    return float(twins / total)


def assert_same_losses_and_gradients(theirs, images, targets):
    theirs = theirs.double()
    ours = detector.from_torchvision(theirs)
    images = [image.double() for image in images]
    targets = [target | {"boxes": target["boxes"].double()} for target in targets]
    expected, found = theirs(images, targets), ours(images, targets)
    assert found.keys() == expected.keys()
    for name, loss in expected.items():  # torchvision's objectness loss is fp32 even here
        torch.testing.assert_close(found[name], loss.double(), rtol=1e-6, atol=0, msg=name)
    statistics = {name: x for name, x in convert_weights(theirs.state_dict(), "it").items() if "running" in name}
    torch.testing.assert_close({name: ours.state_dict()[name] for name in statistics}, statistics, rtol=1e-6, atol=1e-9)
    sum(expected.values()).backward()
    sum(found.values()).backward()
    wanted = convert_weights({n: p.grad for n, p in theirs.named_parameters() if p.requires_grad}, "the gradients")
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters() if parameter.requires_grad}
    assert gradients.keys() == wanted.keys()
    for name, gradient in gradients.items():
        assert (gradient - wanted[name]).norm() < 1e-6 * wanted[name].norm(), name


@pytest.fixture(scope="module")
def coco_sample(real_data):
    path = str(real_data / "coco_sample/annotations/instances_val2017.json")
    val = load_splits(DataConfig(train=path, val=path), seed=0).val
    images = [DecodedImage.of(*val.decode(index)).pixels / 255 for index in range(4)]
    return images, [
        dict(zip(("boxes", "labels"), map(torch.from_numpy, val.targets(index)))) for index in range(len(images))
    ]


@pytest.fixture(scope="module")
def r50(hub_weights):
    """torchvision's R50-FPN with an ImageNet backbone, and heads whose scores are spread out."""
    imagenet = load_file(hub_weights("timm/resnet50.a1_in1k"))

    def build(**options):
        torch.manual_seed(0)
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
        backbone.body.load_state_dict({name: x for name, x in imagenet.items() if not name.startswith("fc.")})
        model = detection.FasterRCNN(backbone, 91, **options)
        model.roi_heads.box_predictor.cls_score.weight.data *= 8
        return model

    return build


@torch.no_grad()
@pytest.mark.slow
def test_detections_agree_on_coco_images(r50, coco_sample):
    theirs = r50(min_size=320, max_size=480, rpn_post_nms_top_n_test=300).eval()
    ours, images = detector.from_torchvision(theirs), coco_sample[0]
    assert ours.classes[:2] == ["person", "bicycle"] and len(ours.classes) == 90
    assert agreement(ours(images[:3]) + ours(images[3:4]), theirs(images[:3]) + theirs(images[3:4])) >= 0.97


@pytest.mark.slow
def test_losses_and_gradients_agree_on_coco_images(r50, coco_sample):
    theirs = r50(min_size=128, max_size=200, rpn_post_nms_top_n_train=50, **EVERY_CANDIDATE)
    assert_same_losses_and_gradients(theirs, coco_sample[0][:2], coco_sample[1][:2])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("norm", [FrozenBatchNorm2d, nn.BatchNorm2d])
def test_losses_and_gradients_agree_with_an_empty_image(small_torchvision, images, targets, norm, version):
    empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    theirs = small_torchvision(norm, version, rpn_post_nms_top_n_train=100, **EVERY_CANDIDATE)
    assert_same_losses_and_gradients(theirs, [*images, images[0].flip(1)], [*targets, empty])


@pytest.mark.parametrize("statistics_frozen", [False, True])
def test_frozen_stages_with_batch_norm_agree_in_training(small_torchvision, images, targets, statistics_frozen):
    theirs = small_torchvision(nn.BatchNorm2d, rpn_post_nms_top_n_train=100, **EVERY_CANDIDATE).double()
    body = theirs.backbone.body
    for module in (body.conv1, body.bn1, body.layer1):
        module.requires_grad_(False).train(not statistics_frozen)
    assert_same_losses_and_gradients(theirs, images, targets)


@torch.no_grad()
def test_sizes_thresholds_and_anchors_carry_over(small_torchvision, images):
    anchors = AnchorGenerator(((11,), (23,), (45,), (90,), (181,)), ((0.3, 1.7),) * 5)
    options = {"box_score_thresh": 0.3, "box_nms_thresh": 0.3, "box_detections_per_img": 30, "rpn_nms_thresh": 0.6}
    theirs = small_torchvision(rpn_anchor_generator=anchors, max_size=110, image_mean=[0.1] * 3, **options).eval()
    assert agreement(detector.from_torchvision(theirs)(images), theirs(images)) >= 0.97


@torch.no_grad()
@pytest.mark.parametrize("old_names", [False, True])
def test_state_dict_is_a_checkpoint(small_torchvision, images, tmp_path, old_names):
    theirs = small_torchvision().eval()
    weights = theirs.state_dict()
    if old_names:
        weights = {re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", name): x for name, x in weights.items()}
        assert {"rpn.head.conv.weight", "backbone.fpn.inner_blocks.0.bias"} < weights.keys()
    torch.save(weights, tmp_path / "theirs.pth")
    ours = detector.load(tmp_path / "theirs.pth", min_size=96, max_size=160)
    assert agreement(ours(images), theirs(images)) >= 0.97


@torch.no_grad()
@pytest.mark.slow
def test_coco_weights_come_from_torchvisions_cache(r50, images, tmp_path, monkeypatch):
    theirs = r50(min_size=96, max_size=160, rpn_post_nms_top_n_test=100).eval()
    for module in theirs.modules():
        if isinstance(module, FrozenBatchNorm2d):
            module.running_var += module.eps
            module.eps = 0.0  # as torchvision sets it for these weights
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = tmp_path / "hub/checkpoints" / detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.url.rpartition("/")[2]
    path.parent.mkdir(parents=True)
    torch.save(theirs.state_dict(), path)
    classes = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    ours = detector.build("r50_fpn_dcn", classes, "coco", min_size=96, max_size=160, test_proposals=100).eval()
    assert (ours.config.norm_eps, ours.config.roi_aligned, ours.config.dcn_stages) == (0, False, (3, 4, 5))
    assert agreement(ours(images), theirs(images)) >= 0.97

    pets = detector.build("r50_fpn", ["dog", "axolotl"], "coco")
    rows = theirs.roi_heads.box_predictor.cls_score.weight
    assert torch.equal(pets.roi_heads.stages[0].classifier.weight[:2], rows[[0, 18]])


@torch.no_grad()
@pytest.mark.slow
def test_v2_gives_torchvisions_detections_as_a_model_and_as_coco_weights(
    hub_weights, coco_sample, tmp_path, monkeypatch
):
    sizes, images = {"min_size": 224, "max_size": 320}, coco_sample[0][:2]
    theirs = detection.fasterrcnn_resnet50_fpn_v2(rpn_post_nms_top_n_test=50, rpn_post_nms_top_n_train=50, **sizes)
    theirs.backbone.body.load_state_dict(load_file(hub_weights("timm/resnet50.a1_in1k")), strict=False)
    for conv in theirs.rpn.head.conv:
        conv[0].weight *= 3
    theirs.roi_heads.box_predictor.cls_score.weight *= 8
    for module in theirs.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    theirs.train().backbone.body.eval()
    theirs(images, coco_sample[1][:2])  # gives the heads' norms real statistics
    expected = theirs.eval()(images)
    assert agreement(detector.from_torchvision(theirs)(images), expected) >= 0.97

    weights = detection.FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    path.parent.mkdir(parents=True)
    torch.save(theirs.state_dict(), path)
    for name in ("r50_fpn_v2", "r50_fpn_v2_dcn"):
        ours = detector.build(name, weights.meta["categories"][1:], "auto", test_proposals=50, **sizes).eval()
        assert (ours.config.head_norm, ours.config.norm_eps) == ("frozen_bn", 1e-5)
        assert agreement(ours(images), expected) >= 0.97


def test_other_architectures_are_refused_by_name(small_torchvision, tmp_path):
    def refused(model, message):
        with pytest.raises(detector.UserError, match=message):
            detector.from_torchvision(model)

    with torch.device("meta"):
        retina = detection.retinanet_resnet50_fpn(weights_backbone=None)
        refused(retina, "RetinaNet")
        refused(detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None), "not a ResNet")
    theirs = small_torchvision()
    dilated = copy.deepcopy(theirs)
    dilated.backbone.body.layer4[0].conv2.dilation = (2, 2)
    refused(dilated, r"layer4\.0\.conv2 is dilated")
    refused(small_torchvision(bbox_reg_weights=(1, 1, 1, 1)), "bbox_reg_weights")

    other = small_torchvision(version=2)
    other.roi_heads.box_head[1][1] = nn.GroupNorm(4, 16)
    refused(other, "heads' norms")
    shallow = small_torchvision(version=2)
    del shallow.rpn.head.conv[1]
    refused(shallow, r"missing: rpn\.conv2")

    torch.save({name: torch.zeros(1) for name in retina.state_dict()}, tmp_path / "retina.pth")
    with pytest.raises(detector.UserError, match=r"retina\.pth has '"):
        detector.load(tmp_path / "retina.pth")
