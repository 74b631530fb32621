"""Holding out a tenth of a set that has no validation split."""

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

import numpy as np
from PIL import Image

from detector.datasets.annotations import Annotations
from detector.datasets.classes import unscored_labels
from detector.datasets.locate import stem_of
from detector.datasets.merging import first_copies
from detector.errors import UserError
from detector.portable.images import deep_samples, opened_image

_SHARE = 0.1
_FEWEST_IMAGES = 5  # of a class, for it to spare one
_FEWEST_CLIPS = 5  # with fewer, a whole one is too much to lose for training, and too little to judge by
# `predict` saves clip.mp4/clip_000005.jpg. Label Studio puts eight hex digits before that, and Roboflow _jpg after it.
_SAVED_FRAME = re.compile(r"(?:[0-9a-f]{8}-)?(.+)_([0-9]{6,7})(?:_jpe?g|_png)?")
_ROBOFLOW_FRAME = re.compile(r"(.+)_(?:mp4|mov|avi|mkv|webm)-([0-9]{1,7})_jpg", re.IGNORECASE)  # of an uploaded video

Clip = dict[int, int]  # each image's frame number, in the order of those numbers


def hold_out(annotations: Annotations, rule: str, seed: int) -> tuple[Annotations, Annotations, str]:
    """Split a set into train and val by a rule of `data.holdout`, and return them with a note.

    Each side gets boxes, and Roboflow's variants of a picture (NAME.rf.HASH.jpg) stay on one side.
    """
    boxed_images = annotations.box_images()[annotations.all_targets()[2]]
    copies = first_copies(annotations) if rule == "groups" else np.arange(len(annotations))
    if len(set(copies[boxed_images])) < 2:
        return annotations, annotations, "val: too few images to hold any out, so the score is of the training images"
    if rule == "seed":
        held, how = _by_seed(annotations, boxed_images, seed), f"seed {seed}"
    else:
        held, how = _by_name(annotations, boxed_images, copies, _find_clips(annotations) if rule == "groups" else {})
    note = f"val: no validation split was found, so a tenth of train is held out by {how}: {held.sum():,} images"
    return annotations.select(~held), annotations.select(held), note


def for_unscored_classes(train: Annotations, val: Annotations) -> np.ndarray:
    """Pick images of train to give val the classes that it lacks: a tenth of each one's, by the rules of `groups`."""
    held = np.zeros(len(train), bool)
    if not (unscored := unscored_labels(train, val)):
        return held
    _, labels, usable = train.all_targets()
    images, labels = np.unique([train.box_images()[usable], labels[usable]], axis=1)
    pictures = [stem_of(os.fsdecode(path)).partition(".rf.")[0] for path in train.paths]
    copies, counts = first_copies(train), np.bincount(labels)
    leaders, added = _leaders(pictures, copies), frozenset[str]().union(*train.gaps)
    for label in unscored:
        own = images[labels == label]
        groups = leaders if len(set(leaders[own])) > 1 else copies  # a folder for each image, say, and one name for all
        # A class that a set was added for is worth scoring on less than one in the tail of a single set.
        if held[own].any() or len(set(groups[own])) < (2 if train.classes[label - 1] in added else _FEWEST_IMAGES):
            continue
        part, links = train.select(np.isin(np.arange(len(train)), own)), np.unique(groups[own], return_inverse=True)[1]
        chosen, _ = _by_name(part, np.arange(len(own)), links, _find_clips(part))
        more = held | np.isin(groups, groups[own[chosen]])
        # Training keeps most of the images, and half of those of every class.
        if more.mean() <= 1 / 3 and (2 * np.bincount(labels, more[images]) <= counts).all():
            held = more
    return held


def _by_name(
    annotations: Annotations, boxed_images: np.ndarray, copies: np.ndarray, clips: dict[str, Clip]
) -> tuple[np.ndarray, str]:
    """Pick photos by a hash of their names, so that they stay when the set grows or moves, and frames by their clip."""
    stems = [stem_of(os.fsdecode(path)) for path in annotations.paths]
    pictures = [stem.partition(".rf.")[0] for stem in stems]
    for name, clip in clips.items():
        for image, number in clip.items():
            pictures[image] = f"{name}/{number}"
    # Finer names are for sets whose images all share one: frames of one upload, or a folder for each image.
    for names in (pictures, stems, list(map(str, range(len(stems))))):
        leaders = _leaders(names, copies)
        if len(set(leaders[boxed_images])) > 1:
            break
    hashes, how = np.array(list(map(_hash, names))), "a hash of the names"

    leading = {name: [image for image in clip if leaders[image] == image] for name, clip in clips.items()}
    if frames := [image for clip in leading.values() for image in clip]:
        boxes = np.bincount(leaders[boxed_images], minlength=len(names))
        whole = _whole_clips(annotations, leading)
        # A frame's hash is moved to the side that it belongs on.
        hashes[frames] = (hashes[frames] + 1) / 2
        hashes[whole or [image for clip in leading.values() for image in _stretch(clip, boxes[clip])]] = 0
        photos = f", and photos by {how}" if len(frames) < len(set(leaders)) else ""
        how = ("whole clips" if whole else "a stretch of each clip") + photos

    hashes = hashes[leaders]
    lowest, highest = hashes[boxed_images].min(), hashes[boxed_images].max()
    if highest == 0:  # all boxes lie in clips of one labelled frame each
        return _by_name(annotations, boxed_images, copies, {})
    return ((hashes < _SHARE) | (hashes == lowest)) & (hashes != highest), how


def _hash(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:6], "big") / 2**48


def _leaders(names: Sequence[str], copies: np.ndarray) -> np.ndarray:
    """Link the images that share a name or their content. Return for each the one of its group with the first name."""
    order = np.array(sorted(range(len(names)), key=names.__getitem__))
    ranks, previous = order.argsort(), np.full(len(names), -1)
    namesakes = dict(zip(names, range(len(names))))
    links = np.array([namesakes[name] for name in names]), copies
    while not np.array_equal(ranks, previous):
        previous = ranks
        for groups in links:
            least = np.full(len(names), len(names))
            np.minimum.at(least, groups, ranks)
            ranks = least[groups]
        ranks = ranks[order[ranks]]
    return order[ranks]


def _whole_clips(annotations: Annotations, clips: dict[str, list[int]]) -> list[int]:
    """Return the frames of about a tenth of the clips, or none if no whole clips would make a fair val split."""
    if sum(map(bool, clips.values())) < _FEWEST_CLIPS:
        return []
    _, labels, usable = annotations.all_targets()
    labels, left = labels * usable, np.bincount(labels[usable], minlength=len(annotations.classes) + 1)
    total, held = sum(map(len, clips.values())), list[int]()
    for name, frames in sorted(clips.items(), key=lambda clip: _hash(clip[0])):
        if _hash(name) >= _SHARE and len(held) >= total * _SHARE / 2:
            break
        own = [label for image in frames for label in labels[slice(*annotations.starts[image : image + 2])] if label]
        classes, counts = np.unique(np.array(own, int), return_counts=True)
        # Training keeps most of the frames, and most boxes of every class.
        if own and len(held) + len(frames) <= total / 3 and (2 * counts <= left[classes]).all():
            left[classes] -= counts
            held += frames
    return held if len(held) >= total * _SHARE / 2 else []


def _stretch(frames: list[int], boxes: np.ndarray) -> list[int]:
    """Return a tenth of a clip in one piece: its end, or else the last piece with half its share of the boxes."""
    if len(frames) < 2:
        return []
    length, sums = max(1, round(len(frames) * _SHARE)), np.append(0, boxes.cumsum())
    in_piece = sums[length:] - sums[:-length]
    start = np.flatnonzero(in_piece >= min(sums[-1] * _SHARE / 2, in_piece.max()))[-1]
    return frames[start : start + length]


def _find_clips(annotations: Annotations) -> dict[str, Clip]:
    """Find the images that are frames of videos, by each video's name."""
    known: dict[tuple[str, str], Clip] = defaultdict(dict)
    series: dict[tuple[str, int, int], Clip] = defaultdict(dict)
    for image, path in enumerate(map(os.fsdecode, annotations.paths)):
        picture = stem_of(path).partition(".rf.")[0]
        if match := _ROBOFLOW_FRAME.fullmatch(picture):
            known[match[1], ""][image] = int(match[2])
        elif match := _SAVED_FRAME.fullmatch(picture):
            folder = PurePath(path).parent
            if folder.suffix and picture == f"{folder.stem[:50]}_{match[2]}":
                known[match[1], f"{folder.parent.name}/{folder.name}"][image] = int(match[2])
            else:
                height, width = annotations.sizes[image].tolist()
                series[match[1], height, width][image] = int(match[2])
    for (name, _, _), frames in series.items():
        if _is_footage(annotations, _in_order(frames)):
            known[name, ""] |= frames
    clips: dict[str, Clip] = defaultdict(dict)
    for (name, place), frames in known.items():  # frames without a folder may be of any video of their name
        clips[name if (name, "") in known else place] |= frames
    return {name: _in_order(frames) for name, frames in clips.items() if len(set(frames.values())) > 1}


def _in_order(frames: Clip) -> Clip:
    return dict(sorted(frames.items(), key=lambda frame: frame[1]))


def _is_footage(annotations: Annotations, series: Clip) -> bool:
    """Tell frames that have lost their folder from numbered photos: they come at a stride, or look like the next."""
    images = list({number: image for image, number in series.items()}.values())
    if len(images) >= 8 and math.gcd(*series.values()) > 1:
        return True
    if len(images) < 3:
        return False
    differences = []
    with suppress(UserError):  # a damaged image is reported where it is used
        for place in range(0, len(images) - 1, len(images) // 8 + 1):
            places = place, place + 1, (place + len(images) // 2 + 1) % len(images)
            one, following, far = (_thumbnail(annotations, images[index]) for index in places)
            differences.append([np.abs(one - other).mean() for other in (following, far, one.mean())])
        # Photos from one stand look alike too, but the next no more than any other. Noise alone differs by about 1.
        to_next, to_far, contrast = np.median(differences, axis=0)
        return to_next <= 0.6 * min(to_far, contrast) + 1
    return False


def _thumbnail(annotations: Annotations, index: int) -> np.ndarray:
    if deep := deep_samples(annotations.path(index)):
        return np.asarray(Image.fromarray(deep.values.mean(2, dtype=np.float32)).resize((32, 32)))
    with opened_image(annotations.path(index)) as image:
        image.draft("L", (32, 32))
        return np.asarray(image.convert("F").resize((32, 32)))


def _by_seed(annotations: Annotations, boxed_images: np.ndarray, seed: int) -> np.ndarray:
    """Pick the held-out images at random."""
    groups = np.unique(np.char.partition(annotations.paths, b".rf.")[:, 0], return_inverse=True)[1]
    if len(set(groups[boxed_images])) < 2:
        groups = np.arange(len(annotations))
    order = np.random.default_rng(seed % 2**64).permutation(groups.max() + 1)
    first, *_, last = order[np.isin(order, groups[boxed_images])]  # val gets the first with boxes, and train the last
    candidates = [first, *order[(order != first) & (order != last)]]
    return np.isin(groups, candidates[: max(1, round(len(order) / 10))])
