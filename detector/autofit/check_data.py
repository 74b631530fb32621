"""`detector check-data`: what training would find in a data set, and what it would choose for it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.ops import box_iou

from detector.autofit.anchor_fit import Geometry, better_input_size, sample_sides
from detector.autofit.choices import crowding_warning, fit_keys, with_autofit
from detector.config.layers import Keys, Resolved
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.datasets.annotations import Annotations
from detector.datasets.problems import Problems, some
from detector.datasets.shapes import generate_shapes
from detector.datasets.splits import load_splits
from detector.runtime.paths import output_folder

_FEW_BOXES = 10  # boxes of a class


@dataclass(frozen=True)
class DataCheck:
    resolved: Resolved[RunConfig]  # before autofit
    splits: dict[str, Annotations]
    counts: dict[str, dict[str, Any]]  # for each split, as check.json holds them
    problems: list[str]
    overrides: Keys  # what autofit sets. Where it is off, these are advice
    fitted: ModelConfig  # with the overrides
    folder: Path  # for the report


def check_data(resolved: Resolved[RunConfig]) -> DataCheck:
    """Read every image of both splits, and fit the config to them as `train` does."""
    config, data, folder = resolved.config, resolved.config.data, None
    if data.generate and not data.train:
        folder = output_folder(config.output)
        train, val = generate_shapes(folder / "data", masks=config.model.masks)
        data = replace(data, train=str(train.absolute()), val=data.val or str(val.absolute()))
    loaded = load_splits(data, config.seed, decode=True, masks=config.model.masks)
    splits = {"train": loaded.train, "val": loaded.val}
    counts = {name: _count(split) for name, split in splits.items()}
    problems = loaded.problems + _rare_class_notes(counts["train"]["per_class"], counts["val"]["per_class"])
    for name, split in splits.items():
        problems += _duplicates(split).lines(name)

    as_trained = with_autofit(resolved, loaded)
    overrides = as_trained.layers.autofit if config.autofit else fit_keys(loaded, config)
    fitted = resolved.with_layers(user={**resolved.layers.user, **overrides}).config.model
    notes = crowding_warning(list(splits.values()), as_trained.config.model), _size_note(loaded.train, fitted)
    problems += filter(None, notes)
    return DataCheck(resolved, splits, counts, problems, overrides, fitted, folder or output_folder(config.output))


def _size_note(train: Annotations, model: ModelConfig) -> str | None:
    if model.tile or not (sizes := better_input_size(Geometry.of(model), *sample_sides(train, model.tile))):
        return None
    gain = "keep more detail of the small boxes" if sizes[0] > model.min_size else "save time, and lose no detail"
    return f"train: model.min_size={sizes[0]} model.max_size={sizes[1]} would {gain}"


def _count(split: Annotations) -> dict[str, Any]:
    _, labels, usable = split.all_targets()
    per_class = np.bincount(labels[usable], minlength=len(split.classes) + 1)[1:]
    return {
        "source": str(split.source),
        "images": len(split),
        "boxes": int(usable.sum()),
        "masks": int(split.target_has_mask().sum()),
        "crowds": int(split.crowds.sum()),
        "classes": list(split.classes),
        "per_class": dict(zip(split.classes, per_class.tolist())),
    }


def _rare_class_notes(train: dict[str, int], val: dict[str, int]) -> list[str]:
    kinds = {
        "train: classes without boxes, which cannot be learnt": [name for name in train if train[name] == 0],
        f"train: classes with under {_FEW_BOXES} boxes, too few to learn well": [
            f"{name} ({count})" for name, count in train.items() if 0 < count < _FEW_BOXES
        ],
        "val: classes with no boxes in val, which are not scored": [
            name for name in train if train[name] and not val[name]
        ],
    }
    return [f"{kind}: {some(names)}" for kind, names in kinds.items() if names]


def _duplicates(split: Annotations) -> Problems:
    """Count the boxes that all but cover an earlier one of their image."""
    problems = Problems()
    for index in np.flatnonzero(np.diff(split.starts) > 1).tolist():
        boxes, labels = split.targets(index)
        for start in range(0, len(boxes), 1000):  # in blocks, to bound the memory for crowded images
            repeats = (box_iou(boxes[start : start + 1000], boxes) >= 0.95).tril(start - 1)
            same_class = labels[start : start + 1000, None] == labels
            for kind, pairs in (
                ("of the same class", repeats & same_class),
                ("with another class", repeats & ~same_class),
            ):
                if count := int(pairs.any(1).sum()):
                    problems.add(f"duplicate boxes {kind} (IoU 0.95 or more), kept", split.path(index).name, count)
    return problems
