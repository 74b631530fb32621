"""What autofit chooses under a budget, which is given here in epochs at the preset's size."""

from dataclasses import replace

import pytest

from detector.autofit.choices import fit_keys
from detector.config.data import AugmentConfig
from detector.config.model import ModelConfig
from detector.config.training import RunConfig, TrainConfig
from detector.datasets.splits import Splits
from tests.loading.test_sampling import annotations

MODEL = ModelConfig(first_stage="dense", min_size=384, max_size=640, test_proposals=128)
DENSE = RunConfig(model=MODEL, train=TrainConfig(epochs=30))


def fitted(box_side, image_size, epochs, fixed=(), config=DENSE):
    train, val = (annotations([[(0, box_side)]] * count, image_size) for count in (100, 10))
    return fit_keys(Splits(train, val, []), config, fixed, epochs and epochs * 100 * 384 * 512)


@pytest.mark.parametrize(
    ("box_side", "image_size", "epochs", "min_size", "augments"),
    [
        (40, (480, 640), 9, None, False),
        (40, (480, 640), 2, 256, False),
        (40, (480, 640), 25, 480, True),  # not past the images' own size
        (60, (960, 1280), 500, 576, True),
        (300, (960, 1280), 25, None, True),  # large objects gain nothing
    ],
)
def test_size_and_augmentation_follow_the_budget(box_side, image_size, epochs, min_size, augments):
    keys = fitted(box_side, image_size, epochs)
    assert keys.get("model.min_size") == min_size and ("augment.jitter" in keys) == augments
    assert keys.get("model.max_size") == (min_size and round(min_size * 5 / 3))


def test_tiles_grow_and_then_go_as_the_budget_shrinks():
    tiles = [fitted(20, (1080, 1920), epochs).get("model.tile") for epochs in (None, 100, 5, 1)]
    assert tiles[0] == tiles[1] == 480 < tiles[2] < 1080 and tiles[3] is None


def test_the_users_size_and_augmentation_stay():
    assert fitted(40, (480, 640), 25, fixed=["model.max_size", "augment.jitter"]).keys() == {"augment.color"}


@pytest.mark.parametrize(
    ("box_side", "masks", "stride"), [(14, False, 4), (30, False, None), (30, True, 4), (60, True, None)]
)
def test_only_small_objects_get_the_dense_stages_finest_level(box_side, masks, stride):
    config = replace(DENSE, model=replace(DENSE.model, masks=masks))
    assert fitted(box_side, (480, 640), None, config=config) == ({"model.dense_stride": stride} if stride else {})


@pytest.mark.parametrize(
    ("box_side", "image_size", "tile", "kept"),
    [
        (140, (480, 640), None, True),
        (150, (480, 640), None, False),  # taller than the smallest part
        (100, (1080, 1920), None, False),
        (40, (480, 640), 320, False),
    ],
)
def test_mosaics_stay_for_small_objects_in_files_that_are_quick_to_read(box_side, image_size, tile, kept):
    config = replace(DENSE, model=replace(DENSE.model, tile=tile), augment=AugmentConfig(mosaic=0.8))
    assert fitted(box_side, image_size, None, config=config).get("augment.mosaic") == (None if kept else 0)
    assert "augment.mosaic" not in fitted(box_side, image_size, None, ["augment.mosaic"], config)


def fitted_length(images, fixed=(), tile=None, **length):
    split = annotations([[(0, 50)]] * images)
    config = RunConfig(model=replace(MODEL, tile=tile), train=TrainConfig(**{"epochs": 6, **length}))
    return fit_keys(Splits(split, split, []), config, fixed)


@pytest.mark.parametrize(
    ("images", "length", "steps", "color"),
    [
        (10, {}, 100, 0.3),
        (150, {}, 640, 0.15),
        (150, {"batch_size": 16}, 160, 0.15),
        (400, {}, 640, None),
        (448, {}, None, None),
        (150, {"tile": 240}, None, None),  # 800 tiles
        (150, {"min_steps": 3000}, None, None),
        (150, {"steps": 5}, None, None),
        (150, {"minutes": 1}, None, None),
    ],
)
def test_a_small_set_gets_more_steps_and_augmentation(images, length, steps, color):
    keys = fitted_length(images, **length)
    assert (keys.get("train.min_steps"), keys.get("augment.color")) == (steps, color)


@pytest.mark.parametrize("key", ["train.epochs", "train.min_steps"])
def test_the_users_length_stays_on_a_small_set(key):
    assert fitted_length(150, [key]) == {}
