import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou_loss

import detector
from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import ANCHOR_DELTA_WEIGHTS, decode, giou_loss, paired_iou
from detector.model.heads.roi_heads import calibrated
from detector.model.losses import iou_aware_loss
from detector.model.postprocess import select_detections
from detector.model.proposals.dense_stage import _anchors
from detector.model.proposals.task_aligned import Grid, assign
from tests.ops.support import HALVES, NEEDS_GPU, random_boxes

GRIDS = [Grid(12, 16, 8), Grid(6, 8, 16), Grid(3, 4, 32)]
ANCHORS = torch.cat([_anchors(grid, torch.zeros(1).double()) for grid in GRIDS])
DENSE = {"first_stage": "dense", "box_loss": "giou", "iou_aware": True, "stem_channels": 4, "roi_samples": 32}


def batch_of(boxes):
    """One image, with an empty slot after its boxes."""
    padded = torch.cat([boxes, boxes.new_zeros(1, 4)])[None]
    return Batch(None, None, padded, (torch.arange(len(boxes) + 1) < len(boxes)).long()[None])


def assigned_by_definition(predictions, gt_boxes):
    """{(object, cell): target}, with a loop over all cells."""
    ious = box_iou(gt_boxes, decode(predictions[:, 1:], ANCHORS, ANCHOR_DELTA_WEIGHTS))
    alignment = predictions[:, 0].sigmoid() * ious**6
    cells = [(grid.stride, x, y) for grid in GRIDS for y in range(grid.rows) for x in range(grid.columns)]

    def is_candidate(box, stride, *place):
        for at, start, end in zip(place, box[:2], box[2:]):
            away = abs(at - (start + end) / 2 // stride)
            if away > 2 or not (start < (at + 0.5) * stride < end or (stride == 8 and away == 0)):
                return False
        return True

    chosen = []
    for row, box in zip(alignment.tolist(), gt_boxes.tolist()):
        candidates = [index for index, cell in enumerate(cells) if is_candidate(box, *cell)]
        chosen.append(sorted(candidates, key=lambda index: -row[index])[:9])
    targets = {}
    for gt, own in enumerate(chosen):
        rivals = {cell: [other for other, theirs in enumerate(chosen) if cell in theirs] for cell in own}
        won = [cell for cell in own if ious[gt, cell] == ious[rivals[cell], cell].max()]
        targets |= {(gt, cell): alignment[gt, cell] / alignment[gt, won].max() * ious[gt, won].max() for cell in won}
    return {pair: float(target) for pair, target in targets.items()}


@pytest.mark.parametrize("seed", range(4))
def test_the_assignment_equals_its_definition(seed):
    torch.manual_seed(seed)
    corners = torch.rand(8, 2).double() * 50
    boxes = torch.cat([corners, corners + 10 + torch.rand(8, 2) * 36], 1)
    boxes[:2] = torch.tensor([[0, 0, 128, 96], [125, 93, 128, 96]])  # the whole image, and less than a cell
    predictions = torch.randn(len(ANCHORS), 5).double() * torch.tensor([1, 0.05, 0.05, 0.3, 0.3])
    cells, targets = assign(predictions[None], ANCHORS, GRIDS, batch_of(boxes))
    found = {(gt, int(cells[0, gt, k])): float(targets[0, gt, k]) for gt, k in targets[0].nonzero().tolist()}
    assert found == pytest.approx(assigned_by_definition(predictions, boxes), rel=1e-5)
    assert {0, 1} <= {gt for gt, _ in found}


def test_iou_and_its_loss_equal_torchvisions():
    boxes, others = random_boxes(50).double(), random_boxes(50).double()
    torch.testing.assert_close(paired_iou(boxes, others), box_iou(boxes, others).diag(), rtol=0, atol=1e-5)
    torch.testing.assert_close(giou_loss(boxes, others), generalized_box_iou_loss(boxes, others), rtol=0, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@HALVES
def test_it_trains_in_half_precision_and_on_an_image_without_objects(device, half, images, targets):
    model = detector.build("tiny", ["a", "b"], **DENSE).to(device)
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    for given, learns_boxes in ((targets, True), ([nothing] * 2, False)):
        model.zero_grad()
        with torch.autocast(device, half):
            losses = model(images, given)
        (16 * sum(losses.values())).backward()
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
        assert all(one.grad.isfinite().all() for one in model.parameters() if one.requires_grad)
        assert (
            model.rpn.predictor.weight.grad[1:].any()
            == model.roi_heads.stages[0].regressor.weight.grad.any()
            == learns_boxes
        )


def test_it_learns_to_propose_the_objects_first(images, targets):
    model = detector.build("tiny", ["a", "b"], dcn_stages=[], min_size=96, **DENSE)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(60):
        optimizer.zero_grad()
        sum(model(images, targets).values()).backward()
        optimizer.step()
    for found, target in zip(model.eval()(images), targets):
        best = found["boxes"][: len(target["boxes"])]
        assert box_iou(target["boxes"], best).amax(1).min() > 0.7


def test_its_score_enters_the_final_one(images):
    model = detector.build("tiny", ["a", "b"], score_threshold=0, **DENSE | {"iou_aware": False}).eval()
    before = model(images)[0]["scores"]
    model.rpn.sigmoid.register_forward_hook(lambda module, inputs, scores: scores / 4)
    torch.testing.assert_close(model(images)[0]["scores"], before / 2)


@pytest.mark.parametrize("stride", [4, 8, 16])
def test_the_pyramid_starts_at_its_stride_and_weights_fit_any(tmp_path, images, targets, stride):
    start = detector.save(detector.build("tiny", ["a", "b"], **DENSE), tmp_path / "start.pt")
    model, widths = detector.build("tiny", ["a", "b"], start, dense_stride=stride, masks=False, **DENSE), []
    model.backbone.register_forward_pre_hook(lambda module, inputs: widths.append(inputs[0].shape[3]))
    model.fpn.register_forward_hook(lambda module, inputs, levels: widths.extend(one.shape[3] for one in levels))
    sum(model(images, targets).values()).backward()
    assert model.strides == [one for one in (4, 8, 16, 32) if one >= stride]
    assert [widths[0] // width for width in widths[1:-1]] == model.strides
    assert all((one.grad is not None) == one.requires_grad for one in model.parameters())  # as DDP demands


def test_a_neck_that_makes_every_level_gives_the_same_detections(images):
    model = detector.build("tiny", ["a", "b"], score_threshold=0, **DENSE).eval()
    expected = model(images)
    model.fpn.finest = 0
    torch.testing.assert_close(model(images), expected, rtol=0, atol=0)


def test_the_iou_aware_loss_is_a_cross_entropy_with_soft_labels():
    gt_boxes, logits = torch.tensor([0.0, 0, 100, 10]).expand(1, 5, 4), torch.randn(1, 5, 3)
    boxes = torch.tensor([[[0.0, 0, width, 10] for width in (95, 65, 30, 100, 100)]])
    labels, valid = torch.tensor([[1, 2, 2, 0, 1]]), torch.tensor([[True, True, True, True, False]])
    soft_labels = torch.tensor([[0, 1, 0], [0.5, 0, 0.5], [1, 0, 0], [1, 0, 0]])
    expected = torch.nn.functional.cross_entropy(logits[0, :4], soft_labels, reduction="sum")
    torch.testing.assert_close(iou_aware_loss(logits, labels, boxes, gt_boxes, valid), expected)


def test_calibration_multiplies_the_odds():
    torch.testing.assert_close(calibrated(torch.tensor([0, 2 / 7, 1])), torch.tensor([0, 0.5, 1]))


@pytest.mark.parametrize(
    ("keys", "trained"),
    [
        ({"frozen_stages": 2, "dcn_stages": []}, {"layer2", "layer3"}),
        ({"frozen_stages": 2, "dcn_stages": [5]}, {"layer2", "layer3", "layer4"}),
        ({"frozen_stages": 0, "dcn_stages": []}, {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4"}),
    ],
)
def test_the_last_stage_is_frozen_only_beside_others_and_without_offsets(keys, trained):
    backbone = detector.build("tiny", ["a"], freeze_last_stage=True, **keys).backbone
    assert {name.split(".")[0] for name, one in backbone.named_parameters() if one.requires_grad} == trained


def test_weights_with_an_rpn_start_a_dense_model_and_the_reverse(tmp_path):
    with_rpn = detector.build("tiny", ["a"], stem_channels=4)
    dense = detector.build("tiny", ["a"], detector.save(with_rpn, tmp_path / "rpn.pt"), **DENSE)
    back = detector.build(
        "tiny", ["a"], detector.save(dense, tmp_path / "dense.pt"), stem_channels=4, first_stage="rpn"
    )
    torch.testing.assert_close(
        back.roi_heads.stages[0].state_dict(), with_rpn.roi_heads.stages[0].state_dict(), rtol=0, atol=0
    )
    assert detector.load(tmp_path / "dense.pt").config.first_stage == "dense" and back.config.first_stage == "rpn"


@pytest.mark.parametrize("agnostic", [False, True])
def test_box_voting_averages_a_classs_overlapping_candidates_by_their_squared_scores(agnostic):
    boxes = torch.tensor([[10.0, 10, 50, 50], [15, 10, 55, 50], [30, 10, 70, 50], [12, 10, 52, 50]]).repeat(1, 2, 1, 1)
    scores = torch.tensor([[[0.0, 0.0, 0.0, -1], [0.8, 0.4, 0.01, -1]]])  # the last slot is empty
    config = ModelConfig(voting_iou=0.65, agnostic_nms=agnostic)
    found = select_detections(scores, boxes, torch.tensor([[100, 100]]), config)
    assert found.counts.tolist() == [1] and found.labels[0, 0] == 2 and found.boxes.isfinite().all()
    torch.testing.assert_close(found.boxes[0, 0], torch.tensor([11.0, 10, 51, 50]))
