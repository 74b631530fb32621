import math

import pytest
import torch
import torchvision

from detector.ops import soft_nms
from tests.ops.support import assert_close, assert_equal, on, random_boxes, wide

BACKENDS = on("cpu", "reference", "sanitized", "cuda")  # there is no CUDA kernel to emulate
METHODS = pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])


def by_definition(boxes, scores, threshold, sigma, min_score, method):
    overlaps = torchvision.ops.box_iou(boxes, boxes).nan_to_num().tolist()  # bf16 makes some boxes empty
    waiting, kept = dict(enumerate(scores.tolist())), {}
    factor = {
        "naive": lambda iou: float(iou < threshold),
        "linear": lambda iou: 1 - iou * (iou >= threshold),
        "gaussian": lambda iou: math.exp(-iou * iou / sigma),
    }[method]
    while waiting:
        best = max(waiting, key=waiting.get)
        kept[best] = waiting.pop(best)
        waiting = {index: score * factor(overlaps[best][index]) for index, score in waiting.items()}
        waiting = {index: score for index, score in waiting.items() if score >= min_score}
    return list(kept), torch.tensor(list(kept.values()), dtype=torch.float64)


@BACKENDS
@METHODS
def test_matches_its_definition(device, dtype, method):
    torch.manual_seed(0)
    boxes, scores = (random_boxes(150) + 1000).to(dtype), torch.rand(150).to(dtype)
    expected, expected_scores = by_definition(boxes.to(wide(dtype)), scores, 0.2, 0.3, 0.05, method)
    on_device = boxes.to(device), scores.to(device, copy=True)
    kept, lowered = soft_nms(*on_device, 0.2, 0.3, 0.05, method)
    assert 20 < len(kept) < 140 and kept.tolist() == expected
    assert lowered.dtype == dtype and lowered.device == kept.device == on_device[0].device
    assert_close(lowered, expected_scores, dtype)
    assert_equal(on_device[1], scores)


@BACKENDS
def test_the_threshold_itself_counts_and_the_first_of_equal_scores_wins(device):
    boxes = torch.tensor([[9.0, 9, 10, 10], [0, 0, 2, 1], [0, 0, 4, 1], [5, 5, 6, 6]], device=device)
    kept, lowered = soft_nms(boxes, torch.tensor([0.25, 0.5, 0.5, 0.25], device=device), 0.5, min_score=0.25)
    assert_equal(kept, [1, 0, 2, 3])
    assert_equal(lowered, [0.5, 0.25, 0.25, 0.25])


@BACKENDS
@METHODS
def test_empty_and_wild_boxes_lower_nothing_and_a_nan_score_stays_visible(device, method):
    boxes = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, math.inf, 2], [math.nan] * 4, [0, 0, 2, 2]], device=device)
    kept, lowered = soft_nms(boxes, torch.tensor([4, 3, 2, 1, math.nan], device=device), method=method)
    assert kept.tolist() == [4, 0, 1, 2, 3] and lowered[0].isnan() and lowered[1:].tolist() == [4, 3, 2, 1]


@BACKENDS
def test_no_boxes(device):
    for boxes in (torch.empty(0, 4, device=device), torch.tensor([], device=device)):
        kept, lowered = soft_nms(boxes, torch.empty(0, device=device))
        assert kept.shape == lowered.shape == (0,) and kept.dtype == torch.int64


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"method": "cubic"}, ValueError, "naive, linear, gaussian, not 'cubic'"),
        ({"method": "gaussian", "sigma": 0}, ValueError, "sigma must be positive"),
        ({"scores": torch.ones(2)}, ValueError, r"scores must have shape \[3\]"),
        ({"boxes": torch.ones(3, 5)}, ValueError, "boxes must have shape"),
        ({"boxes": torch.ones(3, 4).int()}, TypeError, "boxes must be float16"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        soft_nms(**{"boxes": torch.ones(3, 4), "scores": torch.ones(3)} | changes)
