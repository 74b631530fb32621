"""What a set's keypoints are, and bringing the points of several classes or sets into one order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from detector.datasets.parsing import to_number
from detector.errors import UserError

MAX_POINTS = 1000  # DeepFashion2 has 294 over all its classes, and a face mesh 478


class Skeleton(NamedTuple):
    """The K points of the column `keypoints`. Only the names are always known."""

    names: tuple[str, ...] = ()  # "1", "2", ... where the file gives none
    flips: tuple[int, ...] | None = None  # [K] the point that each becomes in a mirror
    sigmas: tuple[float, ...] | None = None  # [K] as in COCO's OKS

    @staticmethod
    def of(names: Sequence[object] | int) -> "Skeleton":
        """Make one of these names, or of so many points. A name that repeats gets its position."""
        count = names if isinstance(names, int) else len(names)
        if count > MAX_POINTS:
            raise UserError(f"Objects have {count:,} keypoints, and the limit is {MAX_POINTS:,}.")
        distinct: list[str] = []
        for number, name in enumerate([""] * names if isinstance(names, int) else names, 1):
            text = " ".join(str(name).split()) or str(number)
            while text in distinct:
                text = f"{text} {number}"
            distinct.append(text)
        return Skeleton(tuple(distinct))

    @property
    def is_named(self) -> bool:
        return not all(name.isdecimal() for name in self.names)

    def places_among(self, names: Sequence[str]) -> np.ndarray:
        """Return each point's index in `names`, or -1. Points without names are matched by their order."""
        places = {name.casefold(): index for index, name in enumerate(names)} | dict(zip(names, range(len(names))))
        found = np.array([places.get(name, places.get(name.casefold(), -1)) for name in self.names], np.int64)
        by_order = len(names) == len(found) and not (self.is_named and Skeleton(tuple(names)).is_named)
        return np.arange(len(names)) if by_order and (found < 0).any() else found

    def described(self, flip_idx: Any, sigmas: Any) -> "Skeleton":
        """Add the flips and sigmas that a file gives, if any. Raise ValueError if they do not fit."""
        flips, sigmas = [int(to_number(other)) for other in flip_idx or ()], tuple(map(to_number, sigmas or ()))
        points = list(range(len(self.names)))
        if flips and (sorted(flips) != points or [flips[other] for other in flips] != points):
            raise ValueError(f"flip_idx must swap pairs of the {len(points)} keypoints, counted from 0, not {flips}")
        if sigmas and (len(sigmas) != len(points) or min(sigmas) <= 0):
            raise ValueError(f"the sigmas must be {len(points)} positive numbers")
        return self._replace(flips=tuple(flips) or None, sigmas=sigmas or None)


NO_POINTS = Skeleton()


def joined_skeletons(skeletons: Sequence[Skeleton]) -> Skeleton:
    """Return one with the points of all. It has flips and sigmas if they are given for every point, in one way."""
    skeletons, names = sorted(dict.fromkeys(skeletons), key=lambda one: not one.is_named), list[str]()
    for one in skeletons:
        names += [name for name, place in zip(one.names, one.places_among(names)) if place < 0]
        Skeleton.of(len(names))  # for the limit
    flips, sigmas = set[tuple[int, int]](), set[tuple[int, float]]()
    for one in skeletons:
        places = one.places_among(names).tolist()
        flips.update(zip(places, (places[other] for other in one.flips or ())))
        sigmas.update(zip(places, one.sigmas or ()))

    def for_each_point(pairs: set[tuple[int, Any]]) -> tuple[Any, ...] | None:
        is_whole = 0 < len(names) == len(pairs) == len(dict(pairs))
        return tuple(value for _, value in sorted(pairs)) if is_whole else None

    return Skeleton(tuple(names), for_each_point(flips), for_each_point(sigmas))


def reordered(keypoints: np.ndarray, own: Skeleton, names: Sequence[str]) -> np.ndarray:
    """Turn the keypoints [B, K, 3] of one skeleton into those of `names`. A point that it lacks is unlabelled."""
    places, result = own.places_among(names), np.zeros((len(keypoints), len(names), 3))
    result[:, places[places >= 0]] = keypoints[:, places >= 0]
    return result


def tidied(keypoints: np.ndarray) -> np.ndarray:
    """Give points [..., 3] COCO's visibility: 0 unlabelled and at 0, 0; 1 hidden; 2 visible.

    A visibility between 0 and 1 is a model's score, which counts from 0.5.
    """
    marks = keypoints[..., 2]
    labelled = (marks >= 0.5) & np.isfinite(keypoints).all(-1)
    points = np.concatenate([keypoints[..., :2], np.where(marks == 1, 1, 2)[..., None]], -1)
    return np.where(labelled[..., None], points, 0)


def box_around_keypoints(keypoints: np.ndarray) -> list[float] | None:
    """Return x, y, width and height around the labelled points [K, 3], if any. Points in a row get a thin box."""
    points = keypoints[keypoints[:, 2] > 0, :2]
    if not len(points):
        return None
    extent = np.ptp(points, axis=0)
    sides = np.where(extent > 0, extent, 2)
    return [*(points.min(0) - (sides - extent) / 2).tolist(), *sides.tolist()]
