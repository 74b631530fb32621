"""The rotated head: its boxes, its loss, and the NMS that goes by them."""

import math

import pytest
import torch
from torchvision.ops import box_convert, box_iou

import detector
from detector.config.model import ModelConfig
from detector.model.heads.rotated_head import Moments
from detector.model.postprocess import select_detections
from detector.ops import box_iou_rotated
from tests.ops.test_rotated import random_rotated

SMALL = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64, "rotated": True}


def moments_of(boxes):
    x, y, width, height, degrees = boxes.double().unbind(-1)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    spreads = (width * cos).hypot(height * sin), (width * sin).hypot(height * cos)
    slant = ((height**2 - width**2) * cos * sin / math.prod(spreads)).atanh()
    fields = x, y, *spreads, slant, (4 * degrees).deg2rad().cos(), (4 * degrees).deg2rad().sin()
    return Moments(*(field.to(boxes.dtype) for field in fields))


def upright(boxes):
    corners = box_convert(boxes, "cxcywhr", "xyxyxyxy").unflatten(-1, (4, 2))
    return torch.cat([corners.amin(-2), corners.amax(-2)], -1)


@pytest.mark.parametrize("aspect", [1, 1.001, 1.3, 5, 300])
def test_the_right_moments_give_the_box_back_and_the_least_loss_in_fp32(aspect):
    torch.manual_seed(0)
    boxes = random_rotated(100)
    boxes[:, 3], boxes[:16, 4] = boxes[:, 2] / aspect, 22.5 * torch.arange(16)
    found = moments_of(boxes).rectangles()
    assert box_iou_rotated(found[:, None], boxes[:, None]).min() > 0.999 and found[:, 4].abs().max() <= 45
    assert moments_of(boxes).errors(boxes).max() < 0.011
    for change in torch.diag(torch.tensor([1, 1, 2, 2, 5.0])):
        assert moments_of(boxes + change).errors(boxes).min() > 0.015


@pytest.mark.parametrize("sides", [(30, 30), (30, 29), (60, 10)])
def test_the_loss_has_no_jump_at_any_angle_and_does_not_depend_on_how_a_box_is_written(sides):
    angles = torch.linspace(-180, 180, 3601)[:, None]
    truth = torch.cat([torch.tensor([50.0, 40, *sides]).expand(3601, -1), angles], 1)
    predicted = moments_of(torch.tensor([51.0, 40, *sides, 44]))
    errors = predicted.errors(truth)
    assert errors.diff().abs().max() < 0.005 and errors.max() > errors.min() + 0.3
    assert angles[errors.argmin()].item() % 90 == pytest.approx(44, abs=0.2)
    swapped = truth[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, 90])
    torch.testing.assert_close(predicted.errors(swapped), errors)


def test_wild_deltas_and_empty_boxes_give_finite_losses_gradients_and_boxes():
    deltas = torch.tensor([0, 6e4, -6e4]).half()[torch.cartesian_prod(*[torch.arange(3)] * 7)].requires_grad_()
    for box in (torch.zeros(4), torch.tensor([0.0, 0, 4000, 3])):
        for truth in (torch.zeros(5), torch.tensor([9, 9, 4000, 0, 30.0])):
            moments = Moments.of(deltas, box.expand(len(deltas), 4))
            (gradient,) = torch.autograd.grad(moments.errors(truth).sum(), deltas)
            assert all(one.isfinite().all() for one in (moments.errors(truth), gradient, moments.rectangles()))


@pytest.mark.parametrize("agnostic", [False, True])
def test_tilted_neighbours_survive_nms_and_do_not_vote_for_each_other(agnostic):
    """Ten planks side by side, each found twice, and one that crosses them all."""
    steps = torch.arange(10.0)[:, None] * 8 / math.sqrt(2) + 200
    planks = torch.cat([steps, steps, torch.tensor([[200, 8, 45]]).expand(10, -1)], 1)
    planks = torch.cat([planks, planks[4:5] * torch.tensor([1, 1, 1, 1, -1])])
    rotated = torch.cat([planks, planks + torch.tensor([0.5, 0, 0, 0, 0])])
    boxes, scores = upright(rotated).expand(1, 30, -1, -1), torch.zeros(1, 30, 22)
    scores[0, 17] = torch.cat([torch.linspace(0.9, 0.8, 11), torch.full((11,), 0.7)])
    config, size = ModelConfig(voting_iou=0.65, agnostic_nms=agnostic), torch.tensor([[500, 500]])
    assert box_iou(boxes[0, 0, :1], boxes[0, 0, 1:2]) > 0.8
    assert select_detections(scores, boxes, size, config).counts < 4
    [found] = select_detections(scores, boxes, size, config, rotated=rotated[None]).per_image()
    assert found["labels"].tolist() == [18] * 11
    shifts = found["boxes"] - upright(planks)
    assert (shifts[:, ::2] > 0.1).all() and (shifts.abs() < 0.25).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_model_takes_and_gives_rotated_boxes_in_the_images_own_pixels(images, targets, dtype):
    torch.manual_seed(0)
    model = detector.build("tiny", ["a", "b", "c"], None, **SMALL, test_flip=True, max_detections=5)
    same = [torch.nn.functional.pad(box_convert(one["boxes"], "xyxy", "cxcywh"), (0, 1)) for one in targets]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        losses = []
        for turn in (0, 40):
            torch.manual_seed(0)
            turned = [one | {"rotated_boxes": boxes + turn * torch.eye(5)[4]} for one, boxes in zip(targets, same)]
            losses.append(model(images, turned)["loss_rotated"])
        results = model.eval()(images)
    assert losses[0].dtype == torch.float32 and losses[0] < 1 < losses[1]  # an untrained head gives its upright box
    for result in results:
        assert result["rotated_boxes"].dtype == torch.float32 and len(result["boxes"]) == 5
        torch.testing.assert_close(upright(result["rotated_boxes"]), result["boxes"], atol=1, rtol=0)


def test_targets_without_fitting_rotated_boxes_are_named(images, targets):
    model = detector.build("tiny", ["a", "b", "c"], None, **SMALL)
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
    assert model(images, [nothing, nothing])["loss_rotated"] == 0
    count = len(targets[0]["labels"])
    for boxes, message in [(None, "must be a tensor of shape"), (torch.full((count, 5), math.nan), "must be finite")]:
        with pytest.raises(ValueError, match=rf"targets\[0\]\['rotated_boxes'\] {message}"):
            model(images, [targets[0] | {"rotated_boxes": boxes}, nothing])
