"""Choosing the image size, the tiles and the augmentation by a run's length, and that length for a small set."""

from dataclasses import replace
from typing import Any

import numpy as np

from detector.autofit.anchor_fit import small_box_and_scale
from detector.batch import COARSEST_STRIDE, round_up
from detector.config.model import ModelConfig
from detector.config.training import TrainConfig
from detector.datasets.annotations import Annotations
from detector.loading.sampler import samples_per_image
from detector.portable.tiles import Tiling, input_count

_BALANCED_EPOCHS = 10  # at full size. A budget for this many leaves the size as it is
_SMALLEST_FACTOR, _LARGEST_FACTOR = 0.6, 1.5
_LARGE_BOX = 48  # pixels after resizing; objects of this size gain nothing from more
_MIN_TILED_EPOCHS = 1.5
_MAX_TILED_VAL_SHARE = 0.3  # of the budget's pixels; predicting on them takes about a tenth of its time
# A run on a small set is made long enough to see so many images, but none more often than this.
_LEAST_IMAGES_SEEN, _MOST_EPOCHS = 2560, 40
# From how many epochs on a set is seen often enough for each augmentation to pay.
_AUGMENTATIONS = [
    (30, {"augment.jitter": (0.6, 1.6), "augment.color": 0.3}),
    (10, {"augment.jitter": (0.8, 1.3), "augment.color": 0.15}),
]


def choose_size(train: Annotations, config: ModelConfig, pixels: float) -> dict[str, Any]:
    """Spend a larger or smaller budget half on pixels and half on steps, and enlarge only for detail that is there."""
    factor = (_epochs(train, config, pixels) / _BALANCED_EPOCHS) ** 0.25
    small, scale = small_box_and_scale(train, config)
    useful = max(1, min(_LARGEST_FACTOR, 1 / scale, _LARGE_BOX / small))
    factor = float(np.clip(factor, _SMALLEST_FACTOR, useful))
    min_size = max(1, round(config.min_size * factor / COARSEST_STRIDE)) * COARSEST_STRIDE
    if abs(min_size - config.min_size) < COARSEST_STRIDE:
        return {}
    return {"min_size": min_size, "max_size": round(config.max_size * min_size / config.min_size)}


def affordable_tile(train: Annotations, val: Annotations, config: ModelConfig, tile: int, pixels: float) -> int | None:
    """Enlarge `tile` until the budget can train on the whole set and score it. None if that leaves no use for tiles."""
    while tile < np.median(train.sizes.min(1)):
        tiled = replace(config, tile=tile)
        val_pixels = input_count(val.sizes, Tiling.of(tiled)) * config.min_size**2
        if _epochs(train, tiled, pixels) >= _MIN_TILED_EPOCHS and val_pixels <= _MAX_TILED_VAL_SHARE * pixels:
            return tile
        tile = round_up(int(1.2 * tile))
    return None


def choose_augmentation(train: Annotations, config: ModelConfig, pixels: float) -> dict[str, Any]:
    """A short run underfits, so augmentation would only slow it down."""
    return _augmentation_for(_epochs(train, config, pixels))


def lengthen_small_run(train: Annotations, config: ModelConfig, length: TrainConfig) -> dict[str, Any]:
    """A few epochs of a small set are too few steps for new layers, and many epochs need augmentation."""
    images = samples_per_image(train, Tiling.of(config)).sum()
    steps = int(min(_LEAST_IMAGES_SEEN, _MOST_EPOCHS * images) // length.batch_size)
    if length.steps or length.minutes or steps <= max(length.min_steps, length.epochs * images / length.batch_size):
        return {}
    return {"train.min_steps": steps, **_augmentation_for(steps * length.batch_size / images)}


def _augmentation_for(epochs: float) -> dict[str, Any]:
    return next((dict(keys) for least, keys in _AUGMENTATIONS if epochs >= least), {})


def _epochs(train: Annotations, config: ModelConfig, pixels: float) -> float:
    if tiling := Tiling.of(config):
        return pixels / (samples_per_image(train, tiling).sum() * tiling.resized_side**2)
    scales = np.minimum(config.min_size / train.sizes.min(1), config.max_size / train.sizes.max(1))
    return pixels / (train.sizes.prod(1) * scales**2).sum()
