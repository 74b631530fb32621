"""Running a detector over images: the one loop behind `predict`, `stream`, `eval` and training's validation."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from detector.config.inference import InferenceConfig
from detector.config.layers import Resolved
from detector.errors import UserError, advice_on_memory
from detector.inference.onnx_detector import Detector, OnnxDetector
from detector.inference.sources.inputs import Input
from detector.inference.tiled import detect_in_tiles
from detector.loading.decoding import DecodedImage
from detector.model.faster_rcnn import FasterRCNN
from detector.model.preprocess import require_unit_range
from detector.portable.detections import PER_OBJECT_FIELDS, Detections
from detector.portable.masks import Masks
from detector.portable.tiles import Tiling
from detector.runtime.devices import autocast, require_precision, scoring_precision, select_device
from detector.runtime.log import log
from detector.weights.opening import open_detector

CAP_ADVICE = "Raise model.max_detections, and for crowded images model.test_proposals and model.test_candidates."


class Prediction(NamedTuple):
    input: Input
    detections: Detections  # in the pixels of the image at its full size


@dataclass(frozen=True)
class Predictor:
    model: Detector
    device: torch.device
    precision: str
    free_memory: Callable[[], bool] = lambda: False  # called when memory runs out; returns whether it freed any

    @staticmethod
    def open(resolved: Resolved[Any], custom_model: nn.Module | None = None) -> "Predictor":
        """Open `checkpoint` on the config's device, or take the caller's own model where it is."""
        config: InferenceConfig = resolved.config
        model, run_precision = open_model(
            config.checkpoint if custom_model is None else custom_model, resolved.given_model_keys()
        )
        if isinstance(model, OnnxDetector):
            if config.device not in ("auto", "cpu") or config.precision not in (None, "fp32"):
                raise UserError(
                    f"{config.checkpoint} runs on the CPU in its own precision. Leave out device= and precision=."
                )
            return Predictor(model, torch.device("cpu"), "fp32")
        device = next(model.parameters()).device
        if custom_model is None:
            device = select_device(config.device)
            model.to(device)
        elif config.device not in ("auto", device.type, str(device)):
            raise UserError(f"device={config.device}, but the model is on {device}. Move it with model.to().")
        precision = config.precision or scoring_precision(device, run_precision)
        require_precision(device, precision)
        return Predictor(model, device, precision)

    def stream(self, source: Iterable[Sequence[Input]], skip_too_large: bool = False) -> Iterator[Prediction]:
        """Detect in each batch of the source as it comes. `skip_too_large` skips those that do not fit in memory."""
        for inputs in source:
            images = [one.image for one in inputs]
            found = self._detect_or_skip(images, inputs[0].path) if skip_too_large else self(images)
            yield from map(Prediction, inputs, found)

    def __call__(self, images: Sequence[DecodedImage]) -> list[Detections]:
        """Detect in one batch."""
        try:
            return self._detect(images)
        except torch.OutOfMemoryError:
            if not self.free_memory():
                raise
        return self._detect(images)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the model as for inference: in eval mode, without gradients and in this precision."""
        assert isinstance(self.model, nn.Module)
        with torch.no_grad(), _eval_mode(self.model), autocast(self.device, self.precision):
            yield

    def _detect(self, images: Sequence[DecodedImage]) -> list[Detections]:
        if isinstance(self.model, OnnxDetector):
            return list(map(self.model.detect_decoded, images))
        pixels = [image.pixels for image in images]
        with self.running():
            if tiling := Tiling.of(self.model.config):
                require_unit_range(pixels, self.model.config)
                found = [detect_in_tiles(self.model, image, tiling, self.device) for image in pixels]
            elif self.model.config.masks:
                return _detect_with_masks(self.model, images)
            else:
                found = [_from_result(result) for result in self.model(pixels)]
        return [detections.scaled(image.reduction) for detections, image in zip(found, images)]

    def _detect_or_skip(self, images: Sequence[DecodedImage], path: Path | None) -> list[Detections]:
        try:
            with advice_on_memory("model.test_proposals"):
                return self(images)
        except UserError as error:
            log.info(f"Skipped: {path}: {error}")
            return []


def open_model(source: nn.Module | str | None, keys: Mapping[str, Any]) -> tuple[Detector, str]:
    """Like `open_detector`, but an ONNX export serves too."""
    if isinstance(source, str) and source.endswith(".onnx"):
        return OnnxDetector(Path(source).expanduser(), keys), "fp32"
    return open_detector(source, keys)


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and afterwards give each module back the mode that it had."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _detect_with_masks(model: FasterRCNN, images: Sequence[DecodedImage]) -> list[Detections]:
    """Detect without a dense mask for each object, unless a subclass's own `forward` cannot leave those out."""
    options = {"pasted": False} if "pasted" in inspect.signature(model.forward).parameters else {}
    found = []
    for result, image in zip(model([image.pixels for image in images], **options), images):
        masks = result.pop("masks").cpu().numpy()
        detections = _from_result(result)
        if options:
            full_size = detections.scaled(image.reduction)
            found.append(full_size.with_masks(masks, image.original_size, model.config.aligned_masks))
        else:
            found.append(replace(detections, masks=Masks.from_dense(masks[:, 0] > 0.5)).scaled(image.reduction))
    return found


def _from_result(result: Mapping[str, Tensor]) -> Detections:
    """Convert one image's dict, as the model's `forward` returns it."""
    on_cpu = tree_map_only(Tensor, Tensor.cpu, dict(result))
    columns = {name: on_cpu.pop(name).numpy() for name in PER_OBJECT_FIELDS}
    return Detections(**columns, extra=on_cpu)
