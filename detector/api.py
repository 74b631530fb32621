"""The three ways to get a detector in Python."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime.paths import shipped_folder
from detector.weights import torchvision_import
from detector.weights.checkpoint import Checkpoint, load_weights, read_file
from detector.weights.pretrained import initial_model


def build(
    name: str, classes: Sequence[str], weights: str | os.PathLike[str] | None = None, **overrides: Any
) -> FasterRCNN:
    """A detector in training mode. `name`, `weights` and `overrides` are as `model=`, `weights=` and `model.*`."""
    presets = {path.stem: path for path in (shipped_folder("configs") / "model").glob("*.yaml")}
    if name not in presets:
        raise UserError(f"There is no model '{name}'. Choose from {', '.join(sorted(presets))}.")
    chosen = {**yaml.safe_load(presets[name].read_text()), **overrides}
    source = None if weights is None else os.fspath(weights)
    return initial_model(chosen, _checked_classes(classes), source, logging.getLogger("detector").warning)


def load(path: str | os.PathLike[str], **overrides: Any) -> FasterRCNN:
    """A stored detector in eval mode and fp32, on the CPU. `overrides` are `model.*` keys, such as `min_size`."""
    return read_detector(Path(path)).to_model(path, overrides)


def from_torchvision(model: nn.Module, classes: Sequence[str] | None = None) -> FasterRCNN:
    """A copy of torchvision's `FasterRCNN` that computes the same, with its device, dtype and mode."""
    checkpoint = torchvision_import.from_model(model, None if classes is None else _checked_classes(classes))
    example = next(model.parameters())
    ours = FasterRCNN(checkpoint.config, checkpoint.classes).to(example.device, example.dtype)
    load_weights(ours, checkpoint.weights, "the torchvision model")
    return ours.train(model.training)


def read_detector(path: Path) -> Checkpoint:
    """A checkpoint, a safetensors export or the state dict of torchvision's Faster R-CNN."""
    content = read_file(path.expanduser())
    if isinstance(content, Checkpoint):
        return content
    if not torchvision_import.is_torchvision_detector(content):
        raise UserError(f"{path} holds bare weights, not a whole detector. Start training from it with weights=.")
    return torchvision_import.from_state_dict(content, path.expanduser())


def _checked_classes(classes: Sequence[str]) -> list[str]:
    names = list(classes) if not isinstance(classes, str | int) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(f"classes must be a list of names, without the background, not {classes!r}.")
    return [str(name) for name in names]
