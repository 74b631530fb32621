import numpy as np
import pytest
import torch

from detector import Masks
from detector.config.data import AugmentConfig
from detector.loading.augment import augment
from detector.loading.crops import mosaic
from tests.loading.samples import sample_of


def with_one_object(label, height, width, side):
    """A black image with a triangle of the value 10 * `label` in its top right corner."""
    mask = torch.zeros(height, width, dtype=torch.bool)
    mask[:side, -side:] = torch.ones(side, side).triu().bool()
    image = (mask * 10 * label).to(torch.uint8).expand(3, -1, -1)
    return sample_of(image, [width - side, 0, width, side], [label], Masks.from_dense(mask[None]))


@pytest.mark.parametrize("side", [14, 56])
def test_boxes_and_masks_lie_on_their_objects_in_every_corner(side):
    sizes = [(100, 140), (200, 60), (56, 56), (300, 400)]
    samples = [with_one_object(label, *size, side) for label, size in enumerate(sizes, 1)]
    for seed in range(30):
        made = mosaic(samples, 100, 140, np.random.default_rng(seed))
        masks = made.objects["segmentations"]
        assert made.size == (100, 140) and len(made.labels) == len(made.boxes) == len(masks.present) > 0
        if side == 14:  # it fits any corner, and is found wherever it lies
            assert made.labels.tolist() == [1, 2, 3, 4] and (made.box_sizes == 14).all()
        for index, (box, label) in enumerate(zip(made.boxes.astype(int).tolist(), made.labels)):
            painted = made.image[0] == 10 * label
            ys, xs = painted.nonzero().T
            assert box == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            [mask] = masks[np.array([index])].inside(np.array([[0.0, 0, 140, 140]]), 140)
            inside = np.s_[box[1] : box[3], box[0] : box[2]]
            assert np.array_equal(mask[inside] > 127, painted[inside])


def test_an_object_of_which_little_shows_is_left_out():
    image = torch.zeros(3, 100, 100, dtype=torch.uint8)
    sample = sample_of(image, [[0, 0, 100, 100], [0, 0, 5, 5]], [1, 2])
    assert set(mosaic([sample] * 4, 40, 40, np.random.default_rng(0)).labels.tolist()) == {2}


def test_images_without_objects_fill_their_corners():
    samples = [sample_of(torch.full((3, 50, 50), value, dtype=torch.uint8)) for value in range(4)]
    made = mosaic(samples, 40, 60, np.random.default_rng(0))
    assert made.image[0, ::39, ::59].tolist() == [[0, 1], [2, 3]] and made.boxes.shape == (0, 4)


@pytest.mark.parametrize(("quarter_turn", "size"), [(False, (50, 70)), (True, (70, 50))])
def test_a_mosaic_has_the_size_of_its_first_image(quarter_turn, size):
    first, other = with_one_object(1, 100, 140, 14), with_one_object(2, 200, 60, 14)
    config = AugmentConfig(scales=(1.0,), jitter=(0.5, 2.0))
    for seed in range(5):
        assert augment(first, config, 50, 999, np.random.default_rng(seed), quarter_turn, [other] * 3).size == size
