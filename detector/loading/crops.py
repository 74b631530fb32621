"""Training images that are cut around objects: mosaics of four images, and the tiles of a large one."""

from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np

from detector.datasets.objects import Objects
from detector.loading.sample import Sample
from detector.portable.tiles import Tile, Tiling

MOSAIC_PARTS = 4
SMALLEST_PART = 0.3  # of a mosaic, as a share of each side
GREY = 114  # where a part is smaller than its place
_VISIBLE_IN_PART, _VISIBLE_IN_TILE = 0.2, 0.4  # of a box's area, for its object to stay
_BACKGROUND_SHARE = 0.1  # of training tiles, which fall anywhere


def mosaic(samples: Sequence[Sample], height: int, width: int, random: np.random.Generator) -> Sample:
    """Fill the four corners around a random point, one from each sample. Nothing is resized."""
    y, x = (round(side * random.uniform(SMALLEST_PART, 1 - SMALLEST_PART)) for side in (height, width))
    image = samples[0].image.new_full((height, width, len(samples[0].image)), GREY).permute(2, 0, 1)  # as decoded
    objects = []
    for sample, ((top, bottom), (left, right)) in zip(
        samples, product(pairwise([0, y, height]), pairwise([0, x, width]))
    ):
        part = _around_an_object(sample, bottom - top, right - left, random)
        image[:, top : top + part.size[0], left : left + part.size[1]] = part.image
        objects.append(part.moved(image, (1, 0, left), (0, 1, top)).objects)
    unlabelled = [sample.unlabelled[0] for sample in samples if sample.unlabelled is not None]
    return Sample(image, Objects.join(objects), np.stack(unlabelled) if unlabelled else None, (x, y))


def _around_an_object(sample: Sample, height: int, width: int, random: np.random.Generator) -> Sample:
    """Crop a window of at most that size, which holds as much as it can of a random object."""
    height, width = min(height, sample.size[0]), min(width, sample.size[1])
    whole_image = [0, 0, sample.size[1], sample.size[0]]
    x1, y1, x2, y2 = random.choice(sample.boxes) if len(sample.boxes) else whole_image
    left = int(np.clip(random.uniform(*sorted([x1, x2 - width])), 0, sample.size[1] - width))
    top = int(np.clip(random.uniform(*sorted([y1, y2 - height])), 0, sample.size[0] - height))
    return sample.crop_visible((left, top, left + width, top + height), _VISIBLE_IN_PART)


def cut_tile(sample: Sample, tile: Tile) -> Sample:
    """Return the resized tile, with the objects of which it shows enough."""
    return sample.crop_visible(tile.window, _VISIBLE_IN_TILE).resize(*tile.size, antialias=tile.antialias)


def random_tile(sample: Sample, tiling: Tiling, class_weights: np.ndarray, random: np.random.Generator) -> Tile:
    """Choose a tile to train on. Most hold a box that is drawn by its class's weight, so that rare classes are seen."""
    height, width = sample.size
    if len(sample.boxes) and random.random() > _BACKGROUND_SHARE:
        weights = class_weights[sample.labels]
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
