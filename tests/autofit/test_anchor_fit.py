import numpy as np
import pytest

from detector.autofit.anchor_fit import Geometry, best_anchors, better_input_size

USUAL = Geometry(800, 1333, (32, 64, 128, 256, 512), (0.5, 1, 2))


def boxes(low, high, ratio, image):
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), (500, 1)))
    return sizes * [ratio**0.5, ratio**-0.5], np.tile(image, (500, 1))


def test_sizes_and_anchors_that_suit_are_left_alone():
    sides = boxes(32, 500, 1, (800, 1200))
    assert best_anchors(USUAL, *sides) == USUAL and better_input_size(USUAL, *sides) is None


@pytest.mark.parametrize(
    ("sides", "key", "expected"),
    [
        (boxes(10, 40, 1, (800, 1200)), "anchor_sizes", (12, 24, 48, 96, 192)),
        (boxes(40, 200, 8, (800, 1200)), "anchor_ratios", (4, 8, 16)),
    ],
)
def test_the_best_anchors_cover_the_boxes(sides, key, expected):
    better = best_anchors(USUAL, *sides)
    assert getattr(better, key) == expected
    assert (better.best_ious(*sides) >= 0.5).mean() > 0.9


def test_the_input_grows_for_small_boxes_and_shrinks_for_small_images():
    assert better_input_size(USUAL, *boxes(20, 60, 1, (3000, 4000)))[0] == 1216
    assert better_input_size(USUAL, *boxes(40, 100, 1, (128, 128)))[0] == 128
