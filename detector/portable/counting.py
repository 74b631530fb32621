"""Which detections count, and whether something has kept the model from finding them all."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .detections import Detections
from .tiles import Tiling
from .user_error import UserError

_USUAL_THRESHOLD = 0.5  # for a model that was never scored
_LOWEST_COUNTED = 0.05  # a threshold below this asks for the tail of a ranking, which no cap could hold
# An object whose best proposal lies this deep in a capped list was nearly cut off, so others probably were.
# Images that lost objects to these lists reached 0.96 or more, and ordinary ones stayed under 0.8.
_DEEP = 0.8
_FAR_SMALLER = 2.0  # training's scales and jitter cover less than this


def just_under(best: float) -> float:
    """Return a threshold that keeps a detection of this score, also as another batch or runtime rounds it."""
    return max(best - 1e-5, 0.0)


def with_best_threshold(keys: Mapping[str, Any], best: float | None) -> dict[str, Any]:
    """Return the `model.*` keys with a number in the place of `score_threshold=best`."""
    if not isinstance(keys.get("score_threshold"), str) or keys["score_threshold"] != "best":
        return dict(keys)
    if best is None:
        raise UserError(
            "model.score_threshold=best: this model has none stored. Training stores one once a detection is right on "
            "val, and earlier releases did not. Give a number, such as the one that `detector eval` prints."
        )
    return {**keys, "score_threshold": just_under(best)}


def counted_score(chosen: float | None, best: float | None, config: Any) -> float:
    """Return the score from which a detection counts: the user's, or else the one with the best F1."""
    default = _USUAL_THRESHOLD if best is None else just_under(best)
    return max(default if chosen is None else chosen, config.score_threshold)


def counted(found: Detections, score: float) -> np.ndarray:
    """Return which of the detections no cap should cut."""
    return found.scores >= max(score, _LOWEST_COUNTED)


def with_binding_caps(found: Detections, config: Any, score: float) -> Detections:
    """Name the caps that may have cut off detections from `score` up. That uses up the model's column `list_depths`."""
    counts, depths = counted(found, score), found.extra.get("list_depths")
    caps = ["max_detections"] if counts.sum() >= config.max_detections else []
    if depths is not None and (depths[counts] >= _DEEP).any():
        caps += ["test_candidates", "test_proposals"]
    return replace(found.with_columns(list_depths=None), caps=frozenset(caps))


def cap_note(image: object, found: Detections, config: Any, is_built_in: bool) -> str:
    values = " or ".join(f"model.{cap}={getattr(config, cap)}" for cap in sorted(found.caps))
    advice = "Export the model again with higher caps" if is_built_in else "Set higher caps"
    return f"{image} may hold more objects than were found, because of {values}. {advice}, or detect in tiles."


def scale_note(image: object, size: tuple[int, int], config: Any, training_scale: float | None) -> str | None:
    """Say so if an image of this height and width is shrunk far more than the training images were."""
    scale = min(config.min_size / min(size), config.max_size / max(size))
    if Tiling.of(config) or not training_scale or scale >= 1 or scale * _FAR_SMALLER > training_scale:
        return None
    tile = max(32, round(min(config.min_size, config.max_size) / training_scale))
    return (
        f"{image} is shrunk {training_scale / scale:.1f} times more than the training images were. That is right for "
        f"a sharper photo of a like scene. If it shows a larger scene, its objects are lost: set model.tile={tile}."
    )
