"""Converting plain values to the config dataclasses and back, with errors that name the key.

A key is declared once, as `name: Annotated[type with its bounds, means("...")] = default`.
"""

import dataclasses
import difflib
import functools
import math
import os
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect

from detector.errors import UserError

Config = TypeVar("Config")

Count = Annotated[int, Meta(ge=1, le=10**9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
NotNegative = Annotated[float, Meta(ge=0)]

_MAPPING_KEYS = ("data.rename",)  # their value is a mapping, but no group of keys
# What other detectors call our keys. The first that a command has is suggested, and + joins two that go together.
_PEERS_WORDS = {
    "conf conf_thres confidence threshold score_thresh box_score_thresh": "model.score_threshold",
    "iou iou_thres nms nms_thresh box_nms_thresh": "model.nms_iou",
    "imgsz img_size image_size size resolution": "model.min_size+model.max_size",
    "max_det box_detections_per_img": "model.max_detections",
    "batch batch_size bs": "train.batch_size batch_size data.val_batch_size",
    "epoch epochs num_epochs max_epochs": "train.epochs",
    "lr0 learning_rate": "train.lr",
    "model weights": "checkpoint",
    "data": "data.val source",
    "checkpoint pretrained": "weights",
    "project name save_dir output_dir": "output",
    "amp half": "precision dtype",
    "num_workers": "data.workers",
    "vid_stride": "frame_step",
    "save_txt": "labels",
    "fliplr": "augment.flip",
    "flipud": "augment.vertical_flip",
    "degrees": "augment.rotate",
}


def means(description: str) -> Meta:
    return Meta(description=description)


def from_dict(cls: type[Config], values: object, prefix: str = "") -> Config:
    """Build the dataclass `cls`, refusing unknown keys and wrong values. Keys left out take their defaults."""
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix.rstrip('.') or 'The config'} must be a group of keys, not {values!r}.")
    hints = _annotations(typing.cast(type, cls))
    for name in values:
        if name not in hints:
            raise unknown_key(f"{prefix}{name}", declared_keys(cls, prefix))
    return cls(**{name: _convert(value, hints[name], prefix + name) for name, value in values.items()})


def to_dict(config: Any) -> dict[str, Any]:
    """Convert a config to dicts, lists, numbers and text: the inverse of `from_dict`."""
    return _plain(dataclasses.asdict(config))


def declared_keys(cls: Any, prefix: str = "") -> dict[str, Any]:
    """Return every dotted key under the dataclass `cls`, with its annotation."""
    keys: dict[str, Any] = {}
    for name, hint in _annotations(cls).items():
        keys |= declared_keys(hint, f"{prefix}{name}.") if dataclasses.is_dataclass(hint) else {prefix + name: hint}
    return keys


def meaning(hint: Any) -> str:
    return getattr(inspect.type_info(hint), "extra_json_schema", {}).get("description", "")


def alternatives(hint: Any) -> list[inspect.Type]:
    """Return the types of value that a key takes."""
    return _alternatives(inspect.type_info(hint))


def as_typed(value: object) -> str:
    """Write a value as on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def as_overrides(keys: Mapping[str, Any]) -> list[str]:
    """Write dotted keys as on the command line."""
    return [f"{key}={as_typed(value)}" for key, value in keys.items()]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested keys into dotted ones."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_group = isinstance(value, Mapping) and key not in _MAPPING_KEYS
        flat |= flatten(value, f"{key}.") if is_group else {key: value}
    return flat


def nest(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested ones."""
    nested: dict[str, Any] = {}
    for key, value in keys.items():
        group, _, name = key.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[name] = value
    return nested


def unknown_key(key: str, known: Iterable[str], spell: Callable[[str], str] = str) -> UserError:
    """Suggest the key that is meant, from those that the command knows. `spell` writes a key as its user does."""
    known, word = list(known), key.rpartition(".")[2]
    meant = [one for words, keys in _PEERS_WORDS.items() if word in words.split() for one in keys.split()]
    close = [one for one in meant if set(one.split("+")) <= set(known)]
    close += [name for name in known if name.rpartition(".")[2] == word]
    close += [] if meant else difflib.get_close_matches(key, known, n=1)
    if close:
        names = [f"'{spell(name)}'" for name in close[0].split("+")]
        hint = f"Did you mean {' and '.join(names)}{', both set to it' * (len(names) > 1)}?"
    else:
        hint = f"It would be '{meant[0]}', which has no effect here." if meant else "--help lists the keys."
    return UserError(f"Unknown key '{spell(key)}'. {hint}")


@functools.cache
def _annotations(cls: Any) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def _convert(value: Any, hint: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_dict(hint, value, f"{key}.")
    try:
        return msgspec.convert(_plain(value), hint)
    except (msgspec.ValidationError, ValueError) as error:
        raise UserError(f"{key} must be {_describe(inspect.type_info(hint))}, not {value!r}.") from error


def _plain(value: Any) -> Any:
    """Convert paths to text, tuples to lists, and NumPy's or PyTorch's numbers to Python's. Raise unless finite."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _alternatives(info: inspect.Type) -> list[inspect.Type]:
    if isinstance(info, inspect.Metadata):
        return _alternatives(info.type)
    return list(info.types) if isinstance(info, inspect.UnionType) else [info]


def _describe(info: inspect.Type) -> str:
    match info:
        case inspect.Metadata() | inspect.UnionType():
            return " or ".join(map(_describe, _alternatives(info)))
        case inspect.IntType() | inspect.FloatType():
            kind = "a whole number" if isinstance(info, inspect.IntType) else "a finite number"
            if info.ge is None:
                return kind
            return f"{kind} of at least {info.ge:g}" if info.le is None else f"{kind} from {info.ge:g} to {info.le:g}"
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, info.values))
        case inspect.VarTupleType():
            length = f"of {info.max_length} items" if info.max_length else "like [a,b]"
            return f"a list {length}, each item {_describe(info.item_type)}"
        case inspect.DictType():
            return "a mapping like {a: b}"
        case inspect.BoolType():
            return "true or false"
        case inspect.NoneType():
            return "null"
    return "text"
