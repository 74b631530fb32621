"""The stored formats' version, and all that is known of earlier ones. docs/formats.md describes them.

What is opened passes through here first, as plain dicts. Whatever is malformed is left for its reader to name.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .errors import UserError

# Of checkpoints, exports and a run's config. Raise it only together with a migration from every earlier one.
FORMAT_VERSION = 4

# What an earlier format means by a key that it lacks. The runner has no ModelConfig whose defaults would say so.
_MODEL_KEYS = {"tile": None, "tile_overlap": 0.25, "contrast": None, "agnostic_nms": False, "masks": False}
_DATA_KEYS = {"holdout": "seed"}
_HISTORY = {"wall_seconds": {}, "val_digest": None}


def migrated_file(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return what a checkpoint or an export holds, or its header alone, in today's format."""
    if _version(content, path) == FORMAT_VERSION:
        return dict(content)
    content = _changed(content, "model", lambda model: {**_MODEL_KEYS, **model})
    content = _changed(content, "training", _training_state)
    return {**content, "format_version": FORMAT_VERSION}


def migrated_run_config(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the keys of a run's config.yaml in today's format, without `format_version`."""
    keys = {key: value for key, value in values.items() if key != "format_version"}
    return keys if _version(values, path) == FORMAT_VERSION else _run_config(keys)


def _version(content: Mapping[str, Any], path: Path) -> int:
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise UserError(f"{path} has no valid format version: {version!r}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade amp-detector to open it."
        )
    return version


def _training_state(training: Mapping[str, Any]) -> dict[str, Any]:
    training = _changed(training, "config", _run_config)
    return _changed(training, "history", lambda history: {**_HISTORY, **history})


def _run_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    return _changed({"data": {}, **keys}, "data", lambda data: {**_DATA_KEYS, **data})


def _changed(values: Mapping[str, Any], key: str, change: Callable[[Mapping[str, Any]], object]) -> dict[str, Any]:
    """Return a copy with `change` applied to the dict under `key`, if there is one."""
    return {**values, key: change(values[key])} if isinstance(values.get(key), Mapping) else dict(values)
