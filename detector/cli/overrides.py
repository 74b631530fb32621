"""Reading a command line, in Hydra's grammar, into the keys that a function would be given."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from msgspec import inspect
from omegaconf import OmegaConf

from detector.config.command_keys import require_used
from detector.config.composer import Composer, checked, short_errors
from detector.config.keys import alternatives, declared_keys, flatten, nest, to_dict
from detector.config.layers import Layers, Resolved
from detector.errors import UserError
from detector.runtime.addresses import ADDRESS, without_secrets

_NAME_LISTS = ("checkpoint", "data.train", "data.val", "data.classes", "data.rename")


@dataclass(frozen=True)
class Job:
    resolved: Resolved[Any]
    swept: list[str]  # the overrides that tell it from the sweep's other jobs


def read_jobs(composer: Composer, arguments: Sequence[str], sweep: bool) -> list[Job]:
    options = [_options(composer, argument, sweep) for argument in arguments]
    jobs = []
    for chosen in itertools.product(*options):
        layers = _interpolated(composer.schema, composer.layers({key: value for key, _, value in chosen}))
        swept = [f"{key.lstrip('+')}={text}" for (key, text, _), among in zip(chosen, options) if len(among) > 1]
        jobs.append(Job(checked(composer.schema, layers), list(map(without_secrets, swept))))
    return jobs


def _options(composer: Composer, argument: str, sweep: bool) -> list[tuple[str, str, Any]]:
    """Return the argument's key with each value that it sweeps, as it is written and as it is read."""
    name, equals, text = argument.partition("=")
    key, hints = name.lstrip("+~"), declared_keys(composer.schema)
    is_group = bool(re.fullmatch(r"[\w/]+", key) and composer.choices(key))
    if ADDRESS.match(name) or (not equals and not is_group and key not in hints):
        raise UserError(f"Arguments look like key=value, not '{without_secrets(argument)}'.")
    require_used(composer.schema, [] if is_group else [key])
    if name.startswith("~"):  # back to the default
        return [(key, "", flatten(to_dict(composer.schema())).get(key))]
    if not equals:
        raise UserError(f"'{key}' needs a value, as in {key}=VALUE.")

    # Paths and class names hold characters that Hydra's grammar lacks, and it might take one for a number.
    is_text = is_group or any(isinstance(kind, inspect.StrType) for kind in alternatives(hints[key]))
    with short_errors(f"Cannot read '{without_secrets(argument)}'"):
        if key in _NAME_LISTS and re.fullmatch(r"\[.*]|\{.*}", text) and not os.path.exists(text):  # noqa: PTH110
            parts = re.split(r"(?<=[]}]),(?=[\[{])", text) if sweep else [text]
            return [(key, part, _parse_names(part)) for part in parts]
        if is_text and not re.fullmatch(r"""(['"]).*\1""", text):
            separator = r",(?=\w+://)" if ADDRESS.match(text) else ","  # a password may hold commas
            parts = re.split(separator, text) if sweep else [text]
            return [(name if is_group else key, part, None if part in ("null", "") else part) for part in parts]
        parse = OverridesParser.create().parse_override
        override = parse(f"{key}={text}")
        parts = list(override.sweep_string_iterator()) if override.is_sweep_override() else [text]
        if len(parts) != 1 and not sweep:
            raise UserError(f"'{argument}' has several values. Add --multirun to sweep, or write a list as [a,b].")
        return [(name if is_group else key, part, parse(f"{key}={part}").value()) for part in parts]


def _parse_names(value: str) -> Any:
    """Parse as YAML in which every name stays text. Hydra's {old:new} has no space, so YAML reads it as one key."""
    names = yaml.load(value, yaml.BaseLoader)
    if isinstance(names, dict):
        return dict((old, new) if new else old.rpartition(":")[::2] for old, new in names.items())
    return names


def _interpolated(schema: type, layers: Layers) -> Layers:
    """Replace each ${key} among the user's values, unless it is part of a path that exists."""
    referring = [key for key, value in layers.user.items() if "${" in str(value) and not _exists(value)]
    if not referring:
        return layers
    with short_errors("Cannot compose the config"):
        full = OmegaConf.create(nest({**flatten(to_dict(schema())), **layers.recipe, **layers.presets, **layers.user}))
        values = {key: OmegaConf.select(full, key) for key in referring}
        for key, value in values.items():
            values[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    return replace(layers, user={**layers.user, **values})


def _exists(value: Any) -> bool:
    return all(os.path.exists(str(path)) for path in (value if isinstance(value, list) else [value]))  # noqa: PTH110
