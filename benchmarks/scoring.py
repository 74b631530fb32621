"""Scoring generated detections, 100 for each image, beside raw pycocotools. Each side has a process of its own."""

import argparse
import contextlib
import io
import resource
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.annotations import in_new_process
from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations, Category, collect
from detector.inference.evaluate import REPORT_NAMES, write_report
from detector.runtime.outputs import Outputs
from detector.scoring.coco_metrics import score_and_match
from detector.scoring.results import Results

TWELVE = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
OBJECTS, DETECTIONS = 7, 100  # per image, as in COCO's val


def generate(images: int, classes: int, picture: Path) -> tuple[Annotations, Results]:
    """Detections lie around the objects, the better ones closer and more often with the right class."""
    random = np.random.default_rng(0)
    boxes = random.uniform([0, 0, 8, 8], [400, 280, 240, 200], (images * OBJECTS, 4))
    labels, owners = random.integers(classes, size=len(boxes)), np.arange(len(boxes)) // OBJECTS
    categories = [Category(number, f"class {number}") for number in range(classes)]
    files = {"image_ids": range(images), "paths": [str(picture)] * images, "sizes": [[480, 640]] * images}
    val = collect(picture, categories, box_images=owners, boxes=boxes, box_categories=labels, **files)
    near = np.arange(images).repeat(DETECTIONS) * OBJECTS + random.integers(OBJECTS, size=images * DETECTIONS)
    scores = random.random(len(near)) ** 6
    found = boxes[near] + random.normal(size=(len(near), 4)) * np.tile(boxes[near, 2:], 2) * (
        0.4 - 0.36 * scores[:, None]
    )
    named = np.where(
        random.random(len(near)) < 0.2 + 0.7 * scores, labels[near], random.integers(classes, size=len(near))
    )
    return val, Results(owners[near], named, np.abs(found).round(3), scores)


def raw_pycocotools(val: Annotations, found: Results) -> list[float]:
    truth, rows = COCO(), Results(val.box_images(), val.box_categories, val.boxes, val.areas).rows(val)
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(val))],
        "categories": [{"id": category.id} for category in val.categories],
        "annotations": [row | {"id": number, "area": row["score"], "iscrowd": 0} for number, row in enumerate(rows, 1)],
    }
    truth.createIndex()
    result = COCOeval(truth, truth.loadRes(found.rows(val)), "bbox")
    result.evaluate(), result.accumulate(), result.summarize()
    return list(result.stats)


def measure(side: str, images: int, classes: int) -> tuple[float, float, float, list[float]]:
    """The processor's seconds for the scores and for the report, the peak in MiB, and the twelve numbers."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        Image.effect_noise((640, 480), 30).save(picture := Path(folder, "picture.jpg"))
        val, found = generate(images, classes, picture)
        start = time.process_time()
        if side == "pycocotools":
            numbers, scored = raw_pycocotools(val, found), time.process_time()
        else:
            results, scored = score_and_match(val, found, DETECTIONS), time.process_time()
            with Outputs(folder, "eval", REPORT_NAMES) as outputs:
                write_report(val, *results, outputs, ModelConfig())
            numbers = [results[0].metrics[name] for name in TWELVE]
        end = time.process_time()
    return scored - start, end - scored, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, numbers


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--alone", action="store_true", help="without pycocotools, which cannot take many classes")
    options = parser.parse_args(arguments)
    sides = ["detector"] if options.alone else ["pycocotools", "detector"]
    results = {side: in_new_process(measure, side, options.images, options.classes) for side in sides}
    baseline, *_, expected = results[sides[0]]
    print("| | scoring | speed-up | the report | peak memory |\n| --- | ---: | ---: | ---: | ---: |")
    for side, (seconds, report, peak, numbers) in results.items():
        if not (np.abs(np.subtract(numbers, expected)) <= 1e-9).all():
            raise SystemExit(f"{side} gives {numbers}, and {sides[0]} {expected}")
        speed_up = "" if options.alone else f"{baseline / seconds:.1f}x"
        report_time = "" if side == "pycocotools" else f"{report:.1f} s"
        print(f"| {side} | {seconds:.1f} s | {speed_up} | {report_time} | {peak:,.0f} MiB |")


if __name__ == "__main__":
    main()
