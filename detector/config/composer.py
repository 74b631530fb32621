"""Turning what the user asked for, on the command line or in Python, into layers of keys.

Hydra works out which YAML files make up a config, and in which order. Its public `compose` would need the one global
Hydra, which the caller's own program may hold, so this builds the repository of files itself.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import GroupDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detector.config.command_keys import COMMAND_KEYS, is_for_others, refuse_idle_keys, require_used
from detector.config.keys import Config, declared_keys, flatten
from detector.config.layers import Keys, Layers, Resolved, overlay, resolve
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.portable.migration import migrated_run_config
from detector.runtime.paths import shipped_folder


@dataclass(frozen=True)
class Composer:
    schema: type
    config_dir: Path | None = None  # the user's own files, which go before the shipped ones
    config_name: str | None = None  # the file to start from, instead of the command's

    def __post_init__(self) -> None:
        if self.config_dir and not self.config_dir.is_dir():
            raise UserError(f"--config-dir: {self.config_dir} is not a folder.")

    def choices(self, group: str) -> list[str]:
        """Return the presets that `group=` can name. There are none if it is no group."""
        folders = [shipped_folder("configs")] if group in COMMAND_KEYS[self.schema].presets else []
        folders += [self.config_dir] if self.config_dir and group not in declared_keys(self.schema) else []
        return sorted({path.stem for folder in folders for path in (folder / group).glob("*.yaml")})

    def layers(self, keywords: Mapping[str, Any]) -> Layers:
        """Read nested or dotted keys, which name a preset as `model="tiny"` or `model={"preset": "tiny"}`."""
        typed, names = {}, {}
        for key, value in flatten(keywords).items():
            group = key.removesuffix(".preset")
            if not isinstance(value, str | Path | None) or not (choices := self.choices(group.lstrip("+"))):
                typed[key] = value
            elif value in choices or (value is None and group == "experiment"):
                names[group] = value
            elif value is not None:
                hint = {"data": " Your own set goes in data.train.", "model": " A file goes in weights."}.get(group, "")
                raise UserError(f"There is no {group} '{value}'. Choose from {', '.join(choices)}.{hint}")
        require_used(self.schema, typed)
        if not (names or self.config_dir or self.config_name):
            return Layers(user=typed, typed=frozenset(typed))
        with short_errors("Cannot compose the config"):
            return self._read_files(names, typed)

    def _read_files(self, names: Mapping[str, Any], typed: Keys) -> Layers:
        repository, start = self._repository(), self.config_name or COMMAND_KEYS[self.schema].name
        # Hydra has no null for a group, but an empty list of experiments means the same.
        choices = [f"{group}='{name}'" if name else f"{group}=[]" for group, name in names.items()]
        overrides = OverridesParser.create().parse_overrides(choices)
        entries = create_defaults_list(repository, start, overrides, prepend_hydra=False, skip_missing=False).defaults
        files: list[Any] = [repository.load_config(entry.config_path or "") for entry in entries]
        # The presets that are here only because a shipped experiment picks them, like "model/tiny".
        picks = [pick for file in files if file.provider == "shipped" for pick in file.defaults_list]
        picked = {f"{pick.group}/{pick.value}".lstrip("/") for pick in picks if isinstance(pick, GroupDefault)}
        picked -= {f"{group}/{name}" for group, name in names.items()}

        recipe: dict[str, Any] = {}
        presets: dict[str, Any] = {}
        user: dict[str, Any] = {}
        recipe_name = None
        for entry, file in zip(entries, files):
            values: Any = OmegaConf.to_container(file.config)
            if entry.primary and (self.config_name or file.provider == "user"):
                recipe_name = values.get("recipe") or f"{start.removesuffix('.yaml')}.yaml"
            if "format_version" in values:  # a run's config.yaml
                values = migrated_run_config(values, Path(self.config_dir or "", start))
            keys = flatten(values, f"{entry.package}." if entry.package else "")
            keys = {key: value for key, value in keys.items() if not is_for_others(self.schema, key)}
            if file.provider == "user":
                user = overlay(user, keys)
                continue
            # Among files, Hydra's order holds.
            user, presets = ({key: one[key] for key in one if key not in keys} for one in (user, presets))
            is_recipe = str(entry.config_path).startswith("experiment/") or entry.config_path in picked
            (recipe if is_recipe else presets).update(keys)
        for group in names.keys() & {"experiment", "+experiment"}:
            recipe_name = names[group] or "none"
        return Layers(recipe, presets, {}, overlay(user, typed), frozenset(typed), recipe_name=recipe_name)

    def _repository(self) -> ConfigRepository:
        Plugins.instance()  # registers the reader of file://
        search_path = ConfigSearchPathImpl()
        for provider, folder in (("user", self.config_dir), ("shipped", shipped_folder("configs"))):
            if folder:
                search_path.append(provider, f"file://{folder.absolute()}")
        return ConfigRepository(search_path)


def compose(schema: type[Config], keywords: Mapping[str, Any]) -> Resolved[Config]:
    """Return the config that a function's keywords ask for."""
    return checked(schema, Composer(schema).layers(keywords))


def checked(schema: type[Config], layers: Layers) -> Resolved[Config]:
    resolved = resolve(schema, layers)
    if schema is not RunConfig:  # a run's keys are judged once its weights are known
        refuse_idle_keys(resolved.config, layers.typed)
    return resolved


@contextmanager
def short_errors(title: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, TypeError) as error:
        lines = [
            line for line in f"{error}\n{error.__cause__ or ''}".splitlines() if line.strip() and "https://" not in line
        ]
        raise UserError(f"{title}: " + "\n".join(lines[:3])) from error
