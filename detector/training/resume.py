"""What a run starts from: nothing, a stored run, or a model that the caller has built."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detector.config.keys import flatten, to_dict
from detector.config.layers import Keys, Layers, Resolved, model_layer, resolve
from detector.config.model import DETECTION_KEYS, ModelConfig
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.training.checkpoints import LAST, holds_run, quoted, read_run
from detector.weights.checkpoint import Checkpoint
from detector.weights.pretrained import with_local_weights

CUSTOM_WEIGHTS = "custom"  # `weights` in the config of a run whose model the caller has built
# Another value would make the stored optimiser or the place in the data mean something else.
_FIXED_KEYS = ("seed", "train.batch_size", "train.optimizer")
_FREE_MODEL_KEYS = (*DETECTION_KEYS, "recompute")
_RUN_LENGTH_KEYS = ("train.epochs", "train.steps")


@dataclass(frozen=True)
class Start:
    resolved: Resolved[RunConfig]  # a new run's still lacks the layers of the weights and of autofit
    origin: Path = Path()  # the folder of the run that is resumed
    checkpoint: Checkpoint | None = None  # its last.pt, unless it was stopped before the first
    in_place: bool = False  # it goes on in the folder that it comes from


def find_start(layers: Layers) -> Start:
    """Resolve the config, over the stored run's if one is resumed."""
    resolved = resolve(RunConfig, layers)
    origin, output = _run_to_resume(resolved.config), resolved.config.output
    if origin is None:
        return Start(resolved)
    stored, checkpoint = read_run(origin)
    resolved = resolved.with_layers(stored=flatten(to_dict(stored)), recipe={}, recipe_note="the stored run's")
    resolved = resolved.with_layers(presets=_presets_on_resuming(layers.presets, stored))
    _refuse_changes(stored, resolved.config, origin)
    in_place = not output or Path(output).expanduser().resolve() == origin.resolve()
    return Start(resolved, origin, checkpoint, in_place)


def preview_config(layers: Layers) -> Resolved[RunConfig]:
    """Resolve the config as a run does, as far as that needs no download and no data."""
    start = find_start(layers)
    return start.resolved if start.checkpoint else with_local_weights(start.resolved)


def with_custom_model(layers: Layers, model: ModelConfig) -> Layers:
    """Put a built model's config in the place of the presets' model, weights and autofit."""
    for key in layers.user:
        if key == "weights" or (key.startswith("model.") and key.removeprefix("model.") not in DETECTION_KEYS):
            raise UserError(f"{key} cannot change a model that is already built. Set it in detector.build.")
    own = model_layer(model) | {"weights": CUSTOM_WEIGHTS, "autofit": False}
    return replace(layers, presets={**layers.presets, **own})


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """Make the paths absolute, so that the stored config holds from any working directory."""
    paths: dict[str, Any] = {}
    for key in ["root"] if config.data.root else ["train", "val", "images", "val_images"]:
        if value := getattr(config.data, key):
            paths[key] = _absolute(value) if isinstance(value, str) else tuple(map(_absolute, value))
    if config.weights and config.weights != CUSTOM_WEIGHTS and Path(config.weights).is_file():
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


def _presets_on_resuming(presets: Keys, stored: RunConfig) -> Keys:
    """Return the presets without the keys that would undo the run's choices, since a queued job names them again."""
    is_fitted_recipe = presets.get("autofit") and stored.autofit
    if is_fitted_recipe and presets.get("model.backbone", stored.model.backbone) == stored.model.backbone:
        return {}  # autofit has changed some of them, and so may a newer release
    return {key: value for key, value in presets.items() if not (stored.train.minutes and key in _RUN_LENGTH_KEYS)}


def _refuse_changes(stored: RunConfig, config: RunConfig, folder: Path) -> None:
    before, after = flatten(to_dict(stored)), flatten(to_dict(config))
    fixed = [key for key in before if key.startswith("model.") and key.removeprefix("model.") not in _FREE_MODEL_KEYS]
    changes = [
        f"  {key} was {before[key]}, not {after[key]}" for key in [*fixed, *_FIXED_KEYS] if before[key] != after[key]
    ]
    if changes:
        advice = f"Leave these keys out, or start a new run from its weights with weights={quoted(folder / LAST)}."
        raise UserError("\n".join([f"resume: the run in {folder} was set up differently.", *changes[:5], advice]))
