"""How well `track=true` counts, and what it costs. It first trains a model, unless it is given one.

The generated clips have shapes that cross, cover each other and vanish for a moment. With --clip it measures
car-detection.mp4, and compares whole commands in one process: so without the import of `trackers`.
"""

import argparse
import csv
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import detector
from benchmarks import road
from benchmarks.command import Table, option_parser
from benchmarks.measure import milliseconds, speed_up, time_rounds
from benchmarks.moving_shapes import COLOURS, SIZE, crossing_paths, idf1, labelled_frames, render, write_video
from detector.cli.allocator import keep_freed_memory
from detector.config.composer import compose
from detector.config.inference import PredictConfig
from detector.inference.predict import predict_files
from detector.runtime.log import log
from detector.runtime.stop import Stop

_FRAMES = 60  # of a generated clip


def train(frames: Iterable[tuple[Image.Image, Sequence[Any]]], classes: list[str], folder: Path, **keys: Any) -> Path:
    """Train on images and their objects, each a class and a box, and return the checkpoint."""
    folder.mkdir()
    coco: dict[str, list[Any]] = {"images": [], "annotations": []}
    for id, (image, objects) in enumerate(frames):
        image.save(folder / f"{id}.jpg", quality=95)
        coco["images"].append({"id": id, "file_name": f"{id}.jpg", "width": image.width, "height": image.height})
        for name, (x1, y1, x2, y2) in objects:
            row = {"image_id": id, "category_id": classes.index(name) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            coco["annotations"].append(row | {"id": len(coco["annotations"]) + 1})
    coco["categories"] = [{"id": id, "name": name} for id, name in enumerate(classes, 1)]
    (folder / "labels.json").write_text(json.dumps(coco))
    data = {"train": folder / "labels.json", "generate": None, "workers": 0}
    return detector.train(data=data, output=folder.with_suffix(".run"), **keys).best


def predict(output: Path, **keys: Any) -> None:
    predict_files(compose(PredictConfig, {"output": output, **keys}), Stop())


def column(path: Path, *names: str) -> Counter[tuple[str, ...]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return Counter(tuple(row[name] for name in names) for row in csv.DictReader(file))


def generated_clips(folder: Path, options: argparse.Namespace) -> None:
    frames = labelled_frames(np.random.default_rng(1), 16 if options.toy else 768)
    schedule = {"steps": 1} if options.toy else {"epochs": 8}
    model = options.shapes or train(frames, list(COLOURS), folder / "shapes", experiment="demo", train=schedule)
    random, length = np.random.default_rng(2), 18 if options.toy else _FRAMES
    clips = {f"{n}.mp4": crossing_paths(random, 2 + n % 2, length) for n in range(1 if options.toy else 20)}
    for name, movers in clips.items():
        write_video(folder / "clips" / name, render(movers, length))
    columns = ["frame_step", "clips", "with exact objects", "with exact crossings", "mean IDF1", "lowest IDF1"]
    table, output = Table(options, "Generated clips.", columns), folder / "found"
    for step in (1, 3):
        keys = {"line": [0, SIZE / 2, SIZE, SIZE / 2], "frame_step": step, "pictures": False}
        predict(output, checkpoint=model, source=folder / "clips", device=str(options.device), **keys)
        rows, scores, exact = json.loads((output / "detections.json").read_bytes()), [], np.zeros(2, int)
        objects = column(output / "tracks.csv", "file_name", "class")
        crossings = column(output / "crossings.csv", "file_name", "class", "direction")
        for name, movers in clips.items():
            taken = range(0, length, step)
            scores.append(idf1(movers, taken, [row for row in rows if row["file_name"] == name]))
            ways = [(name, one.name, way) for one in movers if (way := one.crossing(taken))]
            for place, (found, true) in enumerate([(objects, [(name, one.name) for one in movers]), (crossings, ways)]):
                exact[place] += sorted(one for one in found.elements() if one[0] == name) == sorted(true)
        table.row(*map(str, (step, len(clips), *exact)), f"{np.mean(scores):.3f}", f"{min(scores):.3f}")


def real_clip(folder: Path, options: argparse.Namespace) -> None:
    frames = road.labelled_frames(options.clip)
    model = options.cars or train(frames, ["car"], folder / "cars", experiment="quick", train={"steps": 120})
    table = Table(options, "The road.", ["frame_step", "cars", "up", "down", "predict", "with line", "ratio"])
    output = folder / "road"
    for step in options.steps:
        keys = {"checkpoint": model, "source": options.clip, "device": str(options.device), "frame_step": step}
        sides = [lambda more=more, keys=keys: predict(output, **keys, **more) for more in ({}, {"line": road.LINE})]
        plain, tracked = time_rounds(sides, options.device, options.rounds, burst=0)
        ways = column(output / "crossings.csv", "direction")
        counts = step, column(output / "tracks.csv").total(), ways["up",], ways["down",]
        table.row(*map(str, counts), milliseconds(plain), milliseconds(tracked), speed_up(tracked, plain))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = option_parser(__doc__, rounds=3)
    parser.add_argument("--clip", type=Path, help="car-detection.mp4, to measure that and not the generated clips")
    parser.add_argument("--steps", type=int, nargs="+", default=[3], help="the values of frame_step for that clip")
    parser.add_argument("--cars", type=Path, help="a model for that clip")
    parser.add_argument("--shapes", type=Path, help="a model for the generated clips")
    parser.add_argument("--keep", type=Path, help="a new folder in which the models and results stay")
    options = parser.parse_args(arguments)
    keep_freed_memory()  # as the command line does
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
            (real_clip if options.clip else generated_clips)(folder, options)
    finally:
        log.setLevel(level)


if __name__ == "__main__":
    main()
