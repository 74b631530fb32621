"""Reading a command line into layers of keys, through Hydra.

Defaults live in the config dataclasses and the YAML files hold only choices, so Hydra composes exactly what the user
chose. Its keys are then sorted by where they were written: in a shipped preset, in the user's files, or on the line.
"""

import itertools
import os
import re
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from msgspec import inspect
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detector.config.keys import alternatives, declared_keys, flatten, to_dict, unknown_key
from detector.config.layers import Layers
from detector.config.presets import PresetNames
from detector.errors import UserError
from detector.portable.migration import migrated_run_config
from detector.runtime.paths import shipped_folder


@dataclass(frozen=True)
class Job:
    layers: Layers
    preset_names: PresetNames
    swept: list[str]  # the overrides that tell it from the sweep's other jobs


class Composer:
    def __init__(self, schema: type, command: str, config_dir: Path | None, config_name: str | None) -> None:
        if config_dir and not config_dir.is_dir():
            raise UserError(f"--config-dir: {config_dir} is not a folder.")
        self.schema, self.name = schema, config_name or command
        self.folders = [folder.absolute() for folder in (config_dir, shipped_folder("configs")) if folder]
        # Hydra looks for the file to start from in the first folder only.
        self.folders.sort(key=lambda folder: not (folder / f"{self.name.removesuffix('.yaml')}.yaml").is_file())
        self.hints = declared_keys(schema)
        self.uses_user_config = bool(config_name) or self.folders[0] != shipped_folder("configs")

    def jobs(self, arguments: Sequence[str], sweep: bool) -> list[Job]:
        options = [self._overrides(argument, sweep) for argument in arguments]
        swept = [i for i, choices in enumerate(options) if len(choices) > 1]
        return [
            Job(self._compose(overrides), self._preset_names(overrides), [overrides[i].lstrip("+") for i in swept])
            for overrides in itertools.product(*options)
        ]

    def choices(self, group: str) -> list[str]:
        return sorted({path.stem for folder in self.folders for path in (folder / group).glob("*.yaml")})

    def _overrides(self, argument: str, sweep: bool) -> list[str]:
        """Rewrite one argument in Hydra's grammar, once for each value that it sweeps."""
        name, equals, value = argument.partition("=")
        key = _key_of(argument)
        choices = self.choices(key) if re.fullmatch(r"[\w/]+", key) else []
        if not choices and key not in self.hints:
            raise (
                unknown_key(key, self.hints)
                if equals
                else UserError(f"Arguments look like key=value, not '{argument}'.")
            )
        if name.startswith("~"):
            return [argument]
        if not equals:
            raise UserError(f"'{key}' needs a value, as in {key}=VALUE.")
        if _is_path_or_class_list(key, value):
            return [f"{key}={part}" for part in (re.split(r"(?<=[]}]),(?=[\[{])", value) if sweep else [value])]
        is_text = not choices and any(isinstance(kind, inspect.StrType) for kind in alternatives(self.hints[key]))
        if is_text and not re.fullmatch(r"""(['"]).*\1""", value):
            values = [_quoted(part) for part in (value.split(",") if sweep else [value])]
        else:
            with _short_errors(f"Cannot read '{argument}'"):
                override = OverridesParser.create().parse_override(f"{key}={value}")
                values = list(override.sweep_string_iterator()) if override.is_sweep_override() else [value]
            if len(values) != 1 and not sweep:
                raise UserError(f"'{argument}' has several values. Add --multirun to sweep, or write a list as [a,b].")
        if not choices:
            return [f"++{key}={value}" for value in values]
        if unknown := [value for value in values if value not in (*choices, "null")]:
            raise UserError(f"There is no {key} '{unknown[0]}'. Choose from {', '.join(choices)}.")
        # Hydra has no null for a group, but an empty list of experiments means the same.
        return ["experiment=[]" if (key, value) == ("experiment", "null") else f"{name}={value}" for value in values]

    def _preset_names(self, overrides: Sequence[str]) -> PresetNames:
        names: dict[str, str | None] = {}
        for override in overrides:
            if _key_of(override) not in self.hints:
                value = override.partition("=")[2]
                names[_key_of(override)] = None if override.startswith("~") or value == "[]" else value
        return names

    def _compose(self, overrides: Sequence[str]) -> Layers:
        search_path = [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]" for folder in self.folders[1:]]
        name_lists = [override for override in overrides if _is_path_or_class_list(*override.partition("=")[::2])]
        for_hydra = [*search_path, *(override for override in overrides if override not in name_lists)]
        with _short_errors("Cannot compose the config"):
            with hydra.initialize_config_dir(str(self.folders[0]), version_base=None):
                composed = hydra.compose(self.name, for_hydra)
                in_files = self._keys_in_own_files(for_hydra)
            values = typing.cast(dict[str, Any], OmegaConf.to_container(composed))
            if "format_version" in values:  # a run's own config.yaml
                values = migrated_run_config(values, self.folders[0] / self.name)
            for key, _, value in (override.partition("=") for override in name_lists):
                group, _, name = key.rpartition(".")
                (values.setdefault(group, {}) if group else values)[name] = _parse_names(value)
            # Interpolations may name keys that have their default value.
            keys = flatten(_interpolated(values, OmegaConf.merge(to_dict(self.schema()), values)))
        on_line = set(map(_key_of, overrides))
        return Layers(
            presets={key: value for key, value in keys.items() if key not in on_line | in_files},
            files={key: value for key, value in keys.items() if key in in_files - on_line},
            user={key: value for key, value in keys.items() if key in on_line},
        )

    def _keys_in_own_files(self, overrides: list[str]) -> set[str]:
        """Return the keys that are written in those of the composed files which are not shipped."""
        loader = GlobalHydra.instance().config_loader()
        keys: set[str] = set()
        for entry in loader.compute_defaults_list(self.name, overrides, RunMode.RUN).defaults:
            name = f"{(entry.config_path or '').removesuffix('.yaml')}.yaml"
            folder = next((folder for folder in self.folders if (folder / name).is_file()), None)
            if folder and folder != shipped_folder("configs"):
                written = yaml.safe_load((folder / name).read_bytes()) or {}
                keys.update(flatten(written, f"{entry.package}." if entry.package else ""))
        return keys


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _is_path_or_class_list(key: str, value: str) -> bool:
    """Tell a list or mapping of paths or class names, which may hold characters that Hydra's grammar rejects."""
    in_brackets = re.fullmatch(r"\[.*]|\{.*}", value) and not os.path.exists(value)  # noqa: PTH110
    return bool(in_brackets) and key in ("checkpoint", "data.train", "data.val", "data.classes", "data.rename")


def _parse_names(value: str) -> Any:
    """Parse as YAML in which every name stays text. Hydra's {old:new} has no space, so YAML reads it as one key."""
    names = yaml.load(value, yaml.BaseLoader)
    if isinstance(names, dict):
        return dict((old, new) if new else old.rpartition(":")[::2] for old, new in names.items())
    return names


def _interpolated(values: dict[str, Any], full: Any) -> dict[str, Any]:
    """Replace each ${key} by its value in the `full` config."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        if value == "???" or _only_looks_interpolated(value):
            result[key] = value
        elif isinstance(value, dict) and isinstance(full[key], DictConfig):
            result[key] = _interpolated(value, full[key])
        else:
            item = full[key]
            result[key] = OmegaConf.to_container(item, resolve=True) if OmegaConf.is_config(item) else item
    return result


def _quoted(text: str) -> str:
    """Quote a path for Hydra, whose grammar lacks many of its letters and might take it for a number."""
    if text in ("null", ""):
        return "null"
    if _only_looks_interpolated(text):
        text = text.replace("${", "\\${")
    return QuotedString(text, Quote.single).with_quotes()


def _only_looks_interpolated(value: object) -> bool:
    return isinstance(value, str) and "${" in value and os.path.exists(value)  # noqa: PTH110


@contextmanager
def _short_errors(title: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, TypeError) as error:
        lines = [
            line for line in f"{error}\n{error.__cause__ or ''}".splitlines() if line.strip() and "https://" not in line
        ]
        raise UserError(f"{title}: " + "\n".join(lines[:3])) from error
