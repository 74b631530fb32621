"""The command line of run_model.py."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .detections import COORDINATES, Detections
from .images import IMAGE_SUFFIXES, RAW_SUFFIXES
from .runner import Detector
from .user_error import UserError


def main(arguments: Sequence[str] | None = None, model: Path = Path("model.onnx")) -> int:
    """Print a line of JSON for each image. Return the exit status, which is 2 if anything could not be read."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [MODEL.onnx] IMAGE_OR_FOLDER ... [options]",
        description="Detect objects, and print a line of JSON for each image. "
        "The model is model.onnx beside this file, unless another is named first.",
    )
    parser.add_argument("paths", nargs="+", type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "--score-threshold", type=_threshold, help="the lowest score, if above the model's own; or best"
    )
    parser.add_argument("--tile", type=int, help="detect in tiles of this side; by default as the model was exported")
    parser.add_argument("--threads", type=int, default=0, help="by default one for each core")
    parser.add_argument("--provider", help="like cpu, cuda or tensorrt; by default cuda where that works")
    options = vars(parser.parse_intermixed_args(arguments))
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    paths = options.pop("paths")
    model = paths.pop(0) if paths[0].suffix.lower() == ".onnx" else model
    if not (files := [file for path in paths for file in _image_files(path)]):
        parser.error("name an image, or a folder that holds some")
    try:
        detector = Detector(model, **{key: value for key, value in options.items() if value is not None})
    except UserError as error:
        print(error, file=sys.stderr)
        return 2

    status = 0
    for file in files:
        try:
            print(json.dumps({"path": str(file), **_as_json(detector.detect(file), detector.classes)}), flush=True)
        except UserError as error:
            print(f"Skipped: {error}", file=sys.stderr)
            status = 2
    return status


def _threshold(text: str) -> float | str:
    return text if text == "best" else float(text)


def _image_files(path: Path) -> list[Path]:
    """Return the path itself, or the images under a folder that are not hidden, nor pictures that `predict` drew."""
    if not path.is_dir():
        return [path]
    suffixes = IMAGE_SUFFIXES + RAW_SUFFIXES  # the latter are then named as skipped
    drawn = {
        record.parents[1] / json.loads(name)
        for record in path.rglob(".detector/predict.files")
        for name in re.findall(r'"(?:pictures|images)/.*"', record.read_text(errors="replace"))
    }
    files = (file for file in path.rglob("[!.]*") if file.suffix.lower() in suffixes and file not in drawn)
    return sorted(filter(Path.is_file, files))


def _as_json(found: Detections, classes: Sequence[str]) -> dict[str, Any]:
    """Return the detections as lists, with each one's class name, and a mask as COCO's RLE with its area."""
    fields = {
        "boxes": found.boxes.astype(float).round(3).tolist(),
        "scores": found.scores.astype(float).round(5).tolist(),
        "labels": found.labels.tolist(),
        "names": [classes[label - 1] for label in found.labels],
    }
    fields |= {name: found.extra[name].astype(float).round(3).tolist() for name in COORDINATES if name in found.extra}
    masks = {} if found.masks is None else {"masks": found.masks.rle(), "areas": found.masks.areas().tolist()}
    return fields | masks
