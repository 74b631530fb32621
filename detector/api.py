"""The Python interface. docs/python.md shows it in use."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from detector.config.composer import compose
from detector.config.inference import EvalConfig, ExportConfig, StreamConfig
from detector.config.keys import Config
from detector.config.layers import Resolved
from detector.config.training import RunConfig
from detector.deploy import export as deploy
from detector.errors import UserError
from detector.inference import evaluate as evaluation
from detector.inference.predictor import Prediction, Predictor
from detector.inference.sources.inputs import inputs_of, one_image
from detector.inference.sources.live import LiveSource
from detector.inference.tracking import TRACKS, Tracking
from detector.loading.decoding import to_picture
from detector.model.faster_rcnn import FasterRCNN
from detector.portable.counting import with_best_threshold
from detector.portable.images import read_options
from detector.reports.data_check import run_check
from detector.reports.pictures import draw_boxes
from detector.reports.shape_pictures import shapes_of
from detector.runtime import ranks
from detector.runtime.log import log
from detector.training import run as training
from detector.training.resume import preview_config
from detector.weights import torchvision_import
from detector.weights.checkpoint import Checkpoint, load_weights
from detector.weights.opening import load_into, open_detector, unwrapped
from detector.weights.pretrained import initial_model

PathLike = str | os.PathLike[str]


def train(*, on_evaluation: Callable[[dict[str, Any]], object] | None = None, **keys: Any) -> training.Run:
    """Train a detector. Takes the keys of `detector train`, as in `train(experiment="lite", data={"train": path})`.

    `model` may also be a detector that you have built, which is then trained in place.
    `on_evaluation` is called on rank 0 with each evaluation's metrics, once they and the checkpoints are saved.
    """
    model = _pop_model(keys, "model")
    custom_model = None if model is None else unwrapped(model)
    return training.train(compose(RunConfig, keys).layers, custom_model=custom_model, on_evaluation=on_evaluation)


def check_data(**keys: Any) -> dict[str, Any]:
    """Check a dataset with the keys of `detector check-data`, write its report, and return what check.json holds."""
    content, text = run_check(preview_config(compose(RunConfig, keys).layers))
    log.info(text)
    return content


def evaluate(**keys: Any) -> dict[str, Any]:
    """Score a detector or a results file, with the keys of `detector eval`. `checkpoint` may also be a model.

    A list of checkpoints or models is compared, and the result is what comparison.json holds.
    """
    several = keys.pop("checkpoint") if isinstance(keys.get("checkpoint"), list | tuple) else None
    model, resolved = _resolve_with_model(EvalConfig, keys)
    with ranks.joined():
        return evaluation.evaluate(resolved, several or model)


def export(**keys: Any) -> Path:
    """Write a detector for deployment, with the keys of `detector export`. `checkpoint` may also be a model."""
    model, resolved = _resolve_with_model(ExportConfig, keys)
    return deploy.export_checkpoint(resolved, model)


def predict(
    model: nn.Module | PathLike,
    images: Any,
    *,
    device: str = "auto",
    precision: str | None = None,
    frame_step: int = 1,
    batch_size: int | None = None,
    provider: str | None = None,
    data: Mapping[str, Any] | None = None,
    track: bool = False,
    line: Sequence[float] | None = None,
    **keys: Any,
) -> list[dict[str, Any]]:
    """Return for each image its `boxes`, `scores` and `labels` on the CPU, their `names`, and a file's `path`.

    `images` is a file, a folder, a glob, a PIL image, an array [H, W, C], a tensor [C, H, W], or several of these.
    A video gives a result for every `frame_step`-th frame, with its `frame` from 0 and its `time` in seconds.
    `data` may hold `rename` and `classes`, which merge and select the model's classes. `labels` stay the model's own.
    `keys` are `model.*` keys. A model runs on the device that it is on, and is left as it was.
    `track=True` adds `track_ids`. `line=[x1, y1, x2, y2]` also adds `crossings`, which maps ids to directions.
    """
    if live := LiveSource.of(images):
        raise UserError(f"{live.shown} may never end, and nor would a list of its results. Use detector.stream.")
    keys |= {"track": track, "line": line}
    options: dict[str, Any] = {"frame_step": frame_step, "batch_size": batch_size, "provider": provider, "data": data}
    return list(stream(model, images, device=device, precision=precision, **options, **keys))


def stream(
    model: nn.Module | PathLike,
    images: Any,
    *,
    device: str = "auto",
    precision: str | None = None,
    frame_step: int = 1,
    batch_size: int | None = None,
    provider: str | None = None,
    data: Mapping[str, Any] | None = None,
    track: bool = False,
    line: Sequence[float] | None = None,
    **keys: Any,
) -> Iterator[dict[str, Any]]:
    """Yield `predict`'s results one at a time. It reads no further ahead than a batch, and keeps no image.

    `images` may also be a camera's number or a stream's address. Its results have their frame as `image`.
    """
    live = LiveSource.of(images)
    batch_size = 1 if live and batch_size is None else batch_size
    all_keys: dict[str, Any] = {"checkpoint": model, "device": device, "precision": precision, "model": keys}
    all_keys |= {"frame_step": frame_step, "batch_size": batch_size, "provider": provider, "data": data or {}}
    custom_model, resolved = _resolve_with_model(StreamConfig, all_keys | {"track": track, "line": line})
    predictor = Predictor.open(resolved, custom_model)  # now, so that a mistake raises before the caller's loop
    config = resolved.config
    options = read_options(predictor.model.config, config.data.exif)
    inputs = live.inputs(options, config.frame_step) if live else inputs_of(images, options, config.frame_step)
    predictions = predictor.stream(predictor.batches(inputs))
    if config.is_tracking:
        predictions = Tracking(predictor, config.line).follow(predictions)
    return (_as_result(one, predictor.classes, config, bool(live)) for one in predictions)


def draw(image: Any, result: Mapping[str, Any], classes: Sequence[str]) -> Image.Image:
    """Draw on a copy of the image the boxes and shapes of `result`: one of `predict`'s, or a training target.

    `image` may be a video's path. It is then decoded from its start up to the result's `frame`.
    """
    if not isinstance(result, Mapping):
        raise UserError(f"result must be one image's dict, such as results[0], not a {type(result).__name__}.")
    pixels = one_image(image, result.get("frame", 0))
    shapes = shapes_of(result, (pixels.shape[1], pixels.shape[2])) | {"track_ids": result.get("track_ids")}
    return draw_boxes(pixels, result["boxes"], result["labels"], classes, result.get("scores"), shapes)


def build(name: str, classes: Sequence[str], weights: PathLike | None = None, **overrides: Any) -> FasterRCNN:
    """Build a detector in training mode. `name`, `weights` and `overrides` are `model=`, `weights=` and `model.*`.

    `backbone` may also be a module of your own, with the attributes `channels` and `strides`.
    """
    source = None if weights is None else os.fspath(weights)
    overrides = with_best_threshold(overrides, None)
    model = initial_model(name, overrides, _checked_classes(classes), source)
    model.given_keys = frozenset(overrides)
    return model


def load(path: PathLike, *, model: nn.Module | None = None, **overrides: Any) -> FasterRCNN:
    """Open a stored detector, or a run's best, in eval mode and fp32 on the CPU. `overrides` are `model.*` keys.

    A file holds no code. If its model had layers of your own, build that again and pass it as `model` to be filled.
    """
    return open_detector(path, overrides)[0] if model is None else load_into(model, path, overrides)


def save(model: nn.Module, path: PathLike) -> Path:
    """Store a detector for `load` and `checkpoint=`: as safetensors if the path ends so, or else as a `.pt` file."""
    checkpoint, file = Checkpoint.of(unwrapped(model)), Path(path).expanduser()
    if file.suffix in (".onnx", ".pt2"):
        raise UserError(f"{file}: graphs are written by detector.export(checkpoint=model, format='{file.suffix[1:]}').")
    if type(unwrapped(model)) is FasterRCNN and not unwrapped(model).has_own_parts:
        checkpoint.to_model("this model, whose layers were changed,")  # raises if `load` could not open the file
    checkpoint.save(file)
    return file


def from_torchvision(model: nn.Module, classes: Sequence[str] | None = None) -> FasterRCNN:
    """Return a copy of torchvision's `FasterRCNN` that computes the same, with its device, dtype and mode."""
    checkpoint = torchvision_import.from_model(model, None if classes is None else _checked_classes(classes))
    example = next(model.parameters())
    ours = FasterRCNN(checkpoint.config, checkpoint.classes).to(example.device, example.dtype)
    load_weights(ours, checkpoint.weights, "the torchvision model")
    return ours.train(model.training)


def _as_result(prediction: Prediction, classes: Sequence[str], config: StreamConfig, is_live: bool) -> dict[str, Any]:
    source, found = prediction
    columns = {
        name: torch.from_numpy(one) if isinstance(one, np.ndarray) else one for name, one in found.columns().items()
    }
    origin = {"image": to_picture(source.image.pixels)} if is_live else {"path": source.path} if source.path else {}
    place = {"frame": source.frame.number, "time": source.frame.time} if source.frame else {}
    names = [classes[label - 1] for label in found.labels.tolist()]
    of_image = dict(found.of_image)
    tracks = of_image.pop(TRACKS, None)
    crossings = {"crossings": tracks.crossings if tracks else {}} if config.line else {}
    return {**columns, "names": names, **of_image, **crossings, **origin, **place}


def _pop_model(keys: dict[str, Any], key: str) -> nn.Module | None:
    """Take `key` out of the keys if its value is a model."""
    return keys.pop(key) if isinstance(keys.get(key), nn.Module) else None


def _resolve_with_model(schema: type[Config], keys: dict[str, Any]) -> tuple[nn.Module | None, Resolved[Config]]:
    """Resolve the keys, and return `checkpoint` apart if it is a model."""
    model = _pop_model(keys, "checkpoint")
    return model, compose(schema, keys)


def _checked_classes(classes: Sequence[str]) -> list[str]:
    names = list(classes) if not isinstance(classes, str | int) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(f"classes must be a list of names, without the background, not {classes!r}.")
    return [str(name) for name in names]
