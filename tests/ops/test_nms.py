import math
import random
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torchvision

from detector.ops import batched_nms, nms, reference
from detector.ops.nms import keep_mask
from tests.ops.support import HALVES, LAYOUTS, WILD, assert_equal, on, random_boxes, wide


def oracle(boxes, scores, threshold):
    return torchvision.ops.nms(boxes.to("cpu", wide(boxes.dtype)), scores.to("cpu", wide(boxes.dtype)), threshold)


def oracle_by_class(boxes, scores, classes, threshold):
    """torchvision's own `batched_nms` shifts the boxes, which rounds them."""
    members = [(classes == label).nonzero()[:, 0].cpu() for label in classes.unique()]
    kept = torch.cat([index[oracle(boxes[index], scores[index], threshold)] for index in members]).sort().values
    return kept[scores.cpu()[kept].argsort(descending=True, stable=True)]


def test_matches_torchvision_around_the_edges_of_tiles_and_blocks(device, dtype):
    for seed, count in enumerate([0, 1, 2, 63, 64, 65, 255, 256, 257, 700]):
        torch.manual_seed(seed)
        layout = list(LAYOUTS.values())[seed % len(LAYOUTS)]
        boxes = layout(random_boxes(count, extent=1500).to(device, dtype))
        scores = layout(torch.rand(count).to(device, dtype))
        threshold = (0.3, 0.5, 0.1)[seed % 3] if count < 700 else 0.6
        kept = nms(boxes, scores, threshold)
        assert kept.dtype == torch.int64 and kept.device == boxes.device
        assert_equal(kept, oracle(boxes, scores, threshold))


def test_tied_scores_and_overlaps_exactly_at_the_threshold(device, dtype):
    for seed, threshold in enumerate([0, 0.1, 0.2, 0.25, 1 / 3, 0.5, 0.6, 2 / 3, 1]):
        torch.manual_seed(seed)
        corners = torch.randint(5, (150, 2))
        boxes = torch.cat([corners, corners + torch.randint(5, (150, 2))], 1).to(device, dtype)  # some are empty
        scores = torch.randint(3, (150,)).to(device, dtype)
        assert_equal(nms(boxes, scores, threshold), oracle(boxes, scores, threshold))


def test_a_suppressed_box_suppresses_no_other(device, dtype):
    left = torch.arange(200.0)  # each overlaps the next by 1/2, and the one after by 1/5
    boxes = torch.stack([left, 0 * left, left + 3, 0 * left + 1], 1).to(device, dtype)
    assert_equal(nms(boxes, -left.to(device), 0.4), range(0, 200, 2))
    assert_equal(nms(boxes, -left.to(device), 0.5), range(200))


@HALVES
@pytest.mark.parametrize("which", ["scores", "boxes", "both"])
def test_two_near_identical_large_boxes_of_class_79_leave_one(device, half, which):
    boxes = torch.tensor([[1300.0, 200, 1700, 600], [1302, 201, 1701, 603]], device=device)
    boxes, scores = boxes if which == "scores" else boxes.to(half), torch.tensor([0.8, 0.9], device=device)
    scores = scores if which == "boxes" else scores.to(half)
    for autocast in (False, True):
        with torch.autocast(device.type, half, enabled=autocast):
            assert nms(boxes, scores, 0.5).tolist() == [1]
            assert batched_nms(boxes, scores, torch.tensor([79, 79], device=device), 0.5).tolist() == [1]
            assert batched_nms(boxes, scores, torch.tensor([79, 78], device=device), 0.5).tolist() == [1, 0]


def test_batched_is_nms_within_each_class(device, dtype):
    labels = [[0], [0, 1, 79], [-5, 2**40, 2**40 + 1], [0.25, 0.5], list(range(100)), [False, True]]
    for seed, choices in enumerate(map(torch.tensor, labels)):
        torch.manual_seed(seed)
        count = random.Random(seed).randint(100, 300)
        boxes, scores = random_boxes(count, extent=1500).to(device, dtype), torch.rand(count).to(device, dtype)
        classes = choices[torch.randint(len(choices), (count,))].to(device)
        assert_equal(batched_nms(boxes, scores, classes, 0.2), oracle_by_class(boxes, scores, classes, 0.2))
    assert batched_nms(boxes[:0], scores[:0], classes[:0], 0.2).shape == (0,)


def test_fixed_size_form_skips_invalid_boxes_and_stops_at_its_limit(device, dtype):
    torch.manual_seed(0)
    boxes, valid = random_boxes(3, 300).to(dtype), torch.rand(3, 300) < torch.tensor([[0.8], [0], [1]])
    groups = torch.arange(300) // torch.tensor([[110], [300], [300]])
    by_list = [torch.zeros(0, dtype=torch.int64)] * 3
    for row in (0, 2):
        index = valid[row].nonzero()[:, 0]
        by_list[row] = index[oracle_by_class(boxes[row, index], -index.float(), groups[row, index], 0.4)]
    for limit in (0, 1, 70, 300):
        keep = keep_mask(boxes.to(device), valid.to(device), groups.int().to(device), 0.4, limit)
        for row in range(3):
            assert_equal(keep[row].nonzero()[:, 0], by_list[row][:limit])
    assert keep_mask(boxes[:0].to(device), None, None, 0.4, 5).shape == (0, 300)


def test_wild_boxes_and_scores(device, dtype):
    torch.manual_seed(0)
    boxes, scores = random_boxes(200), torch.rand(200)
    for index in range(4 * len(WILD)):
        boxes[3 * index, index % 4] = WILD[index // 4]
    scores[[1, 50, 100]] = torch.tensor([math.nan, math.inf, -math.inf])
    boxes, scores = boxes.to(device, dtype), scores.to(device, dtype)
    assert_equal(nms(boxes, scores, 0.3), oracle(boxes, scores, 0.3))
    assert_equal(keep_mask(boxes[None], None, None, 0.3, 200), reference.keep_mask(boxes[None], None, None, 0.3, 200))


@on("emulated", "cuda")
def test_lists_of_several_strips(device):
    torch.manual_seed(0)
    boxes, valid = random_boxes(2, 700), torch.rand(2, 700) < 0.9
    # Groups that end on the edges of tiles and strips, inside them, and that span several.
    edges = torch.tensor([[3, 10, 64, 256, 300, 690], [1, 2, 63, 129, 600, 699]])
    groups = (torch.arange(700)[:, None] >= edges[:, None]).sum(2)
    with patch.object(import_module("detector.ops.nms"), "_STRIP", 256):
        for grouping, limit in [(None, 700), (None, 200), (groups, 700), (groups, 300)]:
            expected = reference.keep_mask(boxes, valid, grouping, 0.4, limit)
            on_device = (None if x is None else x.to(device) for x in (boxes, valid, grouping))
            assert_equal(keep_mask(*on_device, 0.4, limit), expected)
            assert expected[:, 256:].any() and (limit == 700 or expected.sum(1).max() == limit)


def test_the_memory_for_cuda_is_linear_in_the_boxes():
    def bytes_for(count):
        with patch.object(module, "launch") as launch, patch.object(torch.Tensor, "is_cuda", True):
            module._forward(torch.empty(1, count, 4), None, torch.empty(1, count).long(), 0.5, count)
        return sum(value.nbytes for value in launch.call_args.args[3].values() if isinstance(value, torch.Tensor))

    module = import_module("detector.ops.nms")
    assert bytes_for(100_000) < 11 * 2**20 and bytes_for(200_000) - bytes_for(100_000) < 30 * 100_000


@on("cpu", "cuda")
def test_100_000_boxes_of_many_classes(device):
    torch.manual_seed(0)
    boxes, scores, classes = (
        x.to(device) for x in (random_boxes(100_000), torch.rand(100_000), torch.arange(100_000) % 300)
    )
    assert_equal(batched_nms(boxes, scores, classes, 0.5), oracle_by_class(boxes, scores, classes, 0.5))
