"""Time and memory to load a generated annotation file of COCO train's size, against pycocotools.

python -m benchmarks.annotations                   # 118,000 images and 860,000 boxes, each with a polygon
python -m benchmarks.annotations --scale 10 --no-pycocotools
python -m benchmarks.annotations --images FILE.jpg # also the whole start-up, with every image a link to that file
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from detector.config.data import DataConfig
from detector.datasets.readers.coco import read_coco
from detector.datasets.readers.source import Reading, Source
from detector.datasets.splits import load_splits

IMAGES, BOXES, CLASSES = 118_000, 860_000, 80


def write_annotations(path: Path, images: int, boxes: int, points: int, size: tuple[int, int]) -> None:
    random = np.random.default_rng(0)
    outlines = [json.dumps([random.uniform(0, 480, 2 * points).round(2).tolist()]) for _ in range(1000)]
    sides = random.uniform(4, min(size) / 2, (boxes, 4)).round(2)
    owners, labels = random.integers(1, images + 1, boxes), random.integers(1, CLASSES + 1, boxes)
    with path.open("w") as file:
        categories = [{"id": label, "name": f"class {label}"} for label in range(1, CLASSES + 1)]
        records = [
            {"id": number, "file_name": f"{number:012}.jpg", "width": size[0], "height": size[1]}
            for number in range(1, images + 1)
        ]
        file.write(f'{{"categories": {json.dumps(categories)}, "images": {json.dumps(records)}, "annotations": [')
        for index in range(boxes):
            box = sides[index].tolist()
            outline = f'"segmentation": {outlines[index % 1000]}, ' if points else ""
            file.write(
                f'{"," if index else ""}{{{outline}"area": {box[2] * box[3]:.4f}, "iscrowd": 0, '
                f'"image_id": {owners[index]}, "bbox": {box}, "category_id": {labels[index]}, "id": {index + 1}}}'
            )
        file.write("]}")


def load(reader: str, path: Path) -> tuple[float, str]:
    start, before, kept = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF), ""
    if reader == "pycocotools":
        with contextlib.redirect_stdout(io.StringIO()):
            loaded = COCO(str(path))
    elif reader == "detector":
        loaded = read_coco(Source("COCO", path), Reading(DataConfig())).annotations
        columns = [*vars(loaded).values(), *loaded.objects.values()]
        kept = f", keeps {sum(getattr(column, 'nbytes', 0) for column in columns) / 2**20:,.0f} MiB"
    else:
        loaded = load_splits(DataConfig(train=str(path)), seed=0)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    kernel, peak = after.ru_stime - before.ru_stime, after.ru_maxrss / 2**10
    cpu = after.ru_utime - before.ru_utime + kernel
    return cpu, f"{reader}: {seconds:.1f} s, CPU {cpu:.1f} s ({kernel:.1f} in the kernel), peak {peak:,.0f} MiB{kept}"


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="times COCO train's size")
    parser.add_argument("--points", type=int, default=24, help="per polygon; 0 writes boxes only")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest is shown")
    parser.add_argument("--images", type=Path, help="an image that stands in for every one of the set")
    parser.add_argument("--no-pycocotools", action="store_true", help="it needs about 3 GiB per unit of scale")
    options = parser.parse_args()
    images, boxes = round(IMAGES * options.scale), round(BOXES * options.scale)
    readers = ["detector"] + ["pycocotools"] * (not options.no_pycocotools)
    with tempfile.TemporaryDirectory() as folder:
        path, size = Path(folder, "annotations.json"), (640, 480)
        if options.images:
            with Image.open(options.images) as image:
                size = image.size
            for number in range(1, images + 1):
                Path(folder, f"{number:012}.jpg").symlink_to(options.images.absolute())
            readers.append("detector, with every image checked")
        in_new_process(write_annotations, path, images, boxes, options.points, size)
        print(f"{images:,} images, {boxes:,} boxes, {path.stat().st_size / 2**20:,.0f} MiB")
        for reader in readers:
            print(min(in_new_process(load, reader, path) for _ in range(options.repeats))[1], flush=True)


if __name__ == "__main__":
    main()
