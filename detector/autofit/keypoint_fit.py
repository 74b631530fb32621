"""Making a model and its data agree on the keypoints: their names, their mirror pairs and their sigmas."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.config.data import AugmentConfig
from detector.config.layers import Resolved, model_layer
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.datasets.annotations import Annotations
from detector.datasets.classes import match_keypoints
from detector.datasets.problems import some
from detector.datasets.skeletons import Skeleton
from detector.datasets.splits import Splits
from detector.errors import UserError

_OTHER_SIDE = {"left": "right", "l": "r", "links": "rechts", "gauche": "droite", "左": "右"}
_OTHER_SIDE |= {right: left for left, right in _OTHER_SIDE.items()}
_SIDES = re.compile(r"left|right|左|右|\b(?:l|r|links|rechts|gauche|droite)\b")
_WORD_BREAKS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")
_MANY_OUTSIDE = 0.05  # of the labelled points
_SLACK = 0.02  # of a box's side


def with_points_of(train: Annotations, resolved: Resolved[RunConfig]) -> Resolved[RunConfig]:
    """Give a new model the keypoints of its training set, unless the user's keys say otherwise."""
    stored = resolved.config.model
    if not stored.keypoints:
        return resolved
    # What the starting weights know of their points still holds if these are the same.
    places = Skeleton(stored.keypoint_names).places_among(train.skeleton.names)
    are_same = places.tolist() == list(range(len(train.skeleton.names)))
    keys: dict[str, list[object]] = {} if are_same else {"keypoint_flips": [], "keypoint_sigmas": []}
    if train.skeleton.is_named or not are_same:
        keys["keypoint_names"] = list(train.skeleton.names)
    keys |= {f"keypoint_{key}": [] for key in ("flips", "sigmas") if getattr(train.skeleton, key)}
    resolved = resolved.with_layers(found={**resolved.layers.found, **model_layer(keys)})
    skeleton = _skeleton(resolved.config.model.point_names, resolved.config.model, train.skeleton)
    keys = {"keypoint_flips": list(skeleton.flips or ()), "keypoint_sigmas": list(skeleton.sigmas or ())}
    return resolved.with_layers(found={**resolved.layers.found, **model_layer(keys)})


def for_points_of(model: ModelConfig, split: Annotations, problems: list[str], key: str = "val") -> Annotations:
    """Give a split the model's keypoints, if it was read with any. Beside a results file, it keeps its own."""
    if split.keypoints is None:
        return split
    names = model.point_names if model.keypoints or model.keypoint_names else split.skeleton.names
    return match_keypoints(split, _skeleton(names, model, split.skeleton), problems, key)


def fitted_splits(splits: Splits, config: RunConfig) -> tuple[Splits, list[str]]:
    """Give both splits the model's keypoints, and return notes on them."""
    notes: list[str] = []
    train = for_points_of(config.model, splits.train, notes, "train")
    val = splits.val if train.keypoints is None else splits.val.with_skeleton(train.skeleton)
    return replace(splits, train=train, val=val), notes + _notes(config.augment, train)


def safely_flipped(augment: AugmentConfig, train: Annotations) -> AugmentConfig:
    """Turn the flips off if they could teach the model that left is right."""
    is_safe = train.keypoints is None or train.skeleton.flips
    return augment if is_safe else replace(augment, flip=0.0, vertical_flip=0.0)


def _notes(augment: AugmentConfig, train: Annotations) -> list[str]:
    if train.keypoints is None:
        return []
    notes, names = [], train.skeleton.names
    if safely_flipped(augment, train) != augment:
        notes.append(
            f"train: images are not flipped, since the names do not tell which keypoints are left and right pairs "
            f"({some(names)}). To flip, give each point's partner, from 0: model.keypoint_flips=[1,0,2] swaps the "
            "first two of three"
        )
    corners, sides = train.boxes[:, None, :2], train.boxes[:, None, 2:]
    labelled = train.keypoints[..., 2] > 0
    outside = labelled & (np.abs(train.keypoints[..., :2] - corners - sides / 2) > (0.5 + _SLACK) * sides).any(2)
    if outside.sum() > _MANY_OUTSIDE * labelled.sum():
        notes.append(
            f"train: keypoints outside their object's box, where the model cannot put them: {outside.sum():,} of "
            f"{labelled.sum():,}. Widen the boxes"
        )
    return notes


def flips_by_name(names: Sequence[str]) -> tuple[int, ...] | None:
    """Return the point that each becomes in a mirror, or None if there may be pairs that the names do not show."""
    words = [" ".join(_WORD_BREAKS.sub(" ", name).casefold().split()) for name in names]
    mirrored = [_SIDES.sub(lambda side: _OTHER_SIDE[side[0]], one) for one in words]
    is_lettered = any(re.sub(r"\bl\b", "k", one) in {*words} - {one} for one in words)  # l and r are then no sides
    if len(set(words)) < len(words) or set(mirrored) != set(words) or is_lettered:
        return None
    single = [one for one, other in zip(words, mirrored) if one == other]
    if len(single) < len(words):  # the set marks its sides, though perhaps not those of a numbered row
        traits = [[re.sub(r"\d+", "", one)] for one in single]
    elif len(words) == 1 or all(re.fullmatch(r"[a-z ]{3,}", one) for one in words):  # pairs would sound alike
        traits = [[*one.split(), f"{one[:3]}-", f"-{one[-3:]}"] for one in words]
    else:
        return None
    are_distinct = len(set().union(*traits)) == sum(len(set(one)) for one in traits)
    return tuple(map(words.index, mirrored)) if are_distinct else None


def _skeleton(names: tuple[str, ...], model: ModelConfig, own: Skeleton) -> Skeleton:
    """Describe these points by the model's keys, or else by the data's `own` skeleton, or else by their names."""
    skeleton, places = Skeleton(names), Skeleton(names).places_among(own.names).tolist()
    flips, sigmas = model.keypoint_flips or None, model.keypoint_sigmas or None
    if not flips and own.flips and -1 not in places and {own.flips[place] for place in places} == set(places):
        flips = tuple(places.index(own.flips[place]) for place in places)
    if not sigmas and own.sigmas and -1 not in places:
        sigmas = tuple(own.sigmas[place] for place in places)
    if sigmas and len(sigmas) not in (1, len(names)):
        raise UserError(f"model.keypoint_sigmas must hold one number, or one for each of {len(names)} keypoints.")
    try:
        return skeleton.described(flips or flips_by_name(names), sigmas and sigmas * (len(names) // len(sigmas)))
    except ValueError as error:
        raise UserError(f"model.keypoint_flips: {error}.") from error
