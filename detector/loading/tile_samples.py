"""Cutting tiles out of a sample, alike for training, the validation loss and detection."""

import numpy as np

from detector.loading.sample import Sample
from detector.portable.tiles import Tile, Tiling

_BACKGROUND_SHARE = 0.1  # of training tiles, which fall anywhere
_MIN_VISIBLE = 0.4  # of a box's area, for its object to stay in a tile


def cut_tile(sample: Sample, tile: Tile) -> Sample:
    """Return the resized tile, with the objects of which it shows enough."""
    return sample.crop_visible(tile.window, _MIN_VISIBLE).resize(*tile.size, antialias=tile.antialias)


def random_tile(sample: Sample, tiling: Tiling, class_weights: np.ndarray, random: np.random.Generator) -> Tile:
    """Choose a tile to train on. Most hold a box that is drawn by its class's weight, so that rare classes are seen."""
    height, width = sample.size
    if len(sample.boxes) and random.random() > _BACKGROUND_SHARE:
        weights = class_weights[sample.labels.numpy()]
        x1, y1, x2, y2 = sample.boxes[random.choice(len(weights), p=weights / weights.sum())].tolist()
        # The larger the box, the likelier that detection finds it whole only on a coarser level.
        needed_side = max(x2 - x1, y2 - y1) / random.uniform(max(tiling.overlap, 0.1), 1)
        sides = tiling.sides(height, width)
        side = next((side for side in sides if side >= needed_side), sides[-1])
        x, y = random.uniform(x2 - side, x1), random.uniform(y2 - side, y1)
    else:
        side = tiling.side
        x, y = random.uniform(0, max(0, width - side)), random.uniform(0, max(0, height - side))
    left, top = max(0, min(round(x), width - side)), max(0, min(round(y), height - side))
    return tiling.tile((left, top, min(width, left + side), min(height, top + side)), side)
