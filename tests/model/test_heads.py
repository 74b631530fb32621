"""Heads with `losses` and `predict`, and the columns that they take and give."""

import pytest
import torch
from torch import nn
from torchvision.ops import box_iou

import detector
from detector.batch import pad_batch
from detector.model import postprocess
from detector.model.preprocess import make_batch

SMALL = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64, "score_threshold": 0.0}


class MassHead(nn.Module):
    """Learns a number that the targets give for each object."""

    def __init__(self, pooler):
        super().__init__()
        self.pooler, self.predictor = pooler, nn.Linear(8, 1)

    def forward(self, levels, boxes, valid):
        return self.predictor(self.pooler(levels, boxes, valid).mean((2, 3))).view(valid.shape)

    def add_targets(self, batch, images, targets, config):
        return batch.with_columns([{"mass": one["mass"]} for one in targets])

    def losses(self, levels, rois, batch):
        errors = self(levels, rois.boxes, rois.positive) - batch.columns["mass"].gather(1, rois.gt_index)
        return {"loss_mass": errors.square().where(rois.positive, 0).sum() / rois.positive.sum()}

    def predict(self, levels, detections):
        return {"mass": self(levels, detections.boxes, detections.valid)}


class Saying(nn.Module):
    def __init__(self, say):
        super().__init__()
        self.say = say

    def losses(self, levels, rois, batch):
        return {}

    def predict(self, levels, detections):
        return self.say(detections)


class Corners(Saying):
    def __init__(self):
        super().__init__(lambda found: {"corners": found.boxes.unflatten(2, (2, 2))})

    def rescale(self, columns, factors):
        return {"corners": columns["corners"] * factors[:, None, None]}


def build(**keys):
    return detector.build("tiny", ["a", "b"], **SMALL | keys)


def test_a_head_learns_from_its_targets_and_its_values_arrive_in_the_results(images, targets):
    model = build()
    model.extra_heads["mass"] = head = MassHead(model.pooler)
    targets = [one | {"mass": torch.full((len(one["labels"]),), 3.0)} for one in targets]
    optimizer = torch.optim.Adam(head.parameters(), 0.1)
    for _ in range(20):
        optimizer.zero_grad()
        model(images, targets)["loss_mass"].backward(inputs=list(head.parameters()))
        optimizer.step()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        results = model.eval()(images)
    for found in results:
        assert found["mass"].shape == found["scores"].shape and found["mass"].dtype == torch.float32
        assert 1.5 < found["mass"].median() < 4.5


@torch.no_grad()
@pytest.mark.parametrize("keys", [{}, {"test_flip": True}, {"masks": True}], ids=["plain", "flip", "masks"])
def test_columns_stay_with_their_boxes_and_move_to_the_original_image(images, keys):
    model = build(**keys, test_proposals=10).eval()
    expected = model(images)
    model.extra_heads["corners"] = torch.compile(Corners(), backend="eager")
    model.extra_heads["twice"] = Saying(lambda found: {"twice": 2 * found.labels})
    for pasted in (False, True):
        for found, wanted in zip(model(images, pasted=pasted), expected, strict=True):
            assert 0 < len(found["boxes"]) < model.config.max_detections
            torch.testing.assert_close(found.pop("corners").flatten(1), wanted["boxes"])
            assert torch.equal(found.pop("twice"), 2 * wanted["labels"])
            if pasted:
                torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "say, message",
    [
        (lambda found: found.scores, "dict of columns by name, not a Tensor"),
        (lambda found: {"scores": found.scores}, "Two parts .* 'scores'"),
        (lambda found: {"x": found.counts}, r"'x' must be a tensor \[2, \d+, \.\.\.\], not \[2\]"),
        (lambda found: {"x": [1]}, "not a list"),
    ],
)
def test_columns_that_do_not_fit_are_named(images, say, message):
    model = build().eval()
    model.extra_heads["x"] = Saying(say)
    with pytest.raises(detector.UserError, match=message):
        model(images)


def test_a_head_that_only_adds_losses_may_have_a_predict_of_its_own(images, targets):
    class Counting(nn.Module):
        def predict(self, levels):
            return levels[0].mean()

        def forward(self, levels, rois, batch):
            return {"loss_count": self.predict(levels)}

    model = build()
    model.extra_heads["count"] = Counting()
    assert "loss_count" in model(images, targets)
    assert list(model.eval()(images)[0]) == ["boxes", "scores", "labels"]


def test_a_batch_pads_its_columns_and_keeps_them_through_every_change(images):
    boxes, labels = [torch.zeros(0, 4), torch.ones(2, 4)], [torch.zeros(0), torch.ones(2)]
    bare, points = pad_batch(images, boxes, labels, 160, 128), torch.arange(12).view(2, 3, 2)
    batch = bare.with_columns([{"points": torch.zeros(0)}, {"points": points}]).map(lambda tensor: tensor[1:])
    assert bare.columns == {} and batch.columns["points"].shape == (1, 32, 3, 2)
    assert torch.equal(batch.columns["points"][0, :2], points) and not batch.columns["points"][0, 2:].any()


@torch.no_grad()
@pytest.mark.parametrize("keys", [{}, {"first_stage": "dense", "test_flip": True, "voting_iou": 0.6}])
def test_a_detections_depth_is_that_of_the_best_proposal_on_it(images, keys, monkeypatch):
    model = build(**keys, test_candidates=40, test_proposals=30).eval()
    batch, _ = make_batch(images, None, model.config, 2, torch.float32, images[0].device)
    whole = model.detect(batch)
    assert whole.columns == {}
    model.reports_depths = True
    monkeypatch.setattr(postprocess, "_DETECTIONS_AT_A_TIME", 7)
    found, (proposals, _) = model.detect(batch), model.propose(model.pyramid(batch), batch, training=False)
    assert torch.equal(found.boxes, whole.boxes) and found.counts.min() > 7
    ranks = torch.arange(30) / 30
    assert (proposals.depths >= ranks).all() and (proposals.depths < 1).all() and not proposals.depths[:, 0].any()
    for result, boxes, valid, depths in zip(found.per_image(), proposals.boxes, proposals.valid, proposals.depths):
        expected = [
            depths[valid][ious >= min(0.5, ious.max())].min() for ious in box_iou(result["boxes"], boxes[valid])
        ]
        torch.testing.assert_close(result["list_depths"], torch.stack(expected))


def test_a_head_that_shares_the_poolers_weights_is_stored(tmp_path):
    saved, filled = build(roi_pooling="deformable"), build(roi_pooling="deformable")
    for model in (saved, filled):
        model.extra_heads["mass"] = MassHead(model.pooler)
    detector.load(detector.save(saved, tmp_path / "model.safetensors"), model=filled)
    torch.testing.assert_close(filled.state_dict(), saved.state_dict(), rtol=0, atol=0)
