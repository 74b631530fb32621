"""Showing some images more often than others: those with rare or rarely labelled classes, and those of many tiles."""

import numpy as np

from detector.datasets.annotations import Annotations
from detector.portable.tiles import Tiling

_MOST_REPEATS = 4  # of an image for its labelled classes, so that a tiny set does not take over a run


def samples_per_image(annotations: Annotations, tiling: Tiling | None) -> np.ndarray:
    """Return how often an epoch shows each image: with tiles, often enough to see as many pixels as it has."""
    if tiling is None:
        return np.ones(len(annotations))
    return (annotations.sizes / tiling.side).clip(min=1).prod(1)


def class_weights(annotations: Annotations) -> np.ndarray:
    """Return for each label one over the square root of its number of boxes."""
    _, labels, usable = annotations.all_targets()
    return np.bincount(labels[usable], minlength=len(annotations.classes) + 1).clip(min=1) ** -0.5


def repeat_factors(annotations: Annotations, threshold: float | bool) -> np.ndarray:
    """Return each image's repeat factor, as in LVIS: sqrt(`threshold` / the share of images with its rarest class).

    A `threshold` of True stands for the share of the commonest class.
    """
    _, labels, usable = annotations.all_targets()
    images, labels = np.unique([annotations.box_images()[usable], labels[usable]], axis=1)
    shares = np.bincount(labels) / len(annotations)
    factors = np.ones(len(annotations))
    np.maximum.at(factors, images, np.sqrt((shares.max() if threshold is True else threshold) / shares[labels]))
    return factors


def labelling_factors(annotations: Annotations) -> np.ndarray:
    """Return for each image one over the share of images that label its most rarely labelled class.

    A class that only half of the images label would otherwise be taught half as often.
    """
    _, labels, usable = annotations.all_targets()
    has_boxes = np.bincount(labels[usable], minlength=len(annotations.classes) + 1)[1:] > 0
    _, examples, kinds, counts = np.unique(annotations.image_gaps, True, True, True)
    labelled = np.array([~annotations.unlabelled_in(image) & has_boxes for image in examples])  # [kinds of image, K]
    factors = labelled * len(annotations) / (counts @ labelled).clip(min=1)
    return factors.max(1).clip(1, _MOST_REPEATS)[kinds]


def draw_in_proportion(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Draw `count` indices in random order. Each comes as often as its weight asks, give or take one."""
    order = random.permutation(len(weights))
    ends = weights[order].cumsum()
    marks = (np.arange(count) + random.random()) * (ends[-1] / count)
    return random.permutation(order[np.searchsorted(ends[:-1], marks, side="right")])
