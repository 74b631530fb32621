"""The data that `eval` takes from the run that a checkpoint belongs to."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from detector.config.data import DataConfig, with_old_defaults
from detector.config.keys import from_dict
from detector.runtime.log import log

_CLASS_KEYS = ("rename", "classes")
_HOLDOUT_KEYS = ("holdout", "crowds", "encoding", "exif", "skip_unreadable")
_PATH_KEYS = ("train", "val", "images", "val_images", "root")


def with_run_data(given: DataConfig, checkpoint: str | None) -> tuple[DataConfig, int]:
    """The `data.*` keys to score with, and the run's seed. What the user has set wins.

    The run's class names always carry over. Without data.val so does its choice of the tenth, and without data.train
    its paths too.
    """
    path = Path(checkpoint or "").expanduser()
    folder = path if path.is_dir() else path.parent
    values = _run_config(folder) if checkpoint else None
    if values is None:
        return given, 0
    stored = from_dict(DataConfig, with_old_defaults(values)["data"], "data.")
    if stored.generate and not stored.train and not stored.val and (folder / "data/val.json").is_file():
        stored = replace(stored, val=str((folder / "data/val.json").absolute()))
    keys = _CLASS_KEYS + (() if given.val else _HOLDOUT_KEYS + (() if given.train else _PATH_KEYS))
    unset = [key for key in keys if getattr(given, key) == getattr(DataConfig, key)]
    if taken := {key: getattr(stored, key) for key in unset if getattr(stored, key) != getattr(given, key)}:
        log.info(f"From the run's config.yaml: {' '.join(f'data.{key}={value}' for key, value in taken.items())}")
    return replace(given, **taken), values.get("seed", 0)


def _run_config(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no config.yaml that a run wrote."""
    try:
        values = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    return values if isinstance(values, dict) and "format_version" in values else None
