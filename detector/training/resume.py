"""What a run starts from: the user's keys alone, or those over a stored run's."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detector.config.keys import flatten, from_dict, overlay, to_dict
from detector.config.model import DETECTION_KEYS
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.training.folder import LAST, holds_run, quoted, read_run, require_free
from detector.weights.checkpoint import Checkpoint

# Another value would make the stored optimiser or the place in the data mean something else.
_FIXED_KEYS = ("seed", "train.batch_size", "train.optimizer")
_FREE_KEYS = (*DETECTION_KEYS, "recompute")  # of the model


@dataclass(frozen=True)
class Start:
    config: RunConfig
    chosen_model: Mapping[str, Any]  # the `model.*` keys that were set
    origin: Path = Path()  # the folder of the run that is resumed
    checkpoint: Checkpoint | None = None
    in_place: bool = False  # it goes on in the folder that it comes from
    names_other_val: bool = False  # than the stored run did


def find_start(chosen: Mapping[str, Any], recipe: Mapping[str, Any]) -> Start:
    """Resolve the config. `chosen` holds only the keys that the user, or a preset that they named, has set."""
    config = from_dict(RunConfig, chosen)
    if "epochs" in chosen.get("train", {}):  # or a floor, or a stored run's steps, would win over them
        chosen = overlay(chosen, {"train": {"min_steps": 0, "steps": config.train.steps}})
    output = Path(config.output).expanduser() if config.output else None
    if config.resume == "auto":
        if output is None:
            raise UserError("resume=auto looks for a run in output, so set output=FOLDER too.")
        folder = output if holds_run(output) else None
    else:
        folder = Path(config.resume).expanduser() if config.resume else None
    in_place = folder is not None and (output is None or output.resolve() == folder.resolve())
    if output and not in_place:
        require_free(output)
    if folder is None:
        chosen = overlay(recipe, chosen)
        return Start(from_dict(RunConfig, _with_absolute_paths(chosen)), chosen.get("model", {}))

    stored, checkpoint = read_run(folder)
    model = {key: value for key, value in chosen.get("model", {}).items() if value is not None}
    values = overlay(to_dict(stored), {**chosen, "model": model, "output": str(output or folder)})
    config = from_dict(RunConfig, _with_absolute_paths(values))  # only now is a stored data.root known
    _refuse_changes(stored, config, folder)
    return Start(config, values["model"], folder, checkpoint, in_place, config.data.val != stored.data.val)


def _refuse_changes(stored: RunConfig, config: RunConfig, folder: Path) -> None:
    before, after = flatten(to_dict(stored)), flatten(to_dict(config))
    fixed = [key for key in before if key.startswith("model.") and key.removeprefix("model.") not in _FREE_KEYS]
    changes = [
        f"  {key} was {before[key]}, not {after[key]}" for key in [*fixed, *_FIXED_KEYS] if before[key] != after[key]
    ]
    if changes:
        advice = f"Leave these keys out, or start a new run from its weights with weights={quoted(folder / LAST)}."
        raise UserError("\n".join([f"resume: the run in {folder} was set up differently.", *changes[:5], advice]))


def _with_absolute_paths(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Make paths absolute, so that the stored config holds from any working directory."""
    data = dict(chosen.get("data", {}))
    for key in ["root"] if data.get("root") else ["train", "val", "images", "val_images"]:
        if isinstance(data.get(key), list | tuple):
            data[key] = [str(Path(path).expanduser().absolute()) for path in data[key]]
        elif data.get(key):
            data[key] = str(Path(data[key]).expanduser().absolute())
    values = {**chosen, "data": data}
    if values.get("weights") and Path(values["weights"]).is_file():
        values["weights"] = str(Path(values["weights"]).absolute())
    return values
