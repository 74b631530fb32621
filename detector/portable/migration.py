"""The stored formats' version, and all that is known of earlier ones. docs/formats.md describes them.

What is opened passes through here first, as plain dicts. Whatever is malformed is left for its reader to name.
"""

import codecs
import csv
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .user_error import UserError

# Of checkpoints, exports and a run's config. Raise it only together with a migration from every earlier one.
FORMAT_VERSION = 4
Change = Callable[[Mapping[str, Any]], object]

# What an earlier format means by a key that it lacks. The runner has no ModelConfig whose defaults would say so.
_MODEL_KEYS = {"tile": None, "tile_overlap": 0.25, "contrast": None, "agnostic_nms": False}
_MODEL_KEYS |= {"masks": False, "aligned_masks": True, "channels": None}
_DATA_KEYS = {"holdout": "seed", "crowds": "ignore", "mask_values": "objects", "class_attribute": ""}


def migrated_file(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return what a checkpoint or an export holds, or its header alone, in today's format."""
    if _format_of(content, path) == FORMAT_VERSION:
        return dict(content)
    content = _changed(content, "model", lambda model: {**_MODEL_KEYS, **model})
    renamed = partial(_renamed, has_masks=isinstance(content.get("model"), dict) and content["model"]["masks"])
    content = _changed(content, "weights", renamed)
    content = _changed(content, "training", partial(_training_state, renamed=renamed))
    return {**content, "format_version": FORMAT_VERSION}


def migrated_run_config(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the keys of a run's config.yaml in today's format, without `format_version` and `recipe`."""
    keys = {key: value for key, value in values.items() if key not in ("format_version", "recipe")}
    return keys if _format_of(values, path) == FORMAT_VERSION else _run_config(keys)


def migrated_state_dict(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return bare weights, which have no version, under today's names if they are our detector's."""
    return _renamed(weights, has_masks=True) if any(name.startswith("fpn.") for name in weights) else dict(weights)


def unrecorded_pictures(folder: Path) -> set[str]:
    """Return the names that `predict` gave its pictures in the folder, before commands recorded their files."""
    with suppress(OSError, ValueError, csv.Error), (folder / "counts.csv").open(encoding="utf-8-sig") as file:
        header, *names = (row[0].removeprefix("'") for row in csv.reader(file) if row)
        if header == "file_name" and (folder / "detections.json").is_file():
            return {f"pictures/{name}{suffix}" for name in names for suffix in ("", ".jpg", ".mp4")}
    return set()


def _format_of(content: Mapping[str, Any], path: Path) -> int:
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise UserError(f"{path} has no valid format version: {version!r}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade amp-detector to open it."
        )
    return version


def _renamed(weights: Mapping[Any, Any], has_masks: bool) -> dict[str, Any]:
    """Rename the parts that lay at the model's top. The order stays, since the optimiser's state follows it."""

    def new_name(name: str) -> str:
        part, _, rest = name.partition(".")
        if part == "later_stages" and (match := re.fullmatch(r"(\d+)\.(.+)", rest)):
            return f"roi_heads.stages.{int(match[1]) + 1}.{match[2]}"
        return f"{parts[part]}.{rest}" if part in parts else name

    parts = {"pooler": "roi_heads.pooler", "box_head": "roi_heads.stages.0"}
    parts |= {"mask_head": "heads.masks"} if has_masks else {}  # or else it is a subclass's own
    return {new_name(str(name)): tensor for name, tensor in weights.items()}


def _training_state(training: Mapping[str, Any], renamed: Change) -> dict[str, Any]:
    train = training["config"].get("train") if isinstance(training.get("config"), Mapping) else None
    if isinstance(train, Mapping):
        plan = {"total": train.get("steps"), "earlier_plans": train.get("earlier_plans", [])}
        training = {**training, "recipe": "", "schedule": plan}
    training = _changed(training, "config", _run_config)
    training = _changed(training, "stepper", lambda stepper: _changed(stepper, "raw_weights", renamed))
    return _changed(training, "history", lambda history: _history(history, training.get("config")))


def _history(history: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Formats 1 and 2 timed only the steps, and format 1 knew its val split only by the path."""
    data = config.get("data") if isinstance(config, Mapping) else None
    history = _changed(history, "metrics", lambda old: old and {"best_threshold": old.get("best_f1_threshold"), **old})
    return {key: value for key, value in history.items() if key != "seconds"} | {
        "wall_seconds": history.get("wall_seconds") or {"steps": history.get("seconds", 0.0)},
        "val_digest": history.get("val_digest") or str(data.get("val") if isinstance(data, Mapping) else None),
    }


def _run_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    return _changed(_changed({"data": {}, **keys}, "data", _data_keys), "train", _train_keys)


def _train_keys(train: Mapping[str, Any]) -> dict[str, Any]:
    """Format 3 wrote the plan that it had fitted to a budget among the keys."""
    fitted = ("earlier_plans", "steps") if train.get("minutes") else ("earlier_plans",)
    return {key: value for key, value in train.items() if key not in fitted}


def _data_keys(data: Mapping[str, Any]) -> dict[str, Any]:
    """Up to format 3 each file's encoding was chosen apart. The run goes on with a codec that does the same."""
    encoding = f"marked_or_{data['encoding']}" if data.get("encoding") else "unicode_or_cp1252"
    return {**_DATA_KEYS, **data, "encoding": encoding}


def _codec(name: str) -> codecs.CodecInfo | None:
    first, _, named = name.partition("_or_")

    def decode(view: Any, errors: str = "strict") -> tuple[str, int]:
        data = bytes(view)
        if first == "unicode" or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            with suppress(UnicodeError):
                return data.decode(json.detect_encoding(data)), len(data)
        declared = first == "unicode" and re.match(rb"""\s*<\?.*encoding=["'](.*?)["']""", data[:1024])
        return data.decode(declared[1].decode() if declared else named, errors), len(data)

    return codecs.CodecInfo(codecs.lookup(named).encode, decode) if first in ("marked", "unicode") and named else None


codecs.register(_codec)


def _changed(values: Mapping[str, Any], key: str, change: Change) -> dict[str, Any]:
    """Return a copy with `change` applied to the dict under `key`, if there is one."""
    return {**values, key: change(values[key])} if isinstance(values.get(key), Mapping) else dict(values)
