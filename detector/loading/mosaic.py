"""`augment.mosaic`: one training image from parts of four. Each is cut around an object, so a step sees more."""

from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np
import torch

from detector.loading.sample import Sample
from detector.loading.sample_masks import SampleMasks

PARTS = 4
SMALLEST_PART = 0.3  # as a share of each side
_MIN_VISIBLE = 0.2  # of a box's area, for its object to stay
_GREY = 114  # where a part is smaller than its place


def mosaic(samples: Sequence[Sample], height: int, width: int, random: np.random.Generator) -> Sample:
    """Fill the four corners around a random point, one from each sample. Nothing is resized."""
    y, x = (round(side * random.uniform(SMALLEST_PART, 1 - SMALLEST_PART)) for side in (height, width))
    image = samples[0].image.new_full((3, height, width), _GREY)
    boxes, labels, masks = [], [], []
    for sample, ((top, bottom), (left, right)) in zip(
        samples, product(pairwise([0, y, height]), pairwise([0, x, width]))
    ):
        part = _around_an_object(sample, bottom - top, right - left, random)
        image[:, top : top + part.size[0], left : left + part.size[1]] = part.image
        boxes.append(part.boxes + torch.tensor([left, top] * 2))
        labels.append(part.labels)
        if part.masks:
            masks.append(part.masks.moved((1, 0, left), (0, 1, top)))
    return Sample(image, torch.cat(boxes), torch.cat(labels), SampleMasks.concatenate(masks) if masks else None)


def _around_an_object(sample: Sample, height: int, width: int, random: np.random.Generator) -> Sample:
    """Crop a window of at most that size, which holds as much as it can of a random object."""
    height, width = min(height, sample.size[0]), min(width, sample.size[1])
    whole_image = [0, 0, sample.size[1], sample.size[0]]
    x1, y1, x2, y2 = random.choice(sample.boxes.numpy()) if len(sample.boxes) else whole_image
    left = int(np.clip(random.uniform(*sorted([x1, x2 - width])), 0, sample.size[1] - width))
    top = int(np.clip(random.uniform(*sorted([y1, y2 - height])), 0, sample.size[0] - height))
    return sample.crop_visible((left, top, left + width, top + height), _MIN_VISIBLE)
