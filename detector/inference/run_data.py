"""The `data.*` keys that `eval` and an int8 export take from the run that a checkpoint belongs to."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from detector.config.data import DataConfig
from detector.config.inference import EvalConfig, ExportConfig
from detector.config.layers import Resolved
from detector.config.run_file import has_run_file, read_run_file

Config = TypeVar("Config", EvalConfig, ExportConfig)
_READING_KEYS = (
    *("rename", "classes", "holdout", "crowds", "encoding", "exif", "skip_unreadable"),
    *("mask_values", "mask_background", "class_attribute"),
)
_PATH_KEYS = ("train", "val", "images", "val_images", "root")


def with_run_data(resolved: Resolved[Config]) -> tuple[Resolved[Config], int]:
    """Add the run's `data.*` keys, and return the run's seed too.

    How the run read its data always carries over. Its paths do unless the user names other data.
    """
    config = resolved.config
    assert not isinstance(config.checkpoint, tuple)  # a comparison opens one at a time
    stored, seed = run_data(config.checkpoint)
    if stored is None:
        return resolved, seed
    keys = _READING_KEYS if config.data.val or config.data.train else _READING_KEYS + _PATH_KEYS
    return resolved.inheriting({f"data.{key}": getattr(stored, key) for key in keys}), seed


def run_data(checkpoint: str | None) -> tuple[DataConfig | None, int]:
    """Return the data and the seed of the checkpoint's run. No data means that no run's config.yaml lies beside it."""
    path = Path(checkpoint or "").expanduser()
    folder = path if path.is_dir() else path.parent
    if not checkpoint or not has_run_file(folder):
        return None, 0
    config = read_run_file(folder).config
    data = config.data
    if data.generate and not data.train and not data.val and (folder / "data/val.json").is_file():
        data = replace(data, val=str((folder / "data/val.json").absolute()))
    return data, config.seed
