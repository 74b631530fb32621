"""Showing some images more often than others: those with rare classes, and large ones that give many tiles."""

import numpy as np

from detector.datasets.annotations import Annotations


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


def draw_in_proportion(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Draw `count` indices in random order. Each comes as often as its weight asks, give or take one."""
    order = random.permutation(len(weights))
    ends = weights[order].cumsum()
    marks = (np.arange(count) + random.random()) * (ends[-1] / count)
    return random.permutation(order[np.searchsorted(ends[:-1], marks, side="right")])
