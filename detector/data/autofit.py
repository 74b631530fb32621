"""Choosing tiles, anchors and caps from the training boxes."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from detector.batch import round_up
from detector.config.model import ModelConfig
from detector.data.anchor_fit import SMALL_BOX, Geometry, best_anchors, sample_sides
from detector.data.annotations import Annotations

_TINY_BOX = 10  # pixels after resizing; tiles pay if a quarter of the boxes are smaller
_FEW_MATCHED = 0.5  # of the boxes. With more, other anchors gained nothing, and a pretrained RPN knows its own
_PROPOSALS_PER_BOX = 5
_LARGEST_CAP = 10_000


def fit_keys(train: Annotations, config: ModelConfig, fixed: Collection[str]) -> dict[str, Any]:
    """The `model.*` keys that should change for this set. Those in `fixed` stay as they are."""
    fitted = config
    for choose in (_tiles, _anchors, _caps):
        fitted = replace(fitted, **{key: value for key, value in choose(train, fitted).items() if key not in fixed})
    return {key: value for key, value in vars(fitted).items() if value != getattr(config, key)}


def anchor_warning(train: Annotations, config: ModelConfig) -> str | None:
    matched = Geometry.of(config).matched(*_sides(train, config)).mean()
    if matched >= _FEW_MATCHED:
        return None
    return (
        f"Only {matched:.0%} of the training boxes have an anchor at IoU 0.5, so the rest may be learnt poorly. "
        "autofit=true chooses anchors and tiles for a new run, and check-data shows the sizes."
    )


def _tiles(train: Annotations, config: ModelConfig) -> dict[str, Any]:
    """Only where resizing loses detail that the small boxes need."""
    box_sides, image_sides = _sides(train, config)
    geometry = Geometry.of(config)
    small = np.quantile(np.sqrt(geometry.resized(box_sides, image_sides).prod(1)), 0.25)
    scale = np.median(geometry.resized(np.ones_like(box_sides), image_sides))
    if config.tile or small >= _TINY_BOX or scale > 0.5:
        return {}
    wanted_scale = min(1, scale * SMALL_BOX / small)
    return {"tile": round_up(round(min(config.min_size, config.max_size) / wanted_scale))}


def _anchors(train: Annotations, config: ModelConfig) -> dict[str, Any]:
    geometry, sides = Geometry.of(config), _sides(train, config)
    if geometry.matched(*sides).mean() >= _FEW_MATCHED:
        return {}
    best = best_anchors(geometry, *sides)
    # Smaller anchors on every level would hand the larger objects to coarser levels, which place them less well.
    finest, pairs = best.anchor_sizes[0], enumerate(zip(geometry.anchor_sizes, best.anchor_sizes))
    sizes = tuple(max(new, min(old, finest * 3**level)) for level, (old, new) in pairs)
    return {"anchor_sizes": sizes, "anchor_ratios": best.anchor_ratios}


def _caps(train: Annotations, config: ModelConfig) -> dict[str, Any]:
    """Room for the most crowded image. No cap is lowered."""
    counts = np.bincount(train.box_images()[train.all_targets()[2]], minlength=len(train))
    # Objects cluster, so a tile may hold several times its share.
    seen = counts * np.minimum(1, 4 * config.tile**2 / train.sizes.prod(1)) if config.tile else counts
    proposals = ["train_candidates", "train_proposals", "test_candidates", "test_proposals"]
    needed = {"max_detections": 1.5 * counts.max()} | dict.fromkeys(proposals, _PROPOSALS_PER_BOX * seen.max())
    return {key: max(getattr(config, key), min(_LARGEST_CAP, round_up(int(n), 100))) for key, n in needed.items()}


def _sides(train: Annotations, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    return sample_sides(train, config.tile, np.random.default_rng(0))
