"""What training would find in a data set, and what it would choose for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detector.autofit.anchor_fit import Geometry, better_input_size, sample_sides
from detector.autofit.band_count import with_band_count, with_fitting_images
from detector.autofit.choices import crowding_warning, fit_keys, settled_keys
from detector.autofit.duplicates import find_duplicates
from detector.autofit.keypoint_fit import fitted_splits, with_points_of
from detector.config.data import DataConfig
from detector.config.keys import as_overrides
from detector.config.layers import Keys, Resolved
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.datasets.annotations import Annotations, Wanted
from detector.datasets.problems import some
from detector.datasets.splits import load_splits

_FEW_BOXES = 10  # boxes of a class


@dataclass(frozen=True)
class DataCheck:
    resolved: Resolved[RunConfig]  # before autofit
    splits: dict[str, Annotations]
    counts: dict[str, dict[str, Any]]  # for each split, as check.json holds them
    problems: list[str]
    overrides: Keys  # what autofit sets. Where it is off, these are advice
    fitted: ModelConfig  # with the overrides

    def content(self) -> dict[str, Any]:
        """Return what check.json holds."""
        return {**self.counts, "problems": self.problems, "overrides": as_overrides(self.overrides)}


def data_paths(data: DataConfig) -> list[Path]:
    """Return the files and folders that the `data.*` keys name."""
    values = filter(None, (data.train, data.val, data.images, data.val_images))
    names = [name for value in values for name in ([value] if isinstance(value, str) else value)]
    return [Path(data.root or "").expanduser() / Path(name).expanduser() for name in names]


def inspect_data(resolved: Resolved[RunConfig], data: DataConfig, starting_classes: Sequence[str]) -> DataCheck:
    """Read every image of both splits, and fit the config to them as `train` does."""
    config = resolved.config
    loaded = load_splits(
        data, config.seed, decode=True, wanted=Wanted.by(config.model), starting_classes=starting_classes
    )
    resolved = with_points_of(loaded.train, resolved)
    loaded, point_notes = fitted_splits(loaded, resolved.config)
    resolved, band_notes = with_band_count(resolved, loaded.train)
    config = resolved.config
    loaded, left_out = with_fitting_images(loaded, config)
    splits = {"train": loaded.train, "val": loaded.val}
    counts = {name: _count(split) for name, split in splits.items()}
    problems = loaded.problems + band_notes + left_out + point_notes + _rare_class_notes(counts["train"]["per_class"])
    for name, split in splits.items():
        problems += find_duplicates(split).lines(name)

    overrides = fit_keys(loaded, config, settled_keys(resolved) if config.autofit else ())
    fitted = resolved.with_layers(user={**resolved.layers.user, **overrides}).config.model
    as_trained = fitted if config.autofit else config.model
    notes = crowding_warning(list(splits.values()), as_trained), _size_note(loaded.train, fitted)
    problems += filter(None, notes)
    return DataCheck(resolved, splits, counts, problems, overrides, fitted)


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


def _rare_class_notes(train: dict[str, int]) -> list[str]:
    kinds = {
        "train: classes without boxes, which cannot be learnt": [name for name in train if train[name] == 0],
        f"train: classes with under {_FEW_BOXES} boxes, too few to learn well": [
            f"{name} ({count})" for name, count in train.items() if 0 < count < _FEW_BOXES
        ],
    }
    return [f"{kind}: {some(names)}" for kind, names in kinds.items() if names]
