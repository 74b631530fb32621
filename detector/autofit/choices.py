"""Choosing tiles, anchors, caps and a small set's run from the boxes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from detector.autofit.anchor_fit import SMALL_BOX, Geometry, best_anchors, sample_sides, small_box_and_scale
from detector.autofit.budget_fit import affordable_tile, choose_augmentation, choose_size, lengthen_small_run
from detector.batch import round_up
from detector.config.layers import Resolved
from detector.config.model import TRAINING_KEYS, ModelConfig
from detector.config.training import RunConfig
from detector.datasets.annotations import Annotations
from detector.datasets.splits import Splits
from detector.loading.crops import SMALLEST_PART

_TINY_BOX = 10  # pixels after resizing; tiles help if a quarter of the boxes are smaller
_FEW_MATCHED = 0.5  # of the boxes. With more, other anchors gained nothing, and a pretrained RPN knows its own
_DETECTIONS_PER_BOX = 1.5
_CANDIDATES_AND_PROPOSALS_PER_BOX = {"rpn": (5, 5), "dense": (12, 2)}
_CELLS_ACROSS_SMALL_BOX, _CELLS_ACROSS_SMALL_MASK = 2, 4
_MOST_BOXES = 0.75
_CHEAP_TO_READ = 0.5  # the least factor of resizing
_LARGEST_CAP = 10_000
FITTED_KEYS = [
    f"model.{key}"
    for key in (
        *("tile", "min_size", "max_size", "anchor_sizes", "anchor_ratios", "dense_stride", "max_detections"),
        *("train_candidates", "train_proposals", "test_candidates", "test_proposals"),
    )
]


def settled_keys(resolved: Resolved[RunConfig]) -> set[str]:
    """Return the keys that autofit leaves alone: the user's, and those that decide what the weights detect."""
    return {
        *resolved.layers.user,
        *(key for key in resolved.layers.found if key.removeprefix("model.") not in TRAINING_KEYS),
    }


def fit_keys(
    splits: Splits, config: RunConfig, fixed: Collection[str] = (), pixels: float | None = None
) -> dict[str, Any]:
    """Return the keys that should change for this data, other than those in `fixed`. Each choice sees the earlier.

    `pixels` is how many of them `train.minutes` can train on.
    """
    train, model, recipe = splits.train, config.model, {}

    def adopt(keys: dict[str, Any]) -> ModelConfig:
        return replace(model, **{key: value for key, value in keys.items() if f"model.{key}" not in fixed})

    tile = _choose_tile(train, model)
    if tile and pixels:
        tile = affordable_tile(train, splits.val, model, tile, pixels)
    model = adopt({"tile": tile} if tile else {})
    if pixels and not model.tile and {"model.min_size", "model.max_size"}.isdisjoint(fixed):
        model = adopt(choose_size(train, model, pixels))
    if pixels:
        recipe = choose_augmentation(train, model, pixels)
    elif {"train.epochs", "train.min_steps"}.isdisjoint(fixed):
        recipe = lengthen_small_run(train, model, config.train)
    if config.augment.mosaic and not _suits_mosaics(train, model):
        recipe["augment.mosaic"] = 0.0
    model = adopt((_choose_anchors if model.first_stage == "rpn" else _choose_dense_stride)(train, model))
    model = adopt(_choose_caps([train, splits.val], model))
    changed = {f"model.{key}": value for key, value in vars(model).items() if value != getattr(config.model, key)}
    return changed | {key: value for key, value in recipe.items() if key not in fixed}


def crowding_warning(splits: Sequence[Annotations], config: ModelConfig) -> str | None:
    """Say which of the model's caps are too low for the most crowded image, if any are."""
    per_image, per_input = _object_counts(splits, config)
    # Many proposals are duplicates or background.
    crowded = (per_image > config.max_detections) | (per_input > config.test_proposals // 2)
    if not crowded.any():
        return None
    caps = {key: cap for key, cap in _choose_caps(splits, config).items() if not key.startswith("train_")}
    keys = [f"model.{key}={cap}" for key, cap in caps.items() if cap > getattr(config, key)]
    advice = f"Set {' '.join(keys)}." if keys else "Raise model.max_detections and model.test_proposals."
    return (
        f"Images with more objects than the model's caps allow for: {crowded.sum():,} (the most has "
        f"{per_image.max():,}). That makes recall and AP come out too low. {advice}"
    )


def anchor_warning(train: Annotations, config: ModelConfig) -> str | None:
    matched = Geometry.of(config).matched(*sample_sides(train, config.tile)).mean()
    if matched >= _FEW_MATCHED or config.first_stage != "rpn":
        return None
    return (
        f"Only {matched:.0%} of the training boxes have an anchor at IoU 0.5, so the rest may be learnt poorly. "
        "autofit=true chooses anchors and tiles for a new run, and check-data shows the sizes."
    )


def _choose_tile(train: Annotations, config: ModelConfig) -> int | None:
    """Choose tiles only where resizing loses detail that the small boxes need."""
    small, scale = small_box_and_scale(train, config)
    if config.tile or small >= _TINY_BOX or scale > 0.5:
        return None
    wanted_scale = min(1, scale * SMALL_BOX / small)
    return round_up(round(min(config.min_size, config.max_size) / wanted_scale))


def _suits_mosaics(train: Annotations, config: ModelConfig) -> bool:
    """A mosaic cuts up objects that are larger than its parts, and reading four large files outlasts the step."""
    box_sides, image_sides = sample_sides(train, None)
    fitting = (box_sides <= SMALLEST_PART * image_sides).all(1).mean()
    _, scale = small_box_and_scale(train, config)
    return not config.tile and fitting >= _MOST_BOXES and scale >= _CHEAP_TO_READ


def _choose_anchors(train: Annotations, config: ModelConfig) -> dict[str, Any]:
    geometry, sides = Geometry.of(config), sample_sides(train, config.tile)
    if geometry.matched(*sides).mean() >= _FEW_MATCHED:
        return {}
    best = best_anchors(geometry, *sides)
    # Smaller anchors on every level would hand the larger objects to coarser levels, which place them less well.
    finest, pairs = best.anchor_sizes[0], enumerate(zip(geometry.anchor_sizes, best.anchor_sizes))
    sizes = tuple(max(new, min(old, finest * 3**level)) for level, (old, new) in pairs)
    return {"anchor_sizes": sizes, "anchor_ratios": best.anchor_ratios}


def _choose_dense_stride(train: Annotations, config: ModelConfig) -> dict[str, Any]:
    """Add the finest level, which costs three times as much as all others, only where small boxes need its cells."""
    small, _ = small_box_and_scale(train, config)
    cells = _CELLS_ACROSS_SMALL_MASK if config.masks else _CELLS_ACROSS_SMALL_BOX
    return {"dense_stride": 4} if small < cells * config.dense_stride else {}


def _choose_caps(splits: Sequence[Annotations], config: ModelConfig) -> dict[str, Any]:
    """Make room for the most crowded image. No cap is lowered."""
    per_image, per_input = _object_counts(splits, config)
    candidates, proposals = _CANDIDATES_AND_PROPOSALS_PER_BOX[config.first_stage]
    needed = {"max_detections": _DETECTIONS_PER_BOX * per_image.max()}
    for phase in ("train", "test"):
        needed[f"{phase}_candidates"] = candidates * per_input.max()
        needed[f"{phase}_proposals"] = proposals * per_input.max()
    too_low = {key: int(count) for key, count in needed.items() if count >= getattr(config, key) + 1}
    return {key: max(getattr(config, key), min(_LARGEST_CAP, round_up(n, 100))) for key, n in too_low.items()}


def _object_counts(splits: Sequence[Annotations], config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    """Count each image's objects, and the most of them that one input of the model may hold."""
    counts = np.concatenate([np.bincount(one.box_images()[~one.crowds], minlength=len(one)) for one in splits])
    if not config.tile:
        return counts, counts
    areas = np.concatenate([one.sizes.prod(1) for one in splits]).clip(min=1)
    return counts, counts * np.minimum(1, 4 * config.tile**2 / areas)  # objects cluster: several times a tile's share
