"""Opening the detector that `checkpoint=` names: a file, a run's folder or the caller's own model."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from detector.config.layers import override_model
from detector.config.model import DETECTION_KEYS
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.portable.counting import with_best_threshold
from detector.weights import torchvision_import
from detector.weights.checkpoint import Checkpoint, read_file, weights_file


def open_detector(source: nn.Module | str | os.PathLike[str] | None, keys: Mapping[str, Any]) -> tuple[FasterRCNN, str]:
    """Return the detector with the `model.*` keys laid over its own, and the precision that it was trained in."""
    if source is None:
        raise UserError("checkpoint is not set. Name a run's folder or a file, like checkpoint=outputs/RUN.")
    if isinstance(source, nn.Module):
        return _with_keys(unwrapped(source), keys), "fp32"
    path = weights_file(Path(source))
    checkpoint = _read_detector(path)
    model = checkpoint.to_model(path, with_best_threshold(keys, checkpoint.best_threshold))
    model.given_keys = frozenset(keys)
    return model, checkpoint.precision


def load_into(model: nn.Module, source: str | os.PathLike[str], keys: Mapping[str, Any]) -> FasterRCNN:
    """Give a model that the caller has built a file's weights, classes and detection keys, and return it."""
    path, model = weights_file(Path(source)), unwrapped(model)
    checkpoint = _read_detector(path)
    stored_keys = {key: getattr(checkpoint.config, key) for key in DETECTION_KEYS}
    config = _with_keys(model, stored_keys | with_best_threshold(keys, checkpoint.best_threshold)).config
    checkpoint.fill(model, path)
    model.config, model.given_keys = config, frozenset(keys)  # the file's keys have replaced those of `build`
    return model


def unwrapped(model: nn.Module) -> FasterRCNN:
    """Return the detector inside DistributedDataParallel, torch.compile and the like."""
    for module in model.modules() if isinstance(model, nn.Module) else []:
        if isinstance(module, FasterRCNN):
            return module
    raise UserError(f"A {type(model).__name__} is not our detector. detector.from_torchvision converts torchvision's.")


def _read_detector(path: Path) -> Checkpoint:
    content = read_file(path)
    if not isinstance(content, Checkpoint):
        if not torchvision_import.is_torchvision_detector(content):
            raise UserError(f"{path} holds bare weights, not a whole detector. Start training from it with weights=.")
        content = torchvision_import.from_state_dict(content, path)
    if broken := [name for name, tensor in content.weights.items() if not tensor.isfinite().all()]:
        raise UserError(
            f"{path} holds NaN or infinite weights, first in {broken[0]}.\n"
            "Its training diverged, or the file is damaged. Use an earlier checkpoint."
        )
    return content


def _with_keys(model: FasterRCNN, keys: Mapping[str, Any]) -> FasterRCNN:
    """Return a copy with these `model.*` keys that shares the model's layers."""
    twin = copy.copy(model)
    twin.config = override_model(model.config, with_best_threshold(keys, model.best_threshold))
    twin.given_keys = model.given_keys.union(keys)
    for key in keys:
        if key not in DETECTION_KEYS:
            raise UserError(f"model.{key} is part of the layers. Set it in detector.load or detector.build.")
    return twin
