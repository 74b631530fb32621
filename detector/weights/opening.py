"""From what `checkpoint=` names, a file or a caller's own model, to a detector."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from detector.config.keys import from_dict, to_dict
from detector.config.model import DETECTION_KEYS, ModelConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.weights import torchvision_import
from detector.weights.checkpoint import Checkpoint, read_file, weights_file


def open_detector(source: nn.Module | str | os.PathLike[str] | None, keys: Mapping[str, Any]) -> tuple[FasterRCNN, str]:
    """The detector with the `model.*` keys laid over its own, and the precision that it was trained in."""
    if source is None:
        raise UserError("checkpoint is not set. Name a run's folder or a file, like checkpoint=outputs/RUN.")
    if isinstance(source, nn.Module):
        return _with_keys(unwrapped(source), keys), "fp32"
    path = weights_file(Path(source))
    content = read_file(path)
    if not isinstance(content, Checkpoint):
        if not torchvision_import.is_torchvision_detector(content):
            raise UserError(f"{path} holds bare weights, not a whole detector. Start training from it with weights=.")
        content = torchvision_import.from_state_dict(content, path)
    model = content.to_model(path, keys)
    if broken := [name for name, tensor in model.state_dict().items() if not tensor.isfinite().all()]:
        raise UserError(
            f"{path} holds NaN or infinite weights, first in {broken[0]}.\n"
            "Its training diverged, or the file is damaged. Use an earlier checkpoint."
        )
    return model, content.precision


def unwrapped(model: nn.Module) -> FasterRCNN:
    """The detector inside DistributedDataParallel, torch.compile and the like."""
    for module in model.modules() if isinstance(model, nn.Module) else []:
        if isinstance(module, FasterRCNN):
            return module
    raise UserError(f"A {type(model).__name__} is not our detector. detector.from_torchvision converts torchvision's.")


def _with_keys(model: FasterRCNN, keys: Mapping[str, Any]) -> FasterRCNN:
    """A copy that shares the model's layers."""
    twin = copy.copy(model)
    twin.config = from_dict(ModelConfig, to_dict(model.config) | dict(keys), "model.")
    for key in keys:
        if key not in DETECTION_KEYS:
            raise UserError(f"model.{key} is part of the layers. Set it in detector.load or detector.build.")
    return twin
