"""What a run starts from: a recipe, a stored run, or a model that the caller has built."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detector.autofit.choices import FITTED_KEYS
from detector.config.composer import Composer, compose
from detector.config.keys import flatten, from_dict, to_dict
from detector.config.layers import Keys, Layers, Resolved, model_layer, resolve
from detector.config.model import DETECTION_KEYS, SHAPE_KEYS, ModelConfig
from detector.config.run_file import RunFile, has_run_file, read_run_file
from detector.config.training import RunConfig
from detector.datasets.annotations import Wanted
from detector.errors import UserError
from detector.training.checkpoints import LAST, holds_run, quoted, read_run
from detector.weights.checkpoint import Checkpoint, read_file, weights_file
from detector.weights.pretrained import with_local_weights

CUSTOM_WEIGHTS = "custom"  # `weights` in the config of a run whose model the caller has built
# Another value would make the stored optimiser or the place in the data mean something else.
_FIXED_KEYS = ("experiment", "seed", "train.batch_size", "train.optimizer")
_FREE_MODEL_KEYS = (*DETECTION_KEYS, "recompute")


@dataclass(frozen=True)
class Start:
    resolved: Resolved[RunConfig]  # a new run's still lacks what the weights and autofit decide
    origin: Path = Path()  # the folder of the run that is resumed
    checkpoint: Checkpoint | None = None  # its last.pt, unless it was stopped before the first
    in_place: bool = False  # it goes on in the folder that it comes from


def find_start(layers: Layers) -> Start:
    """Resolve the config with its recipe, which for a resumed run is all that it stored."""
    resolved = resolve(RunConfig, layers)
    origin, output = _run_to_resume(resolved.config), resolved.config.output
    if origin is None:
        return Start(_new_run(resolved))
    stored, checkpoint = read_run(origin)
    name = str((checkpoint.training or {}).get("recipe", "")) if checkpoint else read_run_file(origin).recipe
    # A queued job names its presets again, which must not undo what autofit chose.
    presets = {key: value for key, value in layers.presets.items() if not (stored.autofit and key in FITTED_KEYS)}
    resolved = resolved.with_layers(presets=presets, recipe_name=name, recipe_reason="as stored")
    resolved = resolved.inheriting(flatten(to_dict(stored)))
    asked = layers.recipe_name if name and layers.recipe_name in Composer(RunConfig).choices("experiment") else name
    _refuse_changes(RunFile(stored, name), RunFile(resolved.config, asked or ""), origin)
    in_place = not output or Path(output).expanduser().resolve() == origin.resolve()
    return Start(resolved, origin, checkpoint, in_place)


def preview_config(layers: Layers) -> Resolved[RunConfig]:
    """Resolve the config as a run does, as far as that needs no download and no data."""
    start = find_start(layers)
    return start.resolved if start.checkpoint else with_local_weights(start.resolved)


def with_custom_model(layers: Layers, model: ModelConfig) -> Layers:
    """Put a built model's config in the place of the presets' model, weights and autofit."""
    for key, value in layers.user.items():
        is_layers = key.startswith("model.") and key.removeprefix("model.") not in DETECTION_KEYS
        if is_layers or key == "weights" or (key == "autofit" and value):
            raise UserError(f"{key} cannot change a model that is already built. Set it in detector.build.")
    own = model_layer(model) | {"weights": CUSTOM_WEIGHTS, "autofit": False}
    return replace(layers, presets={**layers.presets, **own}, recipe_name=layers.recipe_name or "none")


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """Make the paths absolute, so that the stored config holds from any working directory."""
    paths: dict[str, Any] = {}
    for key in ["root"] if config.data.root else ["train", "val", "images", "val_images"]:
        if value := getattr(config.data, key):
            paths[key] = _absolute(value) if isinstance(value, str) else tuple(map(_absolute, value))
    if config.weights and config.weights != CUSTOM_WEIGHTS and weights_file(Path(config.weights)).is_file():
        config = replace(config, weights=_absolute(config.weights))
    return replace(config, data=replace(config.data, **paths))


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _run_to_resume(config: RunConfig) -> Path | None:
    if config.resume != "auto":
        return Path(config.resume).expanduser() if config.resume else None
    if not config.output:
        raise UserError("resume=auto looks for a run in output, so set output=FOLDER too.")
    output = Path(config.output).expanduser()
    return output if holds_run(output) else None


def _new_run(resolved: Resolved[RunConfig]) -> Resolved[RunConfig]:
    """Unless a recipe is named, add the one that the weights were trained with, or else the default."""
    path = weights_file(Path(resolved.config.weights or ""))
    checkpoint = read_file(path) if resolved.config.weights and path.is_file() else None
    if not isinstance(checkpoint, Checkpoint):
        # With another value of these, the default recipe's pretrained weights would not be used or would not fit.
        return _with_default_recipe(resolved, ["weights", *(f"model.{key}" for key in SHAPE_KEYS)])
    # The heads say what to read of the data, which happens before the weights bring their other keys.
    resolved = resolved.inheriting(model_layer(Wanted.by(checkpoint.config)._asdict()))
    if resolved.layers.recipe_name or not (run := run_of(checkpoint, path)):
        return _with_default_recipe(resolved, [])
    origin = path.parent.resolve().name if has_run_file(path.parent) else path.name
    return resolved.with_layers(recipe=_recipe_of(run.config), recipe_name=run.recipe, recipe_reason=f"as in {origin}")


def _with_default_recipe(resolved: Resolved[RunConfig], deciding: list[str]) -> Resolved[RunConfig]:
    """Add the device's recipe, unless the user named a recipe or a model, or changed one of the `deciding` keys."""
    config, layers = resolved.config, resolved.layers
    if layers.recipe_name:
        return resolved
    has_gpu = config.device != "cpu" and (config.device != "auto" or torch.cuda.is_available())
    name, reason = ("finetune", "the default") if has_gpu else ("quick", "the default without a GPU")
    default = compose(RunConfig, {"experiment": name})
    values = flatten(to_dict(default.config))
    causes = ["model"] * any(key.startswith("model.") for key in layers.presets)
    causes += [key for key in deciding if layers.user.get(key, "auto") not in ("auto", values[key])]
    if causes:
        return resolved.with_layers(
            recipe_name="none", recipe_reason=f"since {causes[0]}= is set. experiment={name} adds the default"
        )
    return resolved.with_layers(recipe=default.layers.recipe, recipe_name=name, recipe_reason=reason)


def run_of(checkpoint: Checkpoint, path: Path) -> RunFile | None:
    """Return the config of the run that the file is from. A last.pt holds it, and other files lie beside it."""
    if has_run_file(path.parent):
        return read_run_file(path.parent)
    state = checkpoint.training
    return (
        RunFile(from_dict(RunConfig, state.get("config"), "config."), str(state.get("recipe", ""))) if state else None
    )


def _recipe_of(run: RunConfig) -> Keys:
    """Return how a run trained, without its data or where it ran and reported. Its weights hold the `model.*` keys."""
    keys = flatten(to_dict(run))
    del keys["train.loggers"]
    return {key: keys[key] for key in keys if key.startswith(("train.", "augment.")) or key in ("autofit", "precision")}


def _refuse_changes(stored: RunFile, asked: RunFile, folder: Path) -> None:
    before, after = (flatten(to_dict(run.config)) | {"experiment": run.recipe} for run in (stored, asked))
    fixed = [key for key in before if key.startswith("model.") and key.removeprefix("model.") not in _FREE_MODEL_KEYS]
    changes = [
        f"  {key} was {before[key]}, not {after[key]}" for key in [*fixed, *_FIXED_KEYS] if before[key] != after[key]
    ]
    if changes:
        advice = f"Leave these keys out, or start a new run from its weights with weights={quoted(folder / LAST)}."
        raise UserError("\n".join([f"resume: the run in {folder} was set up differently.", *changes[:5], advice]))
