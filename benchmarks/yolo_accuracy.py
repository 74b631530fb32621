"""Train YOLO11n from scratch for some minutes on one core, and score it with pycocotools.

python -m benchmarks.yolo_accuracy ENVIRONMENT/bin/python train.json val.json --minutes 14 --size 416 --batch 8

Ultralytics is AGPL, so it runs in an environment of its own, offline. The minutes are wall time and are all spent on
training: starting, caching the images and scoring are free. Its schedule is fitted to them from the second epoch on.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detector.config.data import DataConfig
from detector.datasets.annotations import Annotations
from detector.datasets.splits import load_val
from detector.portable.detections import Detections
from detector.scoring.results import Results

THIS_TREE = Path(__file__).parents[1]


def peer_variables(folder: Path) -> dict[str, str]:
    """Return an environment in which Ultralytics sends, fetches and installs nothing, with its settings in `folder`."""
    settings = folder / "Ultralytics"
    settings.mkdir(parents=True, exist_ok=True)
    # It would download this font even when it draws nothing.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), settings / "Arial.ttf")
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    return os.environ | offline | {"PYTHONPATH": str(THIS_TREE), "OMP_NUM_THREADS": "1"}


def write_yolo_split(split: Annotations, folder: Path) -> list[str]:
    """Write the boxes that our own training takes as YOLO's labels, beside links to the images. Return the links."""
    links = []
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for index in range(len(split)):
        links.append(folder / "images" / f"{index}{split.path(index).suffix}")
        links[-1].symlink_to(split.path(index).resolve())
        boxes, labels = map(np.asarray, split.targets(index))
        first, last = boxes[:, :2] / split.sizes[index, ::-1], boxes[:, 2:] / split.sizes[index, ::-1]
        rows = np.column_stack([labels - 1, (first + last) / 2, last - first])
        np.savetxt(folder / "labels" / f"{index}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    return list(map(str, links))


def coco_scores(val: Annotations, path: Path, found: list[list[list[float]]]) -> list[float]:
    """Return AP, AP50 and AP75 against the COCO file, for each image's rows of x1, y1, x2, y2, score and class."""
    arrays = [np.reshape(rows, (-1, 6)) for rows in found]
    rows = Results.of([Detections(one[:, :4], one[:, 4], one[:, 5].astype(int) + 1) for one in arrays], val).rows(val)
    if not (rows := list(rows)):
        return [0.0] * 3
    with redirect_stdout(sys.stderr):
        truth = COCO(str(path))
        truth.dataset.setdefault("info", {})  # loadRes copies it
        evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[:3].tolist()


def run_peer(python: Path, job: dict[str, Any], folder: Path) -> dict[str, Any]:
    (folder / "job.json").write_text(json.dumps(job))
    command = [python.absolute(), "-m", "benchmarks.yolo.training", "job.json", "result.json"]
    subprocess.run(command, cwd=folder, env=peer_variables(folder), stdout=sys.stderr, check=True)
    return json.loads((folder / "result.json").read_bytes())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path, help="of an environment with ultralytics")
    parser.add_argument("train", type=Path, help="a COCO file")
    parser.add_argument("val", type=Path, help="a COCO file")
    parser.add_argument("--images", help="their image folder, where it is not found beside them")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--size", type=int, default=416, help="the images' long side")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set", type=yaml.safe_load, default={}, help='more of its settings, like "{mosaic: 0.5}"')
    parser.add_argument("--keep", type=Path, help="a new folder for the run, which is otherwise deleted")
    options = parser.parse_args(arguments)
    classes = [category["name"] for category in json.loads(options.train.read_bytes())["categories"]]
    train, val = (
        load_val(DataConfig(val=str(path), val_images=options.images), classes)[0]
        for path in (options.train, options.val)
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch).resolve()
        write_yolo_split(train, folder / "train")
        data = {"path": str(folder), "train": "train/images", "val": "val/images", "nc": len(classes)}
        (folder / "data.yaml").write_text(yaml.safe_dump(data))
        job = {key: getattr(options, key) for key in ("minutes", "size", "batch", "seed")}
        job |= {
            "data": str(folder / "data.yaml"),
            "val": write_yolo_split(val, folder / "val"),
            "settings": options.set,
        }
        result = run_peer(options.python, job, folder)

    name = f"YOLO11n from scratch, {options.size} px, batch {options.batch} (ultralytics {result['version']})"
    scores = [f"{score:.3f}" for score in coco_scores(val, options.val, result["found"])]
    cells = [name, *scores, f"{result['images'] / len(train):.1f}", f"{result['cpu_minutes']:.1f}"]
    print("| | AP | AP50 | AP75 | epochs | CPU minutes |\n| --- | ---: | ---: | ---: | ---: | ---: |")
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
