"""The shipped presets and the default recipe, as layers of keys.

Python's keywords are read here without Hydra, which is one global object that the caller's own program may hold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from detector.config.keys import flatten, from_dict, nest, to_dict
from detector.config.layers import Layers
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.runtime.paths import shipped_folder

TRAINING_GROUPS = ("experiment", "model", "data")
DEFAULT_RECIPE = "finetune"
# With another value than the default recipe's, its pretrained weights would not be used or would not fit.
_ARCHITECTURE_KEYS = (
    "weights",
    "model.backbone",
    "model.stem_channels",
    "model.version",
    "model.fpn_channels",
    "model.head_channels",
    "model.roi_size",
)

PresetNames = Mapping[str, str | None]  # by group, like {"model": "tiny"}


def keyword_layers(keywords: Mapping[str, Any], groups: Sequence[str]) -> tuple[Layers, PresetNames]:
    """Read nested or dotted keywords, which name a preset as `model="tiny"` or `model={"preset": "tiny"}`."""
    user = flatten(keywords)
    names = {}
    for group in groups:
        if group in user and isinstance(user[group], str | None):
            names[group] = user.pop(group)
        if f"{group}.preset" in user:
            names[group] = user.pop(f"{group}.preset")
    return Layers(presets=_preset_keys(names), user=user), names


def with_recipe(layers: Layers, names: PresetNames) -> Layers:
    """Add the default recipe, unless the user chose an experiment, a model preset, weights or an architecture."""
    if "experiment" in names:
        return replace(layers, recipe_note=names["experiment"] or "none")
    recipe = flatten(default_recipe())
    recipe_values = flatten(to_dict(from_dict(RunConfig, nest(recipe))))
    given = layers.given
    changed = [key for key in _ARCHITECTURE_KEYS if key in given and given[key] != recipe_values[key]]
    if names.get("model") or changed:
        cause = "model" if names.get("model") else changed[0]
        return replace(layers, recipe_note=f"none, since {cause}= is set. experiment={DEFAULT_RECIPE} adds the default")
    return replace(layers, recipe=recipe, recipe_note=f"{DEFAULT_RECIPE} (the default)")


def default_recipe() -> dict[str, Any]:
    """Return the default recipe's keys, nested."""
    return nest(_preset_keys({"experiment": DEFAULT_RECIPE}))


def read_preset(group: str, name: str) -> dict[str, Any]:
    files = {path.stem: path for path in (shipped_folder("configs") / group).glob("*.yaml")}
    if name not in files:
        hint = ' Your own set goes in data={"train": PATH}.' if group == "data" else ""
        raise UserError(f"There is no {group} '{name}'. Choose from {', '.join(sorted(files))}.{hint}")
    return yaml.safe_load(files[name].read_bytes())


def _preset_keys(names: PresetNames) -> dict[str, Any]:
    """Compose the presets as Hydra does: an experiment's own keys go over those of the model and the data."""
    named = {group: name for group, name in names.items() if name}
    experiment_keys, presets = _read_experiment(named.pop("experiment")) if "experiment" in named else ({}, {})
    keys: dict[str, Any] = {}
    for group, name in (presets | named).items():
        keys |= flatten(read_preset(group, name), f"{group}.")
    return keys | experiment_keys


def _read_experiment(name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return an experiment's keys, and the presets that it picks in the other groups."""
    keys = read_preset("experiment", name)
    inherited: dict[str, Any] = {}
    presets: dict[str, str] = {}
    for entry in keys.pop("defaults", []):
        if isinstance(entry, dict):
            presets |= {group.removeprefix("override /"): preset for group, preset in entry.items()}
        elif entry != "_self_":
            inherited, presets = _read_experiment(entry)
    return inherited | flatten(keys), presets
