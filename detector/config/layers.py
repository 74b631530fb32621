"""Resolving a command's config from named layers of keys."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Generic

from detector.config.keys import Config, declared_keys, flatten, from_dict, nest, to_dict, unknown_key
from detector.config.model import ModelConfig
from detector.errors import UserError

Keys = Mapping[str, Any]  # dotted, like {"train.lr": 0.01}

# These values mean "choose for me". The stored run, the starting weights or the device then decide.
_AUTOMATIC = {
    "weights": "auto",
    "precision": "auto",
    "model.norm": None,
    "model.head_norm": None,
    "model.frozen_stages": None,
    "model.contrast": None,
}


@dataclass(frozen=True)
class Layers:
    """Where keys come from. Each layer wins over those listed before it, and all win over the defaults."""

    device: Keys = field(default_factory=dict)  # only for keys that are left to it
    weights: Keys = field(default_factory=dict)  # what the starting weights were trained with
    stored: Keys = field(default_factory=dict)  # of a resumed run, or of a checkpoint and its run
    recipe: Keys = field(default_factory=dict)  # the default recipe, where it applies
    presets: Keys = field(default_factory=dict)  # the shipped presets that the user named
    autofit: Keys = field(default_factory=dict)  # chosen from the data
    files: Keys = field(default_factory=dict)  # the user's own YAML files
    user: Keys = field(default_factory=dict)  # the command line, or a function's keywords

    recipe_note: str = "none"  # for the log: the experiment that applies, or why none does

    def in_order(self) -> list[Keys]:
        return [self.weights, self.stored, self.recipe, self.presets, self.autofit, self.files, self.user]

    @property
    def given(self) -> dict[str, Any]:
        """The keys that the user set, directly or by naming a preset or a file."""
        return {**self.presets, **self.files, **self.user}


@dataclass(frozen=True)
class Resolved(Generic[Config]):
    """A typed config, and the layers that it came from."""

    config: Config
    layers: Layers

    def with_layers(self, **layers: Any) -> "Resolved[Config]":
        """Add layers that are known only later, such as autofit's."""
        return resolve(type(self.config), replace(self.layers, **layers))

    def given_model_keys(self) -> dict[str, Any]:
        """Return the checked values of the `model.*` keys that the user set, by their names within the group."""
        given = [key for key in self.layers.given if key.startswith("model.")]
        return {key.removeprefix("model."): attrgetter(key)(self.config) for key in given}


def resolve(schema: type[Config], layers: Layers) -> Resolved[Config]:
    """Merge the layers into the dataclass `schema`. An unknown key or a wrong value raises a UserError."""
    known = declared_keys(schema)
    keys: dict[str, Any] = {}
    for layer in _without_overruled_cascade(layers).in_order():
        _require_known(layer, known)
        keys |= _override_run_length(layer, keys)
        # Steps override minutes, so that a saved config reproduces its run. A resumed run keeps its time budget.
        if layer.get("train.steps") and layer is not layers.stored:
            keys["train.minutes"] = None
    for layer in (layers.stored, layers.weights, layers.device):
        keys |= {key: layer[key] for key, value in _AUTOMATIC.items() if key in layer and keys.get(key) == value}
    for key, value in keys.items():
        if isinstance(value, str) and value == "???":  # a preset's mark for what the user has to give
            raise UserError(f"{key} is not set. Add {key}=VALUE.")
    return Resolved(from_dict(schema, nest(keys)), layers)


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
    return resolve(_ModelAlone, Layers(stored=model_layer(stored), user=model_layer(keys))).config.model


def _without_overruled_cascade(layers: Layers) -> Layers:
    """Drop a preset's cascade if the weights have their own, or if the user sets IoUs that a cascade would ignore."""
    sets_ious = {"model.roi_negative_iou", "model.roi_positive_iou"} & {*layers.files, *layers.user}
    if not sets_ious and not layers.weights.get("model.cascade_ious"):
        return layers
    recipe, presets = (
        {key: value for key, value in layer.items() if key != "model.cascade_ious"}
        for layer in (layers.recipe, layers.presets)
    )
    return replace(layers, recipe=recipe, presets=presets)


def _override_run_length(layer: Keys, lower: Keys) -> dict[str, Any]:
    """Return the layer's keys. If it sets the epochs, they also clear the steps and minutes of the `lower` layers."""
    keys = dict(layer)
    if "train.epochs" in layer:
        keys = {"train.steps": None, "train.min_steps": 0, "train.minutes": None, "train.earlier_plans": ()} | keys
    if layer.get("train.steps") not in (None, lower.get("train.steps")):
        keys.setdefault("train.earlier_plans", ())
    return keys


def _require_known(layer: Keys, known: Collection[str]) -> None:
    for key, value in layer.items():
        if key in known:
            continue
        if any(name.startswith(f"{key}.") for name in known):
            raise UserError(f"{key} must be a group of keys, not {value!r}.")
        raise unknown_key(key, known)
