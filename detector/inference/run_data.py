"""The `data.*` keys that `eval` and an int8 export take from the run that a checkpoint belongs to."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from detector.config.data import DataConfig, with_old_defaults
from detector.config.export import ExportConfig
from detector.config.inference import EvalConfig
from detector.config.keys import from_dict
from detector.config.layers import Resolved

Config = TypeVar("Config", EvalConfig, ExportConfig)
_READING_KEYS = ("rename", "classes", "holdout", "crowds", "encoding", "exif", "skip_unreadable")
_PATH_KEYS = ("train", "val", "images", "val_images", "root")


def with_run_data(resolved: Resolved[Config]) -> tuple[Resolved[Config], int]:
    """Add the run's `data.*` keys as the stored layer, and return the run's seed too.

    How the run read its data always carries over. Its paths do unless the user names other data.
    """
    config = resolved.config
    path = Path(config.checkpoint or "").expanduser()
    folder = path if path.is_dir() else path.parent
    values = _run_config(folder) if config.checkpoint else None
    if values is None:
        return resolved, 0
    stored = from_dict(DataConfig, with_old_defaults(values)["data"], "data.")
    if stored.generate and not stored.train and not stored.val and (folder / "data/val.json").is_file():
        stored = replace(stored, val=str((folder / "data/val.json").absolute()))
    keys = _READING_KEYS if config.data.val or config.data.train else _READING_KEYS + _PATH_KEYS
    return resolved.with_layers(stored={f"data.{key}": getattr(stored, key) for key in keys}), values.get("seed", 0)


def _run_config(folder: Path) -> dict[str, Any] | None:
    """Return None if the folder has no config.yaml that a run wrote."""
    try:
        values = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    return values if isinstance(values, dict) and "format_version" in values else None
