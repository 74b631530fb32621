"""Running a detector over images: the one loop behind `predict`, `stream`, `eval` and training's validation."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from detector.batch import round_up
from detector.config.inference import InferenceConfig, StreamConfig
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.errors import UserError, is_out_of_memory
from detector.inference.class_choice import ClassChoice, renaming
from detector.inference.count_notes import CountNotes
from detector.inference.onnx_detector import Detector, OnnxDetector
from detector.inference.run_data import run_data
from detector.inference.sources.inputs import Input, as_bytes
from detector.model.preprocess import require_unit_range
from detector.portable.counting import counted, counted_score, with_binding_caps
from detector.portable.detecting import detect
from detector.portable.detections import Detections
from detector.portable.masks import Masks
from detector.portable.pixels import resized_size
from detector.runtime.devices import autocast, require_precision, scoring_precision, select_device
from detector.weights.opening import open_detector

_GPU_BATCH = 4  # as in validation; it is modest, and has not been tuned on a card
_CAP_GROWTH = 4
_HIGHEST_CAPS = {"max_detections": 10_000, "test_proposals": 10_000, "test_candidates": 30_000}


class Prediction(NamedTuple):
    input: Input
    detections: Detections  # in the pixels of the image at its full size


@dataclass
class Predictor:
    model: Detector
    device: torch.device
    precision: str
    free_memory: Callable[[], bool] = lambda: False  # called when memory runs out; returns whether it freed any
    batch_size: int = 1
    counted_score: float = np.inf  # caps are raised for the detections from here up. Scoring keeps its caps
    choice: ClassChoice | None = None

    @staticmethod
    def open(resolved: Resolved[Any], custom_model: nn.Module | None = None) -> "Predictor":
        """Open `checkpoint` on the config's device, or take the caller's own model where it is."""
        config: InferenceConfig = resolved.config
        keys = resolved.given_model_keys()
        model, run_precision = open_model(config.checkpoint if custom_model is None else custom_model, keys, config)
        if isinstance(model, OnnxDetector):
            predictor = Predictor(model, torch.device("cpu"), "fp32")
        else:
            device = next(model.parameters()).device
            if custom_model is None:
                device = select_device(config.device)
                model.to(device)
            elif config.device not in ("auto", device.type, str(device)):
                raise UserError(f"device={config.device}, but the model is on {device}. Move it with model.to().")
            predictor = Predictor(model, device, config.precision or scoring_precision(device, run_precision))
            require_precision(device, predictor.precision)
        if isinstance(config, StreamConfig):
            chosen = getattr(config, "draw_threshold", None)
            if chosen is None and "score_threshold" in model.given_keys:
                chosen = model.config.score_threshold
            predictor.counted_score = counted_score(chosen, model.best_threshold, model.config)
            predictor.batch_size = config.batch_size or (_GPU_BATCH if predictor.device.type == "cuda" else 1)
            data = config.data
            # A config file that also served to train holds the renaming that the model has learnt.
            if data.rename and "data.rename" not in resolved.layers.typed:
                data = (
                    replace(data, rename=None) if renaming(data) == renaming(run_data(config.checkpoint)[0]) else data
                )
            predictor.choice = ClassChoice(model.classes, data) if data.rename or data.classes else None
        return predictor

    @property
    def classes(self) -> list[str]:
        """The names of the labels from 1 up."""
        return self.choice.renamed if self.choice else self.model.classes

    def renumbered(self, found: Detections) -> Detections:
        """Return them with labels that count the chosen classes alone, as files and scores do."""
        return found.with_columns(labels=self.choice.labels[found.labels - 1]) if self.choice else found

    def batches(self, inputs: Iterable[Input]) -> Iterator[list[Input]]:
        """Group consecutive images of one padded shape, so that no image's result depends on its neighbours."""
        batch: list[Input] = []
        try:
            for one in inputs:
                if batch and self._padded_shape(one) != self._padded_shape(batch[0]):
                    yield batch
                    batch = []
                if self.batch_size > 1 and not one.path:  # a caller may reuse its tensor for the next
                    one = one._replace(image=one.image._replace(pixels=one.image.pixels.clone()))
                batch.append(one)
                if len(batch) == self.batch_size or self.model.config.tile:  # an image's tiles are its batches
                    yield batch
                    batch = []
        except Exception:  # the images before an unreadable one still get their results
            yield from filter(None, [batch])
            raise
        yield from filter(None, [batch])

    def stream(
        self, batches: Iterable[Sequence[Input]], skip: Callable[[Input, str], None] | None = None
    ) -> Iterator[Prediction]:
        """Detect in each batch as it comes. An image that does not fit in memory goes to `skip`, or raises."""
        with closing(CountNotes(self.model)) as notes:
            for inputs in batches:
                for prediction in self._detect_within_memory(inputs, skip):
                    if self.counted_score <= 1:
                        notes.add(*prediction)
                    yield prediction

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the model as for inference: in eval mode, without gradients and in this precision."""
        assert isinstance(self.model, nn.Module)
        with torch.no_grad(), _eval_mode(self.model), autocast(self.device, self.precision):
            yield

    def _padded_shape(self, one: Input) -> list[int]:
        config, (_, height, width) = self.model.config, one.image.pixels.shape
        return [round_up(side) for side in resized_size(height, width, config.min_size, config.max_size)]

    def _detect_within_memory(
        self, inputs: Sequence[Input], skip: Callable[[Input, str], None] | None
    ) -> list[Prediction]:
        """Detect in a batch. If memory runs out, free some or take one image at a time."""
        try:
            return self._detect(inputs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if not self.free_memory() and len(inputs) == 1:
                if skip is None:
                    raise
                skip(inputs[0], "it does not fit in memory. Lower model.test_proposals, .min_size or .max_size.")
                return []
        return [result for one in inputs for result in self._detect_within_memory([one], skip)]

    def _detect(self, inputs: Sequence[Input]) -> list[Prediction]:
        config = self.model.config
        require_unit_range([one.image.pixels for one in inputs], config)
        images: list[Any] = [one.image.pixels.permute(1, 2, 0) for one in inputs]
        if config.tile or isinstance(self.model, OnnxDetector):
            images = [as_bytes(image).numpy() for image in images]
        factors = (one.image.reduction for one in inputs)
        may_pass_cap = "max_detections" not in self.model.given_keys
        found = detect(list(zip(images, factors)), self._network, config, self.counted_score, may_pass_cap)
        return list(map(Prediction, inputs, found))

    def _network(self, images: Sequence[Any], are_tiles: bool) -> list[Detections]:
        if isinstance(self.model, OnnxDetector):
            results = self.model.run(images, are_tiles, self.counted_score)  # all classes share the graph's caps
            return [self.choice.apply(one, self.model.config.nms_iou) for one in results] if self.choice else results
        config = self.model.config
        if are_tiles:  # limits that leave their size as it is
            config = replace(config, min_size=min(images[0].shape[:2]), max_size=max(images[0].shape[:2]))
        return [self._uncut(image, found, config) for image, found in zip(images, self._forward(images, config))]

    def _uncut(self, image: Any, found: Detections, config: ModelConfig) -> Detections:
        """While a cap that the user did not set binds, raise it and detect in this image again."""
        while found.caps:
            # Room for more detections is of no use without more proposals, and the reverse.
            free = [cap for cap in _HIGHEST_CAPS if cap not in self.model.given_keys]
            higher = {cap: min(_CAP_GROWTH * getattr(config, cap), _HIGHEST_CAPS[cap]) for cap in free}
            raised: dict[str, Any] = {cap: value for cap, value in higher.items() if value > getattr(config, cap)}
            if found.caps.isdisjoint(raised) or "max_detections" in found.caps - raised.keys():
                break
            config, before = replace(config, **raised), counted(found, self.counted_score).sum()
            try:
                [found] = self._forward([image], config)
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    break
                raise
            count = counted(found, self.counted_score).sum()
            found = found.select(slice(max(count, self.model.config.max_detections)))
            if count <= before:  # so the caps that were raised did not bind
                return replace(found, caps=found.caps.difference(raised))
        return found

    def _forward(self, images: Sequence[Any], config: ModelConfig) -> list[Detections]:
        """Call the model with this config, through its hooks and a subclass's own `forward`."""
        model: Any = copy.copy(self.model)
        model.config, model.reports_depths = config, self.counted_score <= 1
        if choice := self.choice:  # with room for the duplicates that merging removes
            model.config = replace(config, max_detections=config.max_detections * choice.most_merged)
            model.wanted_classes = torch.from_numpy(choice.labels > 0).to(self.device)
        # Masks stay the head's small grids, unless a subclass's `forward` can only give them at the image's size.
        options = {"pasted": False} if config.masks and "pasted" in inspect.signature(model.forward).parameters else {}
        with replace(self, model=model).running():
            results = model([torch.as_tensor(image).permute(2, 0, 1) for image in images], **options)
        found = list(map(_as_detections, results))
        if choice:
            found = [choice.apply(one, config.nms_iou).select(slice(config.max_detections)) for one in found]
        return [with_binding_caps(one, config, self.counted_score) for one in found]


def open_model(
    source: nn.Module | str | None, keys: Mapping[str, Any], config: InferenceConfig
) -> tuple[Detector, str]:
    """Like `open_detector`, but an ONNX export serves too."""
    if isinstance(source, str) and source.endswith(".onnx"):
        if config.precision not in (None, "fp32"):
            raise UserError(f"{source} runs in its own precision. Leave out precision=.")
        return OnnxDetector(Path(source).expanduser(), keys, config.device, config.provider), "fp32"
    if config.provider:
        raise UserError("provider= is for checkpoint=FILE.onnx. Use device= for a checkpoint.")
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


def _as_detections(result: Mapping[str, Any]) -> Detections:
    """Convert one image's dict, as the model's `forward` returns it. A tensor with a row for each box is a column."""
    columns: dict[str, Any] = {}
    for name, value in result.items():
        if isinstance(value, Tensor) and value.shape[:1] == result["scores"].shape:
            columns[name] = (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
    if "masks" in columns and columns["masks"].ndim == 4:
        columns["masks"] = Masks.from_dense(columns["masks"][:, 0] > 0.5)
    others = {name: value for name, value in result.items() if name not in (*columns, "list_depths")}
    on_cpu = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in others.items()}
    return replace(Detections.of(columns), of_image=on_cpu)
