"""Resolving a config: the weights decide what the model is, the recipe how it trains, and the user's keys win."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Generic

from detector.config.keys import Config, declared_keys, flatten, from_dict, nest, to_dict, unknown_key
from detector.config.model import ModelConfig
from detector.errors import UserError

Keys = Mapping[str, Any]  # dotted, like {"train.lr": 0.01}

# These values mean "choose for me", so they yield to what is found.
_AUTOMATIC: dict[str, str | None] = {"weights": "auto", "precision": "auto"}
_AUTOMATIC |= dict.fromkeys(
    ["model.norm", "model.head_norm", "model.frozen_stages", "model.contrast", "model.channels"]
)
# Each key would go unheard beside these, so it takes their place.
_REPLACES = {
    "train.epochs": ("train.steps", "train.minutes", "train.min_steps"),
    "train.minutes": ("train.steps",),
    "train.base_lr": ("train.lr",),
    "model.roi_negative_iou": ("model.cascade_ious",),
    "model.roi_positive_iou": ("model.cascade_ious",),
}


@dataclass(frozen=True)
class Layers:
    """Where keys come from. Each of the four wins over those before it, and all win over the defaults."""

    recipe: Keys = field(default_factory=dict)  # a shipped experiment's, or those of the run that `weights` is from
    presets: Keys = field(default_factory=dict)  # a shipped model or data set that the user named
    found: Keys = field(default_factory=dict)  # in a stored run or the weights, and by autofit
    user: Keys = field(default_factory=dict)  # the user's YAML files, and over them what was typed

    typed: frozenset[str] = frozenset()  # on the command line, or as a function's keywords
    recipe_name: str | None = None  # None: the user named none. Empty: that of a run which did not record it
    recipe_reason: str = ""

    @property
    def recipe_note(self) -> str:
        return ", ".join(filter(None, [self.recipe_name, self.recipe_reason])) or "none"


@dataclass(frozen=True)
class Resolved(Generic[Config]):
    """A typed config, and the layers that it came from."""

    config: Config
    layers: Layers

    def with_layers(self, **layers: Any) -> "Resolved[Config]":
        return resolve(type(self.config), replace(self.layers, **layers))

    def inheriting(self, keys: Keys) -> "Resolved[Config]":
        """Add stored keys to those found so far. A preset that the user named is the user's word on them."""
        inherited = {key: self.layers.presets.get(key, value) for key, value in keys.items()}
        return self.with_layers(found={**inherited, **self.layers.found})

    def given_model_keys(self) -> dict[str, Any]:
        """Return the checked values of the `model.*` keys that the user set, by their names within the group."""
        given = [key for key in self.layers.user if key.startswith("model.")]
        return {key.removeprefix("model."): attrgetter(key)(self.config) for key in given}


def resolve(schema: type[Config], layers: Layers) -> Resolved[Config]:
    """Merge the layers into the dataclass `schema`. An unknown key or a wrong value raises a UserError."""
    keys, known = overlay({**layers.recipe, **layers.presets, **layers.found}, layers.user), declared_keys(schema)
    for key, automatic in _AUTOMATIC.items():
        if key in layers.found and keys[key] == automatic:
            keys[key] = layers.found[key]
    if keys.get("train.steps"):
        keys.pop("train.minutes", None)
    for key, value in keys.items():
        if key not in known:
            is_group = any(name.startswith(f"{key}.") for name in known)
            raise UserError(f"{key} must be a group of keys, not {value!r}.") if is_group else unknown_key(key, known)
        if isinstance(value, str) and value == "???":  # a preset's mark for what the user has to give
            raise UserError(f"{key} is not set. Add {key}=VALUE.")
    return Resolved(from_dict(schema, nest(keys)), layers)


def overlay(lower: Keys, higher: Keys) -> dict[str, Any]:
    replaced = {other for key, value in higher.items() if value is not None for other in _REPLACES.get(key, ())}
    return {**{key: value for key, value in lower.items() if key not in replaced}, **higher}


def model_layer(model: ModelConfig | Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's config, or some of its keys, as a layer."""
    return flatten(to_dict(model) if isinstance(model, ModelConfig) else model, "model.")


@dataclass(frozen=True)
class _ModelAlone:
    model: ModelConfig = field(default_factory=ModelConfig)


def override_model(stored: ModelConfig, keys: Mapping[str, Any]) -> ModelConfig:
    """Lay the user's `model.*` keys over a stored model's config."""
    if not keys:
        return stored
    return resolve(_ModelAlone, Layers(found=model_layer(stored), user=model_layer(keys))).config.model
