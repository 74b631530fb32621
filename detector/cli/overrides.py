"""From a command line to the keys that it sets, through Hydra.

Defaults live in the config dataclasses and the YAML files hold only choices. What Hydra composes is therefore
exactly what the user chose, which is what a resumed run or a checkpoint's own values have to give way to.
"""

import itertools
import os
import re
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from msgspec import inspect
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detector.config.keys import alternatives, declared_keys, to_dict, unknown_key
from detector.config.presets import require_all_set
from detector.errors import UserError
from detector.runtime.files import require_known_format
from detector.runtime.paths import shipped_folder


class Composer:
    def __init__(self, schema: type, command: str, config_dir: Path | None, config_name: str | None) -> None:
        if config_dir and not config_dir.is_dir():
            raise UserError(f"--config-dir: {config_dir} is not a folder.")
        self.schema, self.name = schema, config_name or command
        self.folders = [folder.absolute() for folder in (config_dir, shipped_folder("configs")) if folder]
        # Hydra looks for the file to start from in the first folder only.
        self.folders.sort(key=lambda folder: not (folder / f"{self.name.removesuffix('.yaml')}.yaml").is_file())
        self.hints = declared_keys(schema)

    def jobs(self, arguments: Sequence[str], sweep: bool) -> list[tuple[dict[str, Any], list[str]]]:
        """For each job its nested keys, and the swept overrides that tell it from the others."""
        options = [self._overrides(argument, sweep) for argument in arguments]
        swept = [i for i, choices in enumerate(options) if len(choices) > 1]
        return [(self._compose(job), [job[i].lstrip("+") for i in swept]) for job in itertools.product(*options)]

    def choices(self, group: str) -> list[str]:
        return sorted({path.stem for folder in self.folders for path in (folder / group).glob("*.yaml")})

    def _overrides(self, argument: str, sweep: bool) -> list[str]:
        """One argument in Hydra's grammar: once, or once for each value that it sweeps."""
        name, equals, value = argument.partition("=")
        key = name.lstrip("+~")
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
        if _lists_names(key, value):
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
        return [f"{name}={value}" for value in values]

    def _compose(self, overrides: Sequence[str]) -> dict[str, Any]:
        others = [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]" for folder in self.folders[1:]]
        own = [override for override in overrides if _lists_names(*override.partition("=")[::2])]
        overrides = [override for override in overrides if override not in own]
        with _short_errors("Cannot compose the config"):
            with hydra.initialize_config_dir(str(self.folders[0]), version_base=None):
                composed = hydra.compose(self.name, [*others, *overrides])
            chosen = typing.cast(dict[str, Any], OmegaConf.to_container(composed))
            if "format_version" in chosen:  # a run's own config.yaml
                require_known_format(chosen.pop("format_version"), self.folders[0] / self.name)
            for key, _, value in (override.partition("=") for override in own):
                chosen.setdefault("data", {})[key.removeprefix("data.")] = _parse_names(value)
            require_all_set(chosen)
            # Interpolations may name keys that have their default value.
            return _resolved(chosen, OmegaConf.merge(to_dict(self.schema()), chosen))


def _lists_names(key: str, value: str) -> bool:
    """Whether this is a list or mapping of paths or class names. They hold letters that Hydra's grammar does not."""
    in_brackets = re.fullmatch(r"\[.*]|\{.*}", value) and not os.path.exists(value)  # noqa: PTH110
    return bool(in_brackets) and key in ("data.train", "data.classes", "data.rename")


def _parse_names(value: str) -> Any:
    """As YAML in which every name stays text. Hydra's {old:new}, without the space, is a key with no value there."""
    names = yaml.load(value, yaml.BaseLoader)
    if isinstance(names, dict):
        return dict((old, new) if new else old.rpartition(":")[::2] for old, new in names.items())
    return names


def _resolved(chosen: dict[str, Any], full: Any) -> dict[str, Any]:
    resolved: dict[str, Any] = {}
    for key, value in chosen.items():
        if isinstance(value, dict) and isinstance(full[key], DictConfig):
            resolved[key] = _resolved(value, full[key])
        elif _only_looks_interpolated(value):
            resolved[key] = value
        else:
            item = full[key]
            resolved[key] = OmegaConf.to_container(item, resolve=True) if OmegaConf.is_config(item) else item
    return resolved


def _quoted(text: str) -> str:
    """Paths hold commas, brackets and letters that Hydra's grammar does not, and may look like numbers."""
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
            line for line in f"{error}\n{error.__cause__ or ''}".splitlines() if line.strip() and "http" not in line
        ]
        raise UserError(f"{title}: " + "\n".join(lines[:3])) from error
