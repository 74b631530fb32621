"""The peak memory of `train` and `predict` with and without masks, on 4,000 x 3,000 images of 1,000 objects each.

python -m benchmarks.mask_memory model=r18_lite
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_IMAGES = 2


def write_crowds(folder: Path, width: int, height: int, objects: int) -> Path:
    """Write images of overlapping discs, with their outlines as COCO polygons. Return the annotations' file."""
    random, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 32, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    images, annotations = [], []
    (folder / "images").mkdir()
    for number in range(1, _IMAGES + 1):
        picture = Image.new("RGB", (width, height), (30, 30, 40))
        for radius in random.uniform(0.007, 0.02, objects) * height:
            centre = random.uniform(radius, [width - radius, height - radius])
            outline = (centre + radius * circle).round(2).ravel().tolist()
            ImageDraw.Draw(picture).polygon(outline, tuple(random.integers(90, 256, 3).tolist()))
            shape = {"bbox": [*(centre - radius).tolist(), 2 * radius, 2 * radius], "segmentation": [outline]}
            shape |= {"area": np.pi * radius**2, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": 1, **shape})
        images.append({"id": number, "file_name": f"images/{number}.png", "width": width, "height": height})
        picture.save(folder / images[-1]["file_name"], compress_level=1)
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "disc"}]}
    (folder / "discs.json").write_text(json.dumps(content), encoding="utf-8")
    return folder / "discs.json"


def peak_megabytes(*arguments: str) -> float:
    """Run the command line, and return the most memory that was resident. Reading images counts, without workers."""
    command = [sys.executable, "-m", "detector", *arguments, "device=cpu", "data.workers=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(printed)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(data: Path, keys: Sequence[str], objects: int, folder: Path) -> tuple[float, float]:
    """Train for two steps with an evaluation, and predict with pictures and labels. Return the peak of each.

    The model is untrained, so the threshold is 0 and the caps are raised until it gives one detection an object.
    """
    caps = [f"model.{key}={5 * objects}" for key in ("test_candidates", "test_proposals")]
    caps += [f"model.max_detections={objects}", "model.score_threshold=0"]
    steps = ["weights=null", "precision=fp32", "train.steps=2", f"train.batch_size={_IMAGES}"]
    training = peak_megabytes(
        "train", f"data.train={data}", f"data.val={data}", *caps, *steps, *keys, f"output={folder}"
    )
    files = [f"checkpoint={folder}", f"source={data.parent / 'images'}", f"output={folder / 'found'}"]
    predicting = peak_megabytes("predict", *files, *caps, "labels=coco", "draw_threshold=0")
    if (found := len(json.loads((folder / "found/detections.json").read_bytes()))) != _IMAGES * objects:
        raise SystemExit(f"There are {found} detections, and not one for each of the {_IMAGES * objects} objects.")
    return training, predicting


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "keys", nargs="*", default=["model=r18_lite"], help="for `detector train`, like model.tile=1024"
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the benchmark itself")
    options = parser.parse_args(arguments)
    width, height, objects = (400, 300, 10) if options.toy else (4000, 3000, 1000)
    with tempfile.TemporaryDirectory() as scratch:
        data = write_crowds(Path(scratch), width, height, objects)
        boxes, masks = (
            measure(data, [*options.keys, f"model.masks={flag}"], objects, Path(scratch, flag))
            for flag in ("false", "true")
        )
    print(f"{' '.join(options.keys)}, on {width:,} x {height:,} images of {objects:,} objects.\n")
    print("| peak memory | boxes | masks | more |\n| --- | ---: | ---: | ---: |")
    for name, without, with_masks in zip(("train", "predict"), boxes, masks):
        print(f"| {name} | {without:,.0f} MB | {with_masks:,.0f} MB | {with_masks - without:,.0f} MB |")


if __name__ == "__main__":
    main()
