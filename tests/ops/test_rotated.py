"""The IoU and NMS of rotated boxes. The oracle is Shapely, on corners that torchvision computes."""

import math

import numpy as np
import pytest
import shapely
import torch
import torchvision

from detector.ops import box_iou_rotated, nms, nms_rotated
from detector.ops.nms import keep_mask
from tests.ops.support import HALVES, LAYOUTS, WILD, assert_equal, on, wide

# torchvision has no rotated NMS, so the fallback is the reference.
BACKENDS = on("cpu", "reference", "sanitized", "emulated", "cuda")
LIMITS = {torch.float32: 2e-6, torch.float64: 1e-13}  # of an IoU's error, for boxes that are not thin


def random_rotated(*shape, extent=100.0):
    places, sides = torch.rand(2, *shape, 2) * extent
    return torch.cat([places, 0.05 * extent + 0.6 * sides, 720 * torch.rand(*shape, 1) - 360], -1)


def polygons(boxes):
    corners = torchvision.ops.box_convert(boxes.cpu().double().reshape(-1, 5), "cxcywhr", "xyxyxyxy")
    return shapely.polygons(corners.view(*boxes.shape[:-1], 4, 2).numpy())


def shapely_iou(boxes, others):
    rows, columns = np.broadcast_arrays(polygons(boxes)[..., None], polygons(others)[..., None, :])
    shared, meet = np.zeros(rows.shape), shapely.intersects(rows, columns)
    shared[meet] = shapely.area(shapely.intersection(rows[meet], columns[meet]))
    return torch.from_numpy(shared / (shapely.area(rows) + shapely.area(columns) - shared))


def greedy(ious, scores, threshold):
    kept = []
    for index in scores.cpu().argsort(descending=True, stable=True).tolist():
        if not (ious[index, kept] > threshold).any():
            kept.append(index)
    return kept


def assert_within(found, expected, limit):
    assert found.shape == expected.shape and ((found.cpu().double() - expected).abs() <= limit).all()


@BACKENDS
def test_iou_matches_shapely_for_any_shape_and_layout(device, dtype):
    torch.manual_seed(0)
    shapes = [((), 9, 257), ((), 257, 2), ((2, 3), 4, 5), ((), 0, 3), ((2,), 3, 0)]
    for (sets, rows, columns), layout in zip(shapes, LAYOUTS.values(), strict=True):
        boxes, others = (layout(random_rotated(*sets, count).to(device, dtype)) for count in (rows, columns))
        found, expected = box_iou_rotated(boxes, others), shapely_iou(boxes, others)
        assert found.dtype == wide(dtype) and found.device == boxes.device
        assert_within(found, expected, LIMITS[wide(dtype)])
        assert not found.cpu()[expected == 0].any()


@pytest.mark.skipif("cxcywhr" not in torchvision.ops.box_iou.__doc__, reason="this torchvision lacks the op")
def test_iou_matches_torchvision():
    torch.manual_seed(0)
    boxes, others = random_rotated(2, 200)
    assert_within(box_iou_rotated(boxes, others), torchvision.ops.box_iou(boxes, others, fmt="cxcywhr"), 1e-5)


@BACKENDS
@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("thinness", [1, 1000])
def test_nearly_parallel_touching_and_identical_boxes_far_from_the_origin(device, dtype, thinness):
    torch.manual_seed(0)
    boxes = random_rotated(40).double() * torch.tensor([100, 100, 1, 1 / thinness, 1])
    boxes[:8, 4] = torch.arange(8) * 45
    boxes = boxes.to(dtype).double()
    radians, limit = boxes[:, 4].deg2rad(), LIMITS[dtype] * thinness
    across = torch.stack([radians.sin(), radians.cos(), *[0 * radians] * 3], 1) * boxes[:, 3:4]

    def paired(others):
        return box_iou_rotated(boxes[:, None].to(device, dtype), others[:, None].to(device, dtype))[:, 0, 0]

    for turn in (0, 1e-9, 1e-7, 1e-5, 1e-3, 0.1, 90 - 1e-4, 180 + 1e-4):
        for shift in (1e-3, 0.5, 1 - 1e-6, 1, 1 + 1e-6):
            others = (boxes + shift * across + torch.tensor([0, 0, 0, 0, turn], dtype=torch.float64)).to(dtype).double()
            origin = boxes * torch.tensor([1, 1, 0, 0, 0])  # which spares Shapely its own rounding
            assert_within(
                paired(others), shapely_iou((boxes - origin)[:, None], (others - origin)[:, None])[:, 0, 0], limit
            )
    assert_equal(paired(boxes), torch.ones(40))
    boxes[:, 4] = boxes[:, 4].round()
    swapped = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, 90])
    assert_within(paired(swapped), torch.ones(40), limit)


@BACKENDS
def test_known_overlaps_and_the_direction_of_the_angle(device):
    boxes = torch.tensor([[0.0, 0, 2, 2, 0], [0, 0, 40, 2, 45]], device=device)
    others = torch.tensor([[0.0, 0, 2, 2, 45], [2, 0, 2, 2, 0], [10, -10, 1, 1, 0], [10, 10, 1, 1, 0]], device=device)
    expected = [[0.5**0.5, 0, 0, 0], [4 / 80, 1 / 83, 1 / 80, 0]]
    assert_within(box_iou_rotated(boxes, others), torch.tensor(expected), 1e-6)  # 45 degrees rise to the right


@BACKENDS
@HALVES
def test_large_half_boxes_in_any_mix_of_dtypes(device, half):
    boxes = torch.tensor([[1536.0, 512, 1024, 512, 32], [1544, 512, 1024, 512, 32]], device=device)
    scores, expected = torch.tensor([0.8, 0.9], device=device), shapely_iou(boxes, boxes)
    for other in (torch.float16, torch.float32, torch.float64):
        with torch.autocast(device.type, half):
            found = box_iou_rotated(boxes.to(half), boxes.to(other))
            assert nms_rotated(boxes.to(half), scores.to(other), 0.5).tolist() == [1]
        assert found.dtype == wide(other)
        assert_within(found, expected, 1e-6)


@BACKENDS
def test_empty_and_wild_boxes_overlap_nothing_and_leave_the_others_alone(device, dtype):
    torch.manual_seed(0)
    boxes = random_rotated(70, extent=10)
    for index in range(5 * len(WILD)):
        boxes[index, index % 5] = WILD[index // 5]
    boxes[50:54, 2:4] = torch.tensor([[0, 5], [5, 0], [-5, 5], [-5, -5]])
    boxes = boxes.to(device, dtype)
    ious, unusable = box_iou_rotated(boxes, boxes), ~(boxes.isfinite().all(1) & (boxes[:, 2:4] > 0).all(1))
    assert ((ious >= 0) & (ious <= 1)).all() and not ious[unusable].any() and not ious[:, unusable].any()
    assert_within(ious[54:, 54:], shapely_iou(boxes[54:], boxes[54:]), LIMITS[wide(dtype)])
    assert keep_mask(boxes[None], None, None, 0.3, 70)[0, unusable].all()


@BACKENDS
def test_nms_is_greedy_on_shapelys_iou_around_the_edges_of_tiles_and_blocks(device, dtype):
    for seed, (count, threshold) in enumerate([(0, 0.5), (1, 0.5), (33, 0), (64, 0.1), (65, 0.3), (300, 0.45)]):
        torch.manual_seed(seed)
        layout = list(LAYOUTS.values())[seed % len(LAYOUTS)]
        boxes, scores = layout(random_rotated(count).to(device, dtype)), torch.rand(count).to(device, dtype)
        ious = shapely_iou(boxes, boxes) if count < 100 else box_iou_rotated(boxes, boxes).cpu()
        kept = nms_rotated(boxes, scores, threshold)
        assert kept.dtype == torch.int64 and kept.tolist() == greedy(ious, scores, threshold)
    classes = torch.arange(count) % 3 * 2**40
    expected = greedy(ious * (classes[:, None] == classes), scores, 0.2)
    assert nms_rotated(boxes, scores, 0.2, classes.to(device)).tolist() == expected


@on("cpu", "cuda")
@pytest.mark.parametrize("thinness", [1, 30])
def test_nms_of_thousands_of_boxes_rules_out_no_pair_wrongly(device, thinness):
    torch.manual_seed(0)
    boxes = random_rotated(300)[torch.randint(300, (2000,))] * torch.tensor([1, 1, 1, 1 / thinness, 1])
    boxes, scores = (boxes + torch.randn(2000, 5) / thinness).to(device), torch.rand(2000).to(device)
    ious = box_iou_rotated(boxes, boxes).cpu()
    for threshold in (0, 0.3, 0.7):
        assert nms_rotated(boxes, scores, threshold).tolist() == greedy(ious.T, scores, threshold)


@on("cpu", "sanitized", "emulated", "cuda")
def test_upright_boxes_tie_as_in_upright_nms(device):
    torch.manual_seed(0)
    boxes = torch.cat([torch.randint(5, (150, 2)), 2 * torch.randint(4, (150, 2)), 90 * torch.randint(4, (150, 1))], 1)
    boxes, scores = boxes.float().to(device), torch.randint(3, (150,)).float().to(device)
    sides = boxes[:, 2:4].where(boxes[:, 4:] % 180 == 0, boxes[:, [3, 2]])
    upright = torch.cat([boxes[:, :2] - sides / 2, boxes[:, :2] + sides / 2], 1)
    for threshold in (0, 0.25, 0.5, 1):
        assert_equal(nms_rotated(boxes, scores, threshold), nms(upright, scores, threshold))


def test_tilted_neighbours_survive_though_their_upright_boxes_nearly_coincide():
    steps = torch.arange(10.0)[:, None] * 4 / math.sqrt(2)
    boxes = torch.cat([steps, steps, torch.tensor([[200, 4, 45]]).expand(10, -1)], 1)
    assert len(nms_rotated(boxes, torch.ones(10), 0.1)) == 10


def test_wrong_arguments_are_named():
    boxes = torch.ones(3, 5)
    with pytest.raises(ValueError, match=r"boxes2 must have shape \[M, 5\]"):
        box_iou_rotated(boxes, boxes[:, :4])
    with pytest.raises(ValueError, match=r"boxes2 must have shape \[1, M, 5\]"):
        box_iou_rotated(boxes[None], boxes)
    with pytest.raises(TypeError, match="boxes1 must be float16"):
        box_iou_rotated(boxes.long(), boxes)
    with pytest.raises(ValueError, match=r"nms_rotated: boxes must have shape \[N, 5\]"):
        nms_rotated(boxes[:, :4], boxes[:, 0], 0.5)
