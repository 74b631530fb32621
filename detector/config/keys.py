"""Turning plain dicts into config dataclasses, with errors that name the key."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from detector.errors import UserError

Config = TypeVar("Config")

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text", type(None): "null"}


def from_dict(cls: type[Config], values: object, prefix: str = "") -> Config:
    """Build the dataclass `cls`, refusing unknown keys and wrong types. Keys left out take their defaults."""
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix.rstrip('.') or 'The config'} must be a group of keys, not {values!r}.")
    hints = typing.get_type_hints(cls)
    for key in values:
        if key not in hints:
            raise unknown_key(f"{prefix}{key}", [prefix + name for name in hints])
    return cls(**{key: _convert(value, hints[key], prefix + key) for key, value in values.items()})


def to_dict(config: Any) -> dict[str, Any]:
    """The inverse of `from_dict`: nothing but dicts, lists, numbers and text."""
    return dataclasses.asdict(
        config, dict_factory=lambda items: {k: list(v) if isinstance(v, tuple) else v for k, v in items}
    )


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with the nested `changes` laid over it."""
    nested = {key: overlay(base.get(key, {}), value) for key, value in changes.items() if isinstance(value, Mapping)}
    return {**base, **changes, **nested}


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    known = list(known)
    same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_ending or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else "--help lists the keys."
    return UserError(f"Unknown key '{key}'. {hint}")


def require_range(config: object, prefix: str, names: str, low: float, high: float = math.inf) -> None:
    """Check that each of the space-separated fields, or each item of it, is null or within `low` and `high`."""
    for name in names.split():
        value = getattr(config, name)
        for item in value if isinstance(value, tuple) else [value]:
            if item is not None and not low <= item <= high:
                limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise UserError(f"{prefix}{name} must be {limits}, not {item}.")


def _convert(value: Any, hint: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_dict(hint, value, f"{key}.")
    if not _fits(value, hint):
        raise UserError(f"{key} must be {_describe(hint)}, not {value!r}.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return tuple(value) if isinstance(value, list) else value


def _fits(value: object, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return any(value == option and type(value) is type(option) for option in arguments)
    if origin is tuple:
        return isinstance(value, list | tuple) and all(_fits(item, arguments[0]) for item in value)
    if hint is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is hint or (hint is str and isinstance(value, os.PathLike))


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        return f"a list like [a,b], each item {_describe(arguments[0])}"
    return _TYPE_NAMES[hint]
