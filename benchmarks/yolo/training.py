"""YOLO11n's side of benchmarks/yolo_accuracy.py. Ultralytics is AGPL, so it has an environment of its own."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import cv2
import torch
import ultralytics

_PLAIN_SHARE = 0.1  # of the epochs, at the end, without mosaics: 10 of 100 in Ultralytics' own recipe


def use_one_thread(_: Any) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)


def train(job: dict[str, Any]) -> tuple[Path, dict[str, float]]:
    """Train for the job's minutes. Return the last weights, which are an average, and how far the run came."""
    yolo, progress = ultralytics.YOLO("yolo11n.yaml"), {"images": 0.0}

    def on_start(trainer: Any) -> None:
        use_one_thread(trainer)
        progress["start"] = time.process_time()

    def on_batch_end(trainer: Any) -> None:
        progress["images"] += trainer.batch_size
        progress["end"] = time.process_time()

    def on_epoch_start(trainer: Any) -> None:
        # The number of epochs is estimated anew after each. A fixed 10 would leave a short run without any mosaic.
        trainer.args.close_mosaic = max(1, round(_PLAIN_SHARE * trainer.epochs))

    yolo.add_callback("on_train_start", on_start)
    yolo.add_callback("on_train_batch_end", on_batch_end)
    yolo.add_callback("on_train_epoch_start", on_epoch_start)
    settings = {
        "time": job["minutes"] / 60,  # it then fits the rate's decay and the warm-up to the time
        "imgsz": job["size"],
        "batch": job["batch"],
        "nbs": job["batch"],  # a step for every batch. By default it takes one for 64 images, too few in a short run.
        "seed": job["seed"],
        "cache": "ram",
        "val": False,  # all of the time is for training
    }
    offline = {"pretrained": False, "amp": False, "plots": False, "device": "cpu", "project": str(Path.cwd())}
    yolo.train(data=job["data"], name="run", exist_ok=True, **(settings | offline | job["settings"]))
    cpu_minutes = (progress["end"] - progress["start"]) / 60
    return yolo.trainer.last, {"images": progress["images"], "cpu_minutes": cpu_minutes}


def detections(weights: Path, paths: list[str], size: int) -> list[list[list[float]]]:
    """Return each image's rows of x1, y1, x2, y2, score and class, at the thresholds of Ultralytics' validation."""
    yolo = ultralytics.YOLO(weights)
    yolo.add_callback("on_predict_start", use_one_thread)
    settings = {"imgsz": size, "conf": 0.001, "iou": 0.7, "max_det": 300, "device": "cpu", "verbose": False}
    return [yolo.predict(path, **settings)[0].boxes.data.tolist() for path in paths]


if __name__ == "__main__":
    ultralytics.settings.update(sync=False)
    job = json.loads(Path(sys.argv[1]).read_bytes())
    weights, progress = train(job)
    result = progress | {"version": ultralytics.__version__, "found": detections(weights, job["val"], job["size"])}
    Path(sys.argv[2]).write_text(json.dumps(result))
