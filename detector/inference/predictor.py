"""Running a detector over images."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detector.api import read_detector
from detector.config.data import DataConfig
from detector.config.inference import InferenceConfig
from detector.data.annotations import Annotations
from detector.data.loader import same_shape_groups
from detector.errors import UserError
from detector.inference.scoring import to_results
from detector.model.faster_rcnn import FasterRCNN
from detector.reports.progress import track
from detector.runtime import ranks
from detector.runtime.devices import autocast, require_precision, scoring_precision, select_device
from detector.runtime.prefetch import prefetch


def open_detector(config: InferenceConfig, overrides: Mapping[str, Any]) -> tuple[FasterRCNN, torch.device, str]:
    """The checkpoint's model on its device, and the precision to run it in."""
    if config.checkpoint is None:
        raise UserError("checkpoint is not set. Name a trained detector, like checkpoint=outputs/RUN/best.pt.")
    device, checkpoint = select_device(config.device), read_detector(Path(config.checkpoint))
    precision = config.precision or scoring_precision(device, checkpoint.precision)
    require_precision(device, precision)
    return checkpoint.to_model(config.checkpoint, overrides).to(device), device, precision


@torch.no_grad()
def detect_images(
    model: FasterRCNN, images: Sequence[Tensor], device: torch.device, precision: str
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Boxes, scores and labels for each image."""
    with autocast(device, precision):
        found = model(images)
    return [(one["boxes"].cpu().numpy(), one["scores"].cpu().numpy(), one["labels"].cpu().numpy()) for one in found]


@contextmanager
def read_groups(
    model: FasterRCNN, annotations: Annotations, data: DataConfig, device: torch.device, title: str
) -> Iterator[Iterator[tuple[list[int], list[Tensor]]]]:
    """This rank's batches, as indices and images. Over all ranks each image comes once, always in the same batch."""
    groups = same_shape_groups(annotations, model.config.min_size, model.config.max_size, data.val_batch_size)
    groups = groups[ranks.index() :: ranks.count()]
    with prefetch(partial(_read_images, annotations), groups, data.workers, pin=device.type == "cuda") as batches:
        yield zip(track(groups, title, visible=ranks.index() == 0), batches)


def detect_all(
    model: FasterRCNN, annotations: Annotations, data: DataConfig, device: torch.device, precision: str
) -> list[dict[str, Any]]:
    """COCO results in the order of the images, on rank 0. All ranks call it together."""
    found: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
    with read_groups(model, annotations, data, device, "val") as groups:
        for indices, images in groups:
            found.update(zip(indices, detect_images(model, images, device, precision)))
    found = {index: one for part in ranks.gather(found) for index, one in part.items()}
    return [row for index in sorted(found) for row in to_results(annotations, index, *found[index])]


def _read_images(annotations: Annotations, indices: list[int]) -> list[Tensor]:
    return [annotations.read_image(index) for index in indices]
