"""Running a detector over images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from detector.config.data import DataConfig
from detector.config.inference import InferenceConfig
from detector.config.layers import Resolved
from detector.data.annotations import Annotations
from detector.data.images import Limits, Reduced
from detector.data.loader import same_shape_groups
from detector.data.tiles import Tiling
from detector.errors import UserError
from detector.inference.detections import Detections
from detector.inference.onnx_detector import Detector, OnnxDetector
from detector.inference.tiled import detect_in_tiles
from detector.model.inputs import require_unit_range
from detector.reports.progress import track
from detector.runtime import ranks
from detector.runtime.devices import autocast, require_precision, scoring_precision, select_device
from detector.runtime.prefetch import prefetch
from detector.weights.opening import open_detector


@dataclass(frozen=True)
class Predictor:
    model: Detector
    device: torch.device
    precision: str
    make_room: Callable[[], bool] = lambda: False  # frees memory if it can, once there is none left

    @staticmethod
    def open(resolved: Resolved[Any], own_model: nn.Module | None = None) -> "Predictor":
        """Open `checkpoint` on the config's device, or take the caller's own model where it is."""
        config: InferenceConfig = resolved.config
        model, run_precision = open_model(
            config.checkpoint if own_model is None else own_model, resolved.given_model_keys()
        )
        if isinstance(model, OnnxDetector):
            if config.device not in ("auto", "cpu") or config.precision not in (None, "fp32"):
                raise UserError(
                    f"{config.checkpoint} runs on the CPU in its own precision. Leave out device= and precision=."
                )
            return Predictor(model, torch.device("cpu"), "fp32")
        device = next(model.parameters()).device
        if own_model is None:
            device = select_device(config.device)
            model.to(device)
        elif config.device not in ("auto", device.type, str(device)):
            raise UserError(f"device={config.device}, but the model is on {device}. Move it with model.to().")
        precision = config.precision or scoring_precision(device, run_precision)
        require_precision(device, precision)
        return Predictor(model, device, precision)

    @property
    def limits(self) -> Limits | None:
        """To which the model resizes an image, so that it need not be decoded any larger."""
        config = self.model.config
        return None if config.tile else (config.min_size, config.max_size)

    def __call__(self, images: Sequence[Reduced]) -> list[dict[str, Any]]:
        """Each image's boxes, scores and labels, on the CPU."""
        try:
            return self._detect(images)
        except torch.OutOfMemoryError:
            if not self.make_room():
                raise
        return self._detect(images)

    @torch.no_grad()
    def _detect(self, images: Sequence[Reduced]) -> list[dict[str, Any]]:
        pixels = [image.pixels for image in images]
        with evaluating(self.model), autocast(self.device, self.precision):
            if tiling := Tiling.of(self.model.config):
                require_unit_range(pixels, self.model.config)
                return [detect_in_tiles(self.model, image, tiling, self.device) for image in pixels]
            found = [{key: tensor.cpu() for key, tensor in one.items()} for one in self.model(pixels)]
        return [one | {"boxes": one["boxes"] * image.factor} for one, image in zip(found, images)]

    def detect_split(self, split: Annotations, data: DataConfig) -> Detections:
        """All ranks call it together."""
        found: dict[int, dict[str, np.ndarray]] = {}
        with self.read_groups(split, data, "val") as groups:
            for indices, images in groups:
                for index, one in zip(indices, self(images)):
                    found[index] = {key: tensor.numpy() for key, tensor in one.items()}
        found = {index: one for part in ranks.gather(found) for index, one in part.items()}
        return ranks.on_first(lambda: Detections.of([found[index] for index in range(len(split))], split))

    @contextmanager
    def read_groups(
        self, split: Annotations, data: DataConfig, title: str
    ) -> Iterator[Iterator[tuple[list[int], list[Reduced]]]]:
        """This rank's batches, as indices and images. An image is in the same batch on any number of ranks."""
        config = self.model.config
        split = replace(split, contrast=config.contrast)
        groups = same_shape_groups(split, config.min_size, config.max_size, 1 if config.tile else data.val_batch_size)
        groups = groups[ranks.index() :: ranks.count()]
        with prefetch(
            partial(_read_images, split, self.limits), groups, data.workers, pin=self.device.type == "cuda"
        ) as batches:
            yield zip(track(groups, title, visible=ranks.index() == 0), batches)


def open_model(source: nn.Module | str | None, keys: Mapping[str, Any]) -> tuple[Detector, str]:
    """Like `open_detector`, but an ONNX export serves too."""
    if isinstance(source, str) and source.endswith(".onnx"):
        return OnnxDetector(Path(source).expanduser(), keys), "fp32"
    return open_detector(source, keys)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each module has the mode that it had."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _read_images(split: Annotations, limits: Limits | None, indices: list[int]) -> list[Reduced]:
    return [split.read_reduced(index, limits) for index in indices]
