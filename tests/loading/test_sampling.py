"""Turns, repeat factors, training crops and autofit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from detector.autofit.choices import anchor_warning, fit_keys
from detector.config.data import AugmentConfig
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.datasets.annotations import Category, collect
from detector.datasets.splits import Splits
from detector.loading.augment import augment
from detector.loading.crops import cut_tile, random_tile
from detector.loading.loader import TrainingBatches
from detector.loading.sampler import draw_in_proportion, repeat_factors
from detector.portable.tiles import Tiling
from tests.loading.samples import sample_of

LITE = ModelConfig(min_size=320, max_size=533)


def annotations(images, size=(480, 640)):
    """Each image is a list of (class index, side)."""
    rows = [(index, *box) for index, boxes in enumerate(images) for box in boxes]
    return collect(
        Path("train.json"),
        [Category(1, "common"), Category(2, "rare")],
        image_ids=list(range(len(images))),
        paths=[f"{index}.jpg" for index in range(len(images))],
        sizes=[size] * len(images),
        box_images=[row[0] for row in rows],
        boxes=[[0, 0, row[2], row[2]] for row in rows],
        box_categories=[row[1] for row in rows],
    )


def fitted(split, fixed=()):
    keys = fit_keys(
        Splits(split, split, []), RunConfig(model=LITE), ["train.epochs", *(f"model.{key}" for key in fixed)]
    )
    return {key.removeprefix("model."): value for key, value in keys.items()}


def painted(size, *boxes):
    image = torch.zeros(3, *size, dtype=torch.uint8)
    for plane, (x1, y1, x2, y2) in zip(image, boxes):
        plane[y1:y2, x1:x2] = 255
    return sample_of(image, boxes, range(1, len(boxes) + 1))


def box_around(plane):
    pixels = (plane > 127).nonzero()
    return torch.cat([pixels.amin(0).flip(0), pixels.amax(0).flip(0) + 1]).float()


def test_flips_and_turns_move_the_boxes_with_the_pixels():
    config, places = AugmentConfig(vertical_flip=0.5, scales=(1.0,)), set()
    for seed in range(64):
        sample = painted((40, 64), (3, 5, 20, 12))
        moved = augment(sample, config, 40, 64, np.random.default_rng(seed), quarter_turn=seed % 2 == 1)
        image, boxes = moved.image, torch.from_numpy(moved.boxes)
        assert image.shape[1:] == ((64, 40) if seed % 2 else (40, 64))
        assert torch.equal(boxes[0], box_around(image[0]))
        places.add(tuple(boxes[0].tolist()))
    assert len(places) == 8


def test_a_turn_is_no_mirror():
    sample, config = painted((40, 64), (3, 5, 20, 12)), AugmentConfig(flip=0, scales=(1.0,))
    for seed in range(8):
        image = augment(sample, config, 40, 64, np.random.default_rng(seed), quarter_turn=True).image
        assert any(torch.equal(image, sample.image.rot90(quarters, (1, 2))) for quarters in (1, 3))


def test_images_of_a_rare_class_come_more_often():
    split = annotations([[(0, 50)]] * 14 + [[(0, 50), (1, 50)], []])
    assert repeat_factors(split, 0.25) == pytest.approx([1] * 14 + [2, 1])
    assert repeat_factors(split, True)[14] == pytest.approx(15**0.5)
    batches = TrainingBatches(split, AugmentConfig(), 64, 64, seed=0, batch_size=4, balance=True)
    counts = np.bincount([index for step in range(400) for index in batches.indices(step)[0]])
    assert batches.steps_per_epoch == 4 and counts[14] / counts[:14].mean() == pytest.approx(15**0.5, rel=0.1)


def test_each_index_comes_as_often_as_its_weight_asks():
    random = np.random.default_rng(0)
    weights = random.uniform(1, 5, 30)
    counts = np.bincount(draw_in_proportion(weights, 100, random), minlength=30)
    assert (np.abs(counts - 100 * weights / weights.sum()) < 1).all()


def test_crops_keep_boxes_on_their_objects_and_seek_out_the_rare_class():
    sample = painted((900, 1200), (20, 30, 50, 70), (1100, 800, 1130, 840), (300, 200, 800, 700))
    tiling, seen = Tiling(128, 0.25, 64), np.zeros(4)
    for seed in range(100):
        tile = cut_tile(sample, random_tile(sample, tiling, np.array([0, 1, 4, 1.0]), np.random.default_rng(seed)))
        assert max(tile.size) == 64
        for box, label in zip(torch.from_numpy(tile.boxes), tile.labels.tolist()):
            if (box[2:] - box[:2]).min() > 3:
                torch.testing.assert_close(box, box_around(tile.image[label - 1]), rtol=0, atol=1.1)
                seen[label] += 1
    assert seen[2] > 45 and seen[1] > 5 and seen[3] > 5  # a blind crop would hold a small one once in 60 times


def test_an_epoch_of_tiles_sees_as_many_pixels_as_the_images_have():
    split = annotations([[(0, 50)]] * 8, size=(1440, 1920))
    assert TrainingBatches(split, AugmentConfig(), 320, 533, 0, 4, tiling=Tiling(480, 0.25, 320)).steps_per_epoch == 24


@pytest.mark.parametrize(
    "images, size, changed",
    [
        ([[(0, 100), (0, 200)]] * 4, (480, 640), set()),
        ([[(0, 10), (0, 12)]] * 4, (320, 320), {"anchor_sizes"}),
        ([[(0, 20), (0, 24)]] * 4, (3000, 4000), {"tile", "anchor_sizes"}),
        ([[(0, 100)] * 300], (480, 640), {"max_detections", "test_candidates", "test_proposals"}),
    ],
    ids=["fitting", "small", "tiny in large images", "crowded"],
)
def test_autofit_changes_what_the_boxes_need(images, size, changed):
    split = annotations(images, size)
    keys = fitted(split)
    assert keys.keys() == changed
    assert bool(anchor_warning(split, LITE)) == ("anchor_sizes" in changed)
    assert anchor_warning(split, replace(LITE, **keys)) is None
    assert not fitted(split, fixed=changed).keys() & changed


def test_autofit_leaves_the_coarse_levels_their_anchors_and_all_to_a_set_that_half_fits():
    few, half = ([[(0, 12)] * small + [(0, 64)]] * 4 for small in (3, 1))
    assert fitted(annotations(few, (320, 320))) == {"anchor_sizes": (12, 36, 108, 256, 512)}
    assert fitted(annotations(half, (320, 320))) == {}
