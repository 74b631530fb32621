"""What images teach where some classes are unlabelled. The second class stands for those."""

import pytest
import torch

import detector
from detector.batch import pad_batch
from detector.model.unlabelled import unlabelled_at

SMALL = {"stem_channels": 4, "fpn_channels": 8, "train_proposals": 60, "roi_samples": 32}
MODELS = {
    "rpn": {},
    "cascade": {"cascade_ious": [0.5, 0.6]},
    "dense": {"first_stage": "dense", "iou_aware": True, "box_loss": "giou", "cascade_ious": [0.5, 0.6]},
}


@pytest.fixture(params=MODELS)
def model(request):
    return detector.build("tiny", ["a", "b"], **SMALL, **MODELS[request.param]).train()


def batch_of(unlabelled, boxes=(), seams=(0, 0)):
    image = torch.rand(3, 64, 96, generator=torch.Generator().manual_seed(1))
    batch = pad_batch([image], [torch.tensor(boxes).view(-1, 4)], [torch.ones(len(boxes))], 64, 96)
    if unlabelled is None:
        return batch
    return batch._replace(unlabelled=torch.tensor(unlabelled).expand(1, 4, 2), seams=torch.tensor([seams]))


def losses(model, batch, believes=None):
    """With `believes`, every box stage is sure that each box is of that label."""
    for stage in model.roi_heads.stages if believes is not None else []:
        stage.classifier.bias.data = 20.0 * (torch.arange(3) == believes)
    torch.manual_seed(0)
    return model.losses(batch)


def test_what_may_be_an_unlabelled_object_costs_nothing_in_any_stage(model):
    as_background = losses(model, batch_of(None), believes=2)
    assert as_background["loss_objectness"] > 0 and as_background["loss_classifier"] > 10
    spared = losses(model, batch_of([False, True]), believes=2)
    assert spared["loss_objectness"] == 0 and sum(spared.values()) < 1e-6


def test_a_labelled_class_on_nothing_still_costs(model):
    found = losses(model, batch_of([False, True]), believes=1)
    assert all(loss > 5 for name, loss in found.items() if name.startswith("loss_classifier"))


def test_the_first_stage_learns_the_background_that_the_second_is_sure_of(model):
    assert losses(model, batch_of([False, True]), believes=0)["loss_objectness"] > 0


def test_a_labelled_object_is_not_let_off_as_an_unlabelled_one(model):
    found = losses(model, batch_of([False, True], [[10.0, 10, 50, 50]]), believes=2)
    assert found["loss_classifier"] > 0.5 and found["loss_objectness"] > 0


def test_a_fully_labelled_image_among_others_teaches_what_it_does_alone(model):
    alone, among = (losses(model, batch_of(gap, [[10.0, 10, 50, 50]])) for gap in (None, [False, False]))
    torch.testing.assert_close(among, alone, rtol=0, atol=0)


@pytest.mark.parametrize("gap", [[False, True], [True, True]])
def test_gradients_are_finite_in_fp16(model, gap):
    with torch.autocast("cpu", torch.float16):
        sum(losses(model, batch_of(gap, [[10.0, 10, 50, 50]])).values()).backward()
    gradients = torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])
    assert gradients.isfinite().all() and gradients.any()


def test_a_box_belongs_to_the_corner_that_holds_its_centre():
    corners = [[False, False], [False, True], [True, False], [True, True]]
    boxes = torch.tensor([[[0.0, 0, 70, 30], [30, 0, 60, 30], [0, 10, 20, 40], [30, 10, 96, 64]]])
    assert unlabelled_at(boxes, batch_of(corners, seams=(40, 20))).tolist() == [corners]
