"""Detecting with an ONNX export: reading the image, cutting its tiles, running the graph and pasting the masks."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from .detections import Detections
from .errors import UserError
from .header import require_known_format
from .images import decode_array, read_options
from .masks import Size
from .pixels import array_to_rgb, resize_bilinear, to_array
from .tile_merging import TileResult, merge_tiles
from .tiles import Tile, Tiling

_HEADER_KEYS = ("format_version", "model", "classes", "category_ids", "precision", "best_threshold", "training_scale")
# What the files of earlier releases mean by the keys that they lack.
_OLD_DEFAULTS = {"tile": None, "tile_overlap": 0.25, "contrast": None, "agnostic_nms": False, "masks": False}
_OUTSIDE_THE_GRAPH = ("tile", "tile_overlap", "contrast")
# A serialised ModelProto that holds only the graph input `resized_size`, int64 [2]. Protobuf merges messages that
# follow each other, so behind a file it turns the constant of that name into an input, without the onnx package.
_RESIZED_SIZE_INPUT = b":\x1cZ\x1a\n\x0cresized_size\x12\n\n\x08\x08\x07\x12\x04\n\x02\x08\x02"
_BRIGHTEST_FLOAT = 4  # sharpening takes a float image somewhat past 1, and one in 0..255 goes far past


class Detector:
    """An ONNX export in ONNX Runtime on the CPU. Label k is `classes[k - 1]`.

    `threads=0` uses every core. `keys` may set `tile`, `tile_overlap` and `contrast`, and raise `score_threshold`.
    """

    def __init__(self, path: str | os.PathLike[str], threads: int = 0, **keys: Any) -> None:
        self.path = Path(path).expanduser()
        self._session, self.header = _open_export(self.path, threads)
        self.classes: list[str] = self.header.get("classes", [])
        stored = _OLD_DEFAULTS | self.header.get("model", {})
        require_changeable(stored, keys, self.path)
        self.config: Any = SimpleNamespace(**(stored | keys))
        self._is_batched = self._session.get_inputs()[0].name == "images"
        self._heeds_size = any(one.name == "resized_size" for one in self._session.get_overridable_initializers())

    def __call__(self, image: Any) -> dict[str, np.ndarray]:
        """Detect in a file, a PIL image or an RGB array [H, W, 3].

        Returns `boxes` [N, 4] as x1, y1, x2, y2 in the upright image's pixels, falling `scores` [N], `labels` [N], and
        from a model with masks the bool `masks` [N, H, W].
        """
        found = self.detect(image)
        return found.columns() | ({} if found.masks is None else {"masks": found.masks.numpy()})

    def detect(self, image: Any) -> Detections:
        """Do the same, but leave the masks as runs of pixels, which take little memory in an image of any size."""
        options = read_options(self.config)
        if isinstance(image, str | os.PathLike):
            return self.detect_pixels(*decode_array(Path(image).expanduser(), options))
        if isinstance(image, Image.Image):
            return self.detect_pixels(to_array(image, options))
        if isinstance(image, np.ndarray):
            return self.detect_pixels(_as_uint8(array_to_rgb(image, options)))
        raise UserError(f"An image is a path, a PIL image or an array, not a {type(image).__name__}.")

    def detect_pixels(self, pixels: np.ndarray, reduction: int = 1) -> Detections:
        """Detect in uint8 [H, W, 3]. The result is for an image whose sides are `reduction` times as long."""
        config, (height, width) = self.config, pixels.shape[:2]
        if tiling := Tiling.of(config):
            tiles = [tile for level in tiling.levels(height, width) for tile in level]
            results = (self._detect_in_tile(tile, cut_tile(pixels, tile), tiling.resized_side) for tile in tiles)
            return merge_tiles(results, tiling, (height, width), config).scaled(reduction)
        found, grids = self._run(pixels, _resized_size(height, width, config.min_size, config.max_size))
        found, full_size = found.scaled(reduction), (height * reduction, width * reduction)
        return found if grids is None else found.with_masks(grids, full_size, config.aligned_masks)

    def _detect_in_tile(self, tile: Tile, pixels: np.ndarray, side: int) -> TileResult:
        if not self._heeds_size:  # the file of an earlier release would resize anything but a square
            mean_colour = _as_uint8(np.array(self.config.image_mean).clip(0, 1))
            square = np.tile(mean_colour, (side, side, 1))
            square[: tile.size[0], : tile.size[1]] = pixels
            pixels = square
        return TileResult(tile, *self._run(pixels, tile.size))

    def _run(self, pixels: np.ndarray, resized_size: Size) -> tuple[Detections, np.ndarray | None]:
        """Run the graph. Return the detections above the threshold, and their masks' grids if there are any."""
        inputs = graph_input(pixels, self._is_batched) | {"resized_size": np.array(resized_size, np.int64)}
        names = ["boxes", "scores", "labels", "masks"] if self.config.masks else ["boxes", "scores", "labels"]
        outputs = self._session.run(names, inputs)
        if self._is_batched:  # its empty slots have the score 0
            outputs = [output[0] for output in outputs]
        keep = outputs[1] > self.config.score_threshold
        boxes, scores, labels, *grids = (output[keep] for output in outputs)
        return Detections(boxes, scores, labels), grids[0] if grids else None


def cut_tile(pixels: np.ndarray, tile: Tile) -> np.ndarray:
    """Return the resized tile of an image [H, W, 3]."""
    x1, y1, x2, y2 = tile.window
    return resize_bilinear(pixels[y1:y2, x1:x2], *tile.size, tile.antialias)


def graph_input(pixels: np.ndarray, is_batched: bool) -> dict[str, np.ndarray]:
    """Return an image [H, W, 3] under the name and in the shape that the graph takes."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    return {"images": planes[None]} if is_batched else {"image": planes}


def require_changeable(stored: Mapping[str, Any], keys: Mapping[str, Any], path: Path) -> None:
    """Raise unless the file, whose `model.*` keys are `stored`, can run with these values."""
    for key, value in keys.items():
        if key not in stored:
            raise UserError(
                f"There is no key {key}. These can be set: {', '.join(_OUTSIDE_THE_GRAPH)}, score_threshold."
            )
        is_raised_threshold = key == "score_threshold" and value > stored[key]
        if not (key in _OUTSIDE_THE_GRAPH or value == stored[key] or is_raised_threshold):
            raise UserError(f"model.{key}={stored[key]} is built into {path}. Export it again with the new value.")
    if keys.get("tile") is not None and not (isinstance(keys["tile"], int) and keys["tile"] >= 32):
        raise UserError(f"tile must be a whole number from 32 up, not {keys['tile']!r}.")
    if not 0 <= keys.get("tile_overlap", 0) <= 0.9:
        raise UserError(f"tile_overlap must be from 0 to 0.9, not {keys['tile_overlap']!r}.")
    if keys.get("contrast") not in (None, "stretch", "fixed"):
        raise UserError(f"contrast must be stretch or fixed, not {keys['contrast']!r}.")


def _open_export(path: Path, threads: int) -> tuple[Any, dict[str, Any]]:
    """Return the session, and the header in the file's metadata."""
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError(f"{path} needs ONNX Runtime.\nRun: pip install onnxruntime") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only: it warns of a constant that is also an input
    try:
        content = path.read_bytes() + _RESIZED_SIZE_INPUT
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        has_header = "format_version" in metadata
        header = {key: json.loads(metadata[key]) for key in _HEADER_KEYS if key in metadata} if has_header else {}
    except Exception as error:  # the runtime's own errors share no base class
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        raise UserError(f"ONNX Runtime {onnxruntime.__version__} cannot open {path}: {reason}") from error
    if not header:
        raise UserError(f"{path} has no classes and config in its metadata, so `detector export` did not write it.")
    require_known_format(header["format_version"], path)
    return session, header


def _resized_size(height: int, width: int, min_size: int, max_size: int) -> Size:
    """Return the size that the model resizes to. It rounds in fp64, which the graph by itself cannot."""
    scale = min(min_size / min(height, width), max_size / max(height, width))
    return max(1, int(height * scale)), max(1, int(width * scale))


def _as_uint8(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.max() > _BRIGHTEST_FLOAT:
        raise UserError(f"The image is float and reaches {pixels.max():.0f}. Pass uint8, or divide it by 255.")
    return (np.nan_to_num(pixels) * 255).round().clip(0, 255).astype(np.uint8)
