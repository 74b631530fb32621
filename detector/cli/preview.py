"""`--cfg`: the config that a command would run with, from the code that the command itself uses."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from detector.config.inference import EvalConfig, InferenceConfig
from detector.config.keys import to_dict
from detector.config.layers import Resolved
from detector.config.training import RunConfig
from detector.runtime.addresses import without_secrets


def config_as_yaml(resolved: Resolved[Any]) -> str:
    """Write the config. This reads stored runs and checkpoints, but no data, and downloads nothing."""
    config = resolved.config
    notes: list[str] = []
    if isinstance(config, RunConfig):
        config, notes = _preview_run(resolved)
    elif isinstance(getattr(config, "checkpoint", None), str):
        config, notes = _preview_checkpoint(resolved)
    if isinstance(source := getattr(config, "source", None), str) and without_secrets(source) != source:
        config, notes = replace(config, source=without_secrets(source)), [*notes, "source is shown up to its host."]
    comments = "".join(f"# {' '.join(note.splitlines())}\n" for note in notes)
    return comments + yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True)


def _preview_run(resolved: Resolved[RunConfig]) -> tuple[RunConfig, list[str]]:
    from detector.training.resume import find_start
    from detector.weights.pretrained import needs_download, with_local_weights

    start = find_start(resolved.layers)
    resolved = start.resolved if start.checkpoint else with_local_weights(start.resolved)
    config, is_new = resolved.config, not start.checkpoint
    notes = [f"Recipe: {resolved.layers.recipe_note}"]
    if is_new and needs_download(config):
        notes.append("The weights were not read. They add their norms, contrast, and RoIAlign's conventions.")
    if is_new and config.autofit:
        notes.append("The data was not read. check-data shows what autofit changes.")
    return config, notes


def _preview_checkpoint(resolved: Resolved[Any]) -> tuple[Any, list[str]]:
    from detector.inference.predictor import open_model
    from detector.inference.run_data import with_run_data

    if not Path(resolved.config.checkpoint).expanduser().exists():
        return resolved.config, ["The checkpoint was not found. Its model.* keys replace those that you do not set."]
    on_cpu = InferenceConfig(device="cpu")
    model, _ = open_model(resolved.config.checkpoint, resolved.given_model_keys(), on_cpu)
    if isinstance(resolved.config, EvalConfig):
        resolved, _ = with_run_data(resolved)
    return replace(resolved.config, model=model.config), []
