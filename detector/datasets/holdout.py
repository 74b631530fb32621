"""Holding out a tenth of a set that has no validation split."""

import hashlib
import os

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.readers.entries import stem_of


def hold_out(annotations: Annotations, rule: str, seed: int) -> tuple[Annotations, Annotations, str]:
    """Split a set into train and val, and return them with a note.

    Each side gets boxes, and Roboflow's copies of a picture (NAME.rf.HASH.jpg) stay on one side.
    """
    boxed_images = annotations.box_images()[annotations.all_targets()[2]]
    if len(set(boxed_images)) < 2:
        return annotations, annotations, "val: too few images to hold any out, so the score is of the training images"
    held = _by_name(annotations, boxed_images) if rule == "name" else _by_seed(annotations, boxed_images, seed)
    chooser = "a hash of the names" if rule == "name" else f"seed {seed}"
    note = f"val: no validation split was found, so a tenth of train is held out by {chooser}: {held.sum():,} images"
    return annotations.select(~held), annotations.select(held), note


def _by_name(annotations: Annotations, boxed_images: np.ndarray) -> np.ndarray:
    """Pick the held-out images by a hash of their names, so that they stay when the set grows or moves."""
    paths = list(map(os.fsdecode, annotations.paths))
    stems = list(map(stem_of, paths))
    # Finer names are for sets whose images all share one: frames of one upload, or a folder for each image.
    for names in ([stem.partition(".rf.")[0] for stem in stems], stems, list(map(str, range(len(paths))))):
        if len({names[index] for index in boxed_images}) > 1:
            break
    digests = [hashlib.sha256(name.encode(errors="surrogateescape")).digest() for name in names]
    hashes = np.array([int.from_bytes(digest[:6], "big") / 2**48 for digest in digests])
    lowest, highest = hashes[boxed_images].min(), hashes[boxed_images].max()
    return ((hashes < 0.1) | (hashes == lowest)) & (hashes != highest)


def _by_seed(annotations: Annotations, boxed_images: np.ndarray, seed: int) -> np.ndarray:
    """Pick the held-out images at random, as release 0.1 did."""
    groups = np.unique(np.char.partition(annotations.paths, b".rf.")[:, 0], return_inverse=True)[1]
    if len(set(groups[boxed_images])) < 2:
        groups = np.arange(len(annotations))
    order = np.random.default_rng(seed % 2**64).permutation(groups.max() + 1)
    first, *_, last = order[np.isin(order, groups[boxed_images])]  # val gets the first with boxes, and train the last
    candidates = [first, *order[(order != first) & (order != last)]]
    return np.isin(groups, candidates[: max(1, round(len(order) / 10))])
