"""The shipped presets under a caller's own keys, for Python. Hydra gives the same for a command line.

Hydra itself cannot serve here: it is one global object, which the caller's own program may hold.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from detector.config.keys import flatten, overlay
from detector.errors import UserError
from detector.runtime.paths import shipped_folder

TRAINING_GROUPS = ("experiment", "model", "data")


def with_presets(keys: Mapping[str, Any], groups: Sequence[str]) -> dict[str, Any]:
    """`keys`, nested or dotted, over the presets that they name as `model="tiny"` or `model={"preset": "tiny"}`."""
    own: dict[str, Any] = {}
    for key, value in keys.items():
        group, dot, name = key.partition(".")
        if key in groups and isinstance(value, str | None):
            value = {"preset": value}
        own = overlay(own, {group: {name: value} if dot else value})
    names = {}
    for group in groups:
        if isinstance(own.get(group), Mapping):
            others = dict(own.pop(group))
            names[group] = others.pop("preset", None)
            own |= {group: others} if others else {}

    experiment = names.pop("experiment", None)
    chosen, its_presets = _experiment(experiment) if experiment else ({}, {})
    for group, name in (its_presets | {group: name for group, name in names.items() if name}).items():
        chosen = overlay({group: read_preset(group, name)}, chosen)
    chosen = overlay(chosen, own)
    require_all_set(chosen)
    return chosen


def default_recipe(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What a new run takes under `chosen` if it names no experiment. Weights or a model key also say what they want."""
    return (
        {} if "weights" in chosen or chosen.get("model") else with_presets({"experiment": "finetune"}, TRAINING_GROUPS)
    )


def read_preset(group: str, name: str) -> dict[str, Any]:
    files = {path.stem: path for path in (shipped_folder("configs") / group).glob("*.yaml")}
    if name not in files:
        hint = ' Your own set goes in data={"train": PATH}.' if group == "data" else ""
        raise UserError(f"There is no {group} '{name}'. Choose from {', '.join(sorted(files))}.{hint}")
    return yaml.safe_load(files[name].read_bytes())


def require_all_set(chosen: Mapping[str, Any]) -> None:
    """A preset writes ??? for what the user has to give."""
    for key, value in flatten(chosen).items():
        if isinstance(value, str) and value == "???":
            raise UserError(f"{key} is not set. Add {key}=VALUE.")


def _experiment(name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """An experiment's keys, and the presets that it picks in the other groups."""
    keys = read_preset("experiment", name)
    inherited: dict[str, Any] = {}
    presets: dict[str, str] = {}
    for entry in keys.pop("defaults", []):
        if isinstance(entry, dict):
            presets |= {group.removeprefix("override /"): preset for group, preset in entry.items()}
        elif entry != "_self_":
            inherited, presets = _experiment(entry)
    return overlay(inherited, keys), presets
