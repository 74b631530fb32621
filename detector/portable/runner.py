"""Detecting with an ONNX export: reading the image, cutting its tiles, running the graph and pasting the masks."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from .counting import cap_note, counted_score, scale_note, with_best_threshold, with_binding_caps
from .detecting import detect
from .detections import Detections
from .images import decode_array, read_options
from .onnx_file import INNER, open_export
from .pixels import as_uint8, from_array, per_band, resized_size, to_array
from .user_error import UserError

_OUTSIDE_THE_GRAPH = ("tile", "tile_overlap", "contrast")


class Detector:
    """An ONNX export in ONNX Runtime. Label k is `classes[k - 1]`.

    `threads=0` uses every core. `provider` is one of ONNX Runtime's, like "cpu", "cuda" or "tensorrt", on card `gpu`;
    by default it is CUDA's where that works. `keys` may set `tile`, `tile_overlap` and `contrast`, and raise
    `score_threshold`, also to "best".
    """

    def __init__(
        self, path: str | os.PathLike[str], threads: int = 0, provider: str | None = None, gpu: int = 0, **keys: Any
    ) -> None:
        self.path = Path(path).expanduser()
        self._session, self.header = open_export(self.path, threads, provider, gpu)
        self.classes: list[str] = self.header.get("classes", [])
        self.best_threshold: float | None = self.header.get("best_threshold")
        self.training_scale: float | None = self.header.get("training_scale")
        stored, keys = self.header["model"], with_best_threshold(keys, self.best_threshold)
        require_changeable(stored, keys, self.path)
        self.config: Any = SimpleNamespace(**(stored | keys))
        self._counted_score = counted_score(keys.get("score_threshold"), self.best_threshold, self.config)
        self._warned_of: set[str] = set()

    def __call__(self, image: Any) -> dict[str, np.ndarray]:
        """Detect in a file, a PIL image or an array [H, W, channels].

        Returns `boxes` [N, 4] as x1, y1, x2, y2 in the upright image's pixels, falling `scores` [N], `labels` [N], and
        from a model with masks the bool `masks` [N, H, W]. Other heads add `keypoints` [N, K, 3] and
        `rotated_boxes` [N, 5]: the centre, the width, the height and degrees counter-clockwise.
        """
        columns = self.detect(image).columns()
        return {name: column if isinstance(column, np.ndarray) else column.numpy() for name, column in columns.items()}

    def detect(self, image: Any) -> Detections:
        """Do the same, but leave the masks as runs of pixels, which take little memory in an image of any size."""
        options, factor, name = read_options(self.config), 1, "An image"
        if isinstance(image, str | os.PathLike):
            (pixels, factor), name = decode_array(Path(image).expanduser(), options), str(image)
        elif isinstance(image, Image.Image):
            pixels = to_array(image, options)
        elif isinstance(image, np.ndarray):
            pixels = as_uint8(from_array(image, options))
        else:
            raise UserError(f"An image is a path, a PIL image or an array, not a {type(image).__name__}.")
        network = partial(self.run, score=self._counted_score)
        [found] = detect([(pixels, factor)], network, self.config, self._counted_score, may_pass_cap=True)
        size = pixels.shape[0] * factor, pixels.shape[1] * factor
        self._warn_once("caps", cap_note(name, found, self.config, is_built_in=True) if found.caps else None)
        self._warn_once("scale", scale_note(name, size, self.config, self.training_scale))
        return found

    def run(self, images: Sequence[np.ndarray], are_tiles: bool, score: float) -> list[Detections]:
        """Run the graph on each image, uint8 [H, W, C]. Name the caps that bind on detections from `score` up."""
        return [with_binding_caps(self._run_graph(image, are_tiles), self.config, score) for image in images]

    def _run_graph(self, pixels: np.ndarray, is_tile: bool) -> Detections:
        config, session, (height, width) = self.config, self._session, pixels.shape[:2]
        size = (height, width) if is_tile else resized_size(height, width, config.min_size, config.max_size)
        if is_tile and not session.get_overridable_initializers():  # it cannot be told a size, but keeps a square's
            side = min(config.min_size, config.max_size)
            square = np.tile(as_uint8(np.clip(per_band(config.image_mean, pixels.shape[2]), 0, 1)), (side, side, 1))
            square[:height, :width] = pixels
            pixels = square
        is_batched = session.get_inputs()[0].name == "images"
        inputs = graph_input(pixels, is_batched) | {"resized_size": np.array(size, np.int64)}
        names = [output.name for output in session.get_outputs() if output.name != "counts"]
        outputs = (output[0] if is_batched else output for output in session.run(names, inputs))
        found = Detections.of({name.replace(INNER, "list_"): output for name, output in zip(names, outputs)})
        return found.select(found.scores > config.score_threshold)  # a batch's empty slots have the score 0

    def _warn_once(self, cause: str, note: str | None) -> None:
        if note and cause not in self._warned_of:
            self._warned_of.add(cause)
            warnings.warn(note.replace("set model.tile=", "set tile="), stacklevel=3)


def graph_input(pixels: np.ndarray, is_batched: bool) -> dict[str, np.ndarray]:
    """Return an image [H, W, C] under the name and in the shape that the graph takes."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    return {"images": planes[None]} if is_batched else {"image": planes}


def require_changeable(stored: Mapping[str, Any], keys: Mapping[str, Any], path: Path) -> None:
    """Raise unless the file, whose `model.*` keys are `stored`, can run with these values."""
    for key, value in keys.items():
        if key not in stored:
            raise UserError(
                f"There is no key {key}. These can be set: {', '.join(_OUTSIDE_THE_GRAPH)}, score_threshold."
            )
        if key == "score_threshold" and not isinstance(value, Real):
            raise UserError(f"score_threshold must be a number or best, not {value!r}.")
        is_raised_threshold = key == "score_threshold" and value > stored[key]
        is_the_same = value == stored[key] or (key, value, stored[key]) == ("channels", 3, None)
        if not (key in _OUTSIDE_THE_GRAPH or is_the_same or is_raised_threshold):
            raise UserError(f"model.{key}={stored[key]} is built into {path}. Export it again with the new value.")
    if keys.get("tile") is not None and not (isinstance(keys["tile"], int) and keys["tile"] >= 32):
        raise UserError(f"tile must be a whole number from 32 up, not {keys['tile']!r}.")
    if not 0 <= keys.get("tile_overlap", 0) <= 0.9:
        raise UserError(f"tile_overlap must be from 0 to 0.9, not {keys['tile_overlap']!r}.")
    if keys.get("contrast") not in (None, "stretch", "fixed"):
        raise UserError(f"contrast must be stretch or fixed, not {keys['contrast']!r}.")
