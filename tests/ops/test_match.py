import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from detector.ops import reference
from detector.ops.match import match_boxes
from detector.ops.reference import BACKGROUND, IGNORED
from tests.ops.support import LAYOUTS, WILD, assert_equal, random_boxes, wide


def oracle(boxes, gt_boxes, gt_valid, low, high, rescue):
    """For one image. torchvision would rescue every box for a ground truth that touches none, so those are left out."""
    overlaps = box_iou(*(x.to("cpu", wide(x.dtype)) for x in (gt_boxes, boxes)))
    slots = (gt_valid.cpu() & (overlaps > 0).any(1)).nonzero()[:, 0]
    if not len(slots):
        return torch.full((len(boxes),), BACKGROUND)
    matches = Matcher(high, low, rescue)(overlaps[slots])
    return slots[matches.clamp(min=0)].where(matches >= 0, matches)


def test_matches_torchvision(device, dtype):
    for seed, (count, gt_count) in enumerate([(1, 1), (255, 7), (256, 1), (257, 30), (700, 9), (40, 70)]):
        torch.manual_seed(seed)
        layout = list(LAYOUTS.values())[seed % len(LAYOUTS)]
        boxes, gt_boxes = (layout(random_boxes(3, n, extent=1500).to(device, dtype)) for n in (count, gt_count))
        valid = layout((torch.rand(3, gt_count) < torch.tensor([[0.7], [0], [1]])).to(device))
        for shared, settings in [(True, (0.3, 0.7, True)), (False, (0.5, 0.5, False)), (False, (0.1, 0.4, True))]:
            found = match_boxes(boxes[0] if shared else boxes, gt_boxes, valid, *settings)
            for image in range(3):
                expected = oracle(boxes[0 if shared else image], gt_boxes[image], valid[image], *settings)
                assert_equal(found[image], expected)


def test_thresholds_ties_and_rescue(device, dtype):
    def strips(*spans):
        return torch.tensor([[left, 0, right, 1] for left, right in spans], device=device, dtype=dtype)

    gt_boxes = strips((0, 8), (0, 8), (20, 36), (90, 99))[None]  # twins, one met only poorly, one not at all
    boxes = strips((0, 8), (0, 4), (0, 2), (0, 1), (20, 22), (34, 36), (20, 21))  # IoU 1, 1/2, 1/4, 1/8; 1/8, 1/8, 1/16
    valid = torch.ones(1, 4, dtype=torch.bool, device=device)
    first = [0, 0, IGNORED, BACKGROUND]
    assert match_boxes(boxes, gt_boxes, valid, 0.25, 0.5, False).tolist() == [first + [BACKGROUND] * 3]
    assert match_boxes(boxes, gt_boxes, valid, 0.25, 0.5, True).tolist() == [[*first, 2, 2, BACKGROUND]]


def test_empty_inputs(device):
    for batch, count, gt_count in [(2, 5, 0), (2, 0, 3), (0, 5, 3)]:
        valid = torch.ones(batch, gt_count, dtype=torch.bool, device=device)
        boxes, gt_boxes = random_boxes(count).to(device), random_boxes(batch, gt_count).to(device)
        assert_equal(match_boxes(boxes, gt_boxes, valid, 0.3, 0.7, True), torch.full((batch, count), BACKGROUND))


def test_wild_boxes_agree_with_the_reference(device, dtype):
    torch.manual_seed(0)
    boxes, gt_boxes, valid = random_boxes(200), random_boxes(1, 90), torch.ones(1, 90, dtype=torch.bool)
    for index in range(4 * len(WILD)):
        boxes[3 * index, index % 4] = gt_boxes[0, 2 * index, index % 4] = WILD[index // 4]
    tensors = boxes.to(dtype), gt_boxes.to(dtype), valid
    found = match_boxes(*(x.to(device) for x in tensors), 0.3, 0.7, True)
    assert_equal(found, reference.match_boxes(*tensors, 0.3, 0.7, True))
    assert (found.cpu()[0, ~tensors[0].isfinite().all(1)] == BACKGROUND).all()
