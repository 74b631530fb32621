import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detector.datasets.objects import best_overlaps


@pytest.mark.parametrize("least", [0.25, 0.5])
def test_the_best_overlaps_are_those_of_all_pairs(least):
    random = np.random.default_rng(0)
    boxes, others = (
        np.hstack([random.integers(0, 300, (n, 2)), random.integers(0, 60, (n, 2))]) * 1.0 for n in (700, 900)
    )
    ious = coco_mask.iou(boxes, others, [0] * len(others))
    expected = np.where(ious.max(1) >= least, ious.argmax(1), -1)
    assert best_overlaps(boxes, others, least).tolist() == expected.tolist() and 50 < (expected >= 0).sum() < 700
    assert best_overlaps(boxes[:2], others[:0], least).tolist() == [-1, -1]
