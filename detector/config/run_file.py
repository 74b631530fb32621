"""A run's config.yaml: every key as the run began, with the format's version and the name of the recipe."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from detector.config.keys import from_dict, to_dict
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.portable.migration import FORMAT_VERSION, migrated_run_config

CONFIG = "config.yaml"


class RunFile(NamedTuple):
    config: RunConfig
    recipe: str  # empty if the run did not record its name

    def stored_keys(self) -> dict[str, Any]:
        """Leave out `output` and `resume`, so that the folder can move and the config can start a new run."""
        return {key: value for key, value in to_dict(self.config).items() if key not in ("output", "resume")}

    def text(self) -> str:
        values = {"format_version": FORMAT_VERSION, "recipe": self.recipe, **self.stored_keys()}
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def has_run_file(folder: Path) -> bool:
    return "format_version" in _values(folder)


def read_run_file(folder: Path) -> RunFile:
    values = _values(folder)
    try:
        config = from_dict(RunConfig, migrated_run_config(values, folder / CONFIG))
    except UserError as error:
        raise UserError(f"{folder / CONFIG} is not a run's valid config: {error}") from error
    return RunFile(config, str(values.get("recipe", "")))


def _values(folder: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load((folder / CONFIG).read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        return {}
