"""The mask head: against torchvision's, against geometry that is known, and from one set of weights to another."""

import re
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import detector
from detector.batch import pad_batch
from detector.model.heads import mask_head, slots
from detector.model.heads.mask_head import mask_targets, paste
from detector.model.preprocess import make_batch
from tests.model.test_torchvision_import import EVERY_CANDIDATE, assert_same_losses_and_gradients
from tests.ops.support import NEEDS_GPU

SMALL = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64, "masks": True}
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def triangles(boxes, height, width):
    """The lower left half of each box: no flip or turn leaves that as it is."""
    x1, y1, x2, y2 = boxes.T[..., None, None]
    x, y = (torch.arange(width) + 0.5 - x1) / (x2 - x1), (torch.arange(height)[:, None] + 0.5 - y1) / (y2 - y1)
    return ((x > 0) & (y < 1) & (x < y)).byte()


@pytest.fixture
def masked(images, targets):
    targets[1]["boxes"][0, 2:] = torch.tensor([101, 131])  # up to the image's edges
    return [one | {"masks": triangles(one["boxes"], *image.shape[1:])} for image, one in zip(images, targets)]


def assert_same_masks(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys() and len(theirs["masks"]) >= 10
        assert (theirs["masks"] > 0.5).sum() > 100
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)  # both scale the boxes by an fp32 ratio


@pytest.mark.parametrize(("norm", "version"), [(FrozenBatchNorm2d, 1), (nn.BatchNorm2d, 2)])
def test_losses_and_gradients_equal_torchvisions(small_torchvision, images, masked, norm, version):
    empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64), "masks": torch.zeros(0, 90, 120)}
    theirs = small_torchvision(norm, version, masks=True, rpn_post_nms_top_n_train=100, **EVERY_CANDIDATE)
    assert_same_losses_and_gradients(theirs, [*images, images[0].flip(1)], [*masked, empty])


@torch.no_grad()
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("version", [1, 2])
def test_pasted_masks_equal_torchvisions(small_torchvision, images, version, device):
    theirs = small_torchvision(version=version, masks=True, box_detections_per_img=20).double().eval().to(device)
    theirs.roi_heads.mask_predictor.mask_fcn_logits.bias.zero_()
    images = [image.double().to(device) for image in images]
    assert_same_masks(detector.from_torchvision(theirs)(images), theirs(images))


@torch.no_grad()
def test_a_state_dict_with_old_names_is_a_checkpoint(small_torchvision, images, tmp_path):
    theirs = small_torchvision(masks=True, box_detections_per_img=20).eval()
    theirs.roi_heads.mask_predictor.mask_fcn_logits.bias.zero_()

    def old_name(name):
        return re.sub(r"mask_head\.(\d)\.0", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}", name)

    torch.save({old_name(name): x for name, x in theirs.state_dict().items()}, tmp_path / "theirs.pth")
    ours = detector.load(tmp_path / "theirs.pth", min_size=96, max_size=160, max_detections=20)
    assert_same_masks(ours.double()([images[0].double()]), theirs.double()([images[0].double()]))


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "name"), [("r50_fpn", ""), ("r50_fpn_v2_dcn", "_v2")])
def test_coco_weights_are_those_of_torchvisions_mask_rcnn(preset, name, tmp_path, monkeypatch):
    name = f"maskrcnn_resnet50_fpn{name}"
    theirs = getattr(detection, name)(weights_backbone=None)
    weights = {"": detection.MaskRCNN_ResNet50_FPN_Weights, "v2": detection.MaskRCNN_ResNet50_FPN_V2_Weights}
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = tmp_path / "hub/checkpoints" / weights["v2" * name.endswith("v2")].COCO_V1.url.rpartition("/")[2]
    path.parent.mkdir(parents=True)
    torch.save(theirs.state_dict(), path)
    ours = detector.build(preset, ["axolotl", "dog"], "coco", masks=True)
    assert ours.config.norm_eps == (1e-5 if name.endswith("v2") else 0) and not ours.config.aligned_masks
    assert torch.equal(
        ours.heads["masks"].predictor.weight[1], theirs.roi_heads.mask_predictor.mask_fcn_logits.weight[18]
    )
    assert torch.equal(ours.heads["masks"].convs[3].weight, theirs.roi_heads.mask_head[3][0].weight)


def test_other_mask_heads_are_refused(small_torchvision):
    for change, message in [
        (lambda heads: setattr(heads.mask_roi_pool, "output_size", (7, 7)), "14 x 14"),
        (lambda heads: setattr(heads.mask_roi_pool, "sampling_ratio", 0), "sampling_ratio"),
        (lambda heads: setattr(heads.mask_head[1][0], "dilation", (2, 2)), "dilated"),
        (lambda heads: heads.mask_head.pop(3), r"missing: heads\.masks\.convs\.3"),
    ]:
        theirs = small_torchvision(masks=True)
        change(theirs.roi_heads)
        with pytest.raises(detector.UserError, match=message):
            detector.from_torchvision(theirs)


@pytest.mark.parametrize("aligned", [True, False])
def test_compact_masks_give_the_targets_of_dense_ones(aligned):
    gt_boxes, image = torch.tensor([[20.0, 30, 132, 86], [100, 10, 156, 122]]), torch.zeros(3, 128, 160)
    target = {"boxes": gt_boxes, "labels": torch.ones(2, dtype=torch.int64), "masks": triangles(gt_boxes, 128, 160)}
    model = detector.build("tiny", ["a"], **SMALL | {"min_size": 128})
    config = model.config
    batch, _ = make_batch([image], [target], config, 1, torch.float32, image.device)
    crops = [mask[None, None, y1:y2, x1:x2] for mask, (x1, y1, x2, y2) in zip(target["masks"], gt_boxes.long())]
    bitmaps = torch.cat([functional.interpolate(255.0 * crop, (56, 56), mode="area")[0] for crop in crops]).byte()
    boxes = (gt_boxes[[1, 0, 0]] + torch.tensor([[-9, 4, 2, -12], [7, -8, 15, 9], [0, 0, 0, 0]]))[None]
    rois = boxes, torch.tensor([[1, 0, 0]]), torch.ones(1, 3, dtype=torch.bool), aligned
    compact = mask_targets(batch.with_columns([{"masks": bitmaps}]), *rois)
    dense = mask_targets(model.heads["masks"].add_targets(batch, [image], [target], config), *rois)
    assert dense.mean() > 0.3 and (compact - dense).abs().mean() < 0.006


@pytest.mark.parametrize("side", [9, 40, 150])
def test_a_pasted_target_is_the_mask_again(side):
    gt_boxes, image = torch.tensor([[5.0, 3, 5 + side, 3 + side]]), torch.zeros(3, 160, 192)
    masks = triangles(gt_boxes + torch.tensor([0.5, 0, 0.5, 0]), 160, 192)
    target = {"boxes": gt_boxes, "labels": torch.ones(1, dtype=torch.int64), "masks": masks}
    model = detector.build("tiny", ["a"], **SMALL | {"min_size": 160})
    config = model.config
    batch, _ = make_batch([image], [target], config, 1, torch.float32, image.device)
    boxes, first = gt_boxes + torch.tensor([-1.3, -0.6, 2.2, 1.7]), torch.zeros(1, 1, dtype=torch.int64)
    batch = model.heads["masks"].add_targets(batch, [image], [target], config)
    grids = mask_targets(batch, boxes[None], first, first == 0, True)
    wrong = (paste(grids, boxes, (160, 192), True)[:, 0] > 0.5) != masks.bool()
    assert wrong.sum() <= 0.02 * masks.sum()


def batch_of(images, masked, has_mask):
    boxes, labels = ([target[name] for target in masked] for name in ("boxes", "labels"))
    bitmaps = [255 * triangles(torch.tensor([[0.0, 0, 56, 56]] * len(one)), 56, 56) for one in labels]
    columns = [{"masks": one, "has_mask": torch.tensor(has)} for one, has in zip(bitmaps, has_mask)]
    return pad_batch(images, boxes, labels, 160, 128).with_columns(columns)


def losses_and_gradients(model, batch):
    torch.manual_seed(0)
    model.zero_grad()
    losses = model.losses(batch)
    sum(losses.values()).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("keys", [{}, {"version": 2, "head_norm": "bn", "cascade_ious": [0.5, 0.6]}])
def test_skipping_empty_slots_and_upsampling_in_parts_change_nothing(images, masked, keys):
    model = detector.build("tiny", ["a", "b"], **SMALL, **keys, test_proposals=20, nms_iou=0.1).double()
    batch = batch_of(images, masked, [[True, False], [True]])
    skipping = losses_and_gradients(model, batch), model.eval().detect(batch)
    with (
        patch.object(slots, "_keeps_shapes", lambda tensor: True),
        patch.object(mask_head, "_VALUES_AT_A_TIME", 10_000),
    ):
        found = model.detect(batch)
        torch.testing.assert_close((losses_and_gradients(model.train(), batch), found), skipping)
    assert 0 < found.counts.min() < found.scores.shape[1]


@pytest.mark.parametrize("device", DEVICES)
def test_objects_with_only_boxes_train_the_box_heads_alone(images, masked, device):
    model = detector.build("tiny", ["a", "b"], **SMALL, version=2, head_norm="bn").to(device)
    with torch.autocast(device, torch.float16):
        losses, gradients = losses_and_gradients(model, batch_of(images, masked, [[False] * 2, [False]]).to(device))
    assert losses["loss_mask"] == 0 < losses["loss_box_reg"]
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert not any(gradient.any() for name, gradient in gradients.items() if name.startswith("heads.masks."))


@torch.no_grad()
def test_many_detections_run_in_parts_and_none_give_no_masks(images, monkeypatch):
    model = detector.build("tiny", ["a", "b"], **SMALL).eval()
    whole = model(images)
    monkeypatch.setattr(slots, "_SLOTS_AT_A_TIME", 7)
    torch.testing.assert_close(model(images), whole)
    assert len(whole[0]["masks"]) > 7
    model.score_threshold = 1.0
    assert [one["masks"].shape for one in model(images)] == [(0, 1, 90, 120), (0, 1, 131, 101)]


def test_targets_without_fitting_masks_are_named(images, masked):
    model = detector.build("tiny", ["a", "b"], **SMALL)
    for masks, found in [(None, "NoneType"), (masked[0]["masks"], r"\[2, 90, 120\]")]:
        with pytest.raises(ValueError, match=rf"targets\[1\]\['masks'\].*\[1, 131, 101\], not {found}"):
            model(images, [masked[0], masked[1] | {"masks": masks}])


def test_a_box_checkpoint_starts_a_mask_run_and_the_reverse(tmp_path):
    boxes_only = detector.save(detector.build("tiny", ["a", "b"], **SMALL | {"masks": False}), tmp_path / "boxes.pt")
    first = detector.build("tiny", ["a", "b"], boxes_only, **SMALL)
    with_masks = detector.save(first, tmp_path / "masks.pt")
    for back in (
        detector.build("tiny", ["a", "b"], with_masks, **SMALL | {"masks": False}),
        detector.load(with_masks, masks=False),
    ):
        torch.testing.assert_close(back.state_dict(), detector.load(boxes_only).state_dict(), rtol=0, atol=0)
    with pytest.raises(detector.UserError, match="has no mask head"):
        detector.load(boxes_only, masks=True)

    rows = first.heads["masks"].predictor.weight
    assert torch.equal(
        detector.build("tiny", ["b", "c", "d"], with_masks, **SMALL).heads["masks"].predictor.weight[0], rows[1]
    )
    shared = detector.build("tiny", ["c"], with_masks, **SMALL, shared_regressor=True)
    torch.testing.assert_close(shared.heads["masks"].predictor.weight, rows.mean(0, keepdim=True))
