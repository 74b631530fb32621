"""The checks of the main job: train the demo in fp16, interrupt, resume, evaluate, predict, export; then real data."""

import json
import math
import os
import re
import signal
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scripts.gpu.commands import Failed, Skipped
from scripts.gpu.stage import Stage, path_key, refuse_fallbacks

DEMO_AP = 0.85  # it reaches about 0.92
SHORT_STEPS, SHORT_DEMO_AP = 60, 0.05
SHORT_REAL_KEYS = {
    "cpu": "train.steps=2 model.min_size=64 model.max_size=96 model.roi_samples=16 model.test_proposals=16",
    "cuda": "train.steps=60",  # a graph is replayed from its shape's fourth step
}
SHARE_FOR_TRAINING = 0.85  # of a stage's minutes
STEPS_BEFORE_INTERRUPT = 20
AP_TOLERANCE = 0.01
# predict takes one image at a time and eval several, so in fp16 NMS may choose another box of a near tie.
SAME_BOX_PIXELS, SHARE_OF_SAME_BOXES = 1.0, 0.9


def interrupt(stage: Stage) -> str:
    run = stage.scratch / "demo"
    keys = ["experiment=demo", "precision=fp16", f"train.checkpoint_every={STEPS_BEFORE_INTERRUPT}"]
    if stage.options.short:
        keys += [f"train.steps={SHORT_STEPS}", "train.warmup_steps=10"]
    command = ["detector", "train", *keys, stage.device_key, path_key("output", run)]
    printed = stage.python(*command, status=128 + signal.SIGINT, interrupt_at=run / "last.pt")
    return f"Ctrl-C stopped the demo at step {_step_after('Interrupted at step', printed)}"


def resume(stage: Stage) -> str:
    run = _made_earlier(stage, "demo/last.pt").parent
    stopped_at = _step_after("Interrupted at step", stage.commands.log.read_text(errors="replace"))
    printed = stage.python("detector", "train", path_key("resume", run), stage.device_key)
    resumed_at = _step_after("resumed at step", printed)
    if resumed_at != stopped_at:
        raise Failed(f"it stopped at step {stopped_at}, but went on from step {resumed_at}")
    min_ap = SHORT_DEMO_AP if stage.options.short else DEMO_AP
    return f"from step {resumed_at}: {judge_run(run, min_ap, stage.options.device)}"


def evaluate(stage: Stage) -> str:
    output, val = stage.scratch / "eval", stage.scratch / "demo/data/val.json"
    stage.python("detector", "eval", *_demo_keys(stage, output), path_key("data.val", val), stage.device_key)
    found, expected = _read(output / "metrics.json")["AP"], _read(stage.scratch / "demo/metrics.json")["best_AP"]
    finding = f"AP {found:.3f}, and {expected:.3f} in training"
    if not abs(found - expected) <= AP_TOLERANCE:
        raise Failed(finding)
    return finding


def predict(stage: Stage) -> str:
    output, images = stage.scratch / "predict", stage.scratch / "demo/data/val"
    stage.python("detector", "predict", *_demo_keys(stage, output), path_key("source", images), stage.device_key)
    count, pictures = len(list(images.iterdir())), len(list((output / "pictures").iterdir()))
    evaluated = _read(_made_earlier(stage, "eval/detections.json"))
    agreeing = count_agreeing_images(_read(output / "detections.json"), evaluated)
    finding = f"{pictures} pictures; the best box is also eval's in {agreeing} of {count} images"
    if pictures != count or agreeing < SHARE_OF_SAME_BOXES * count:
        raise Failed(finding)
    return finding


def export_safetensors(stage: Stage) -> str:
    return _export(stage, "safetensors")


def export_onnx(stage: Stage) -> str:
    if missing := [package for package in ("onnx", "onnxruntime", "onnxscript") if not find_spec(package)]:
        raise Skipped(f"this Python lacks {', '.join(missing)}")
    if stage.options.short:
        raise Skipped("tracing the model takes too long for the short form")
    return _export(stage, "onnx")


def real_data(stage: Stage) -> str:
    if not stage.options.data:
        raise Skipped("no DATA is given")
    return _train_on_real_set(stage, "lite", stage.options.weights, "model=r18_lite_dcn")


def quick(stage: Stage) -> str:
    return _train_on_real_set(stage, "quick", stage.options.weights)


def finetune(stage: Stage) -> str:
    return _train_on_real_set(stage, "finetune", stage.options.weights_r50, *_budget(stage))


def dinov2(stage: Stage) -> str:
    if not find_spec("timm"):
        raise Skipped("this Python lacks timm")
    return _train_on_real_set(stage, "dinov2", stage.options.weights_vit, *_budget(stage))


def _budget(stage: Stage) -> list[str]:
    """A recipe's own schedule may outlast the stage. With the same time for each, their APs also compare."""
    return [] if stage.options.short else [f"train.minutes={SHARE_FOR_TRAINING * stage.options.minutes:g}"]


def _train_on_real_set(stage: Stage, experiment: str, weights: Path | None, *more_keys: str) -> str:
    options, run = stage.options, stage.scratch / experiment
    paths = {"data.train": options.data, "data.val": options.val, "data.images": options.images, "output": run}
    keys = [f"experiment={experiment}", "precision=fp16", stage.device_key, *more_keys]
    keys += [path_key("weights", weights) if weights else "weights=imagenet"]
    keys += [path_key(key, path) for key, path in paths.items() if path]
    if options.short:
        keys += SHORT_REAL_KEYS[options.device].split()
    elif options.side_by_side:
        keys.append(f"data.workers={max(1, (os.cpu_count() or 1) // 4)}")
    printed = stage.commands.run(sys.executable, "-m", "detector", "train", *keys)
    finding = judge_run(run, options.min_ap or 0.0, options.device)
    try:
        refuse_fallbacks(printed)
    except Failed as reason:  # the run's figures are worth having all the same
        raise Failed(f"{reason} {finding}") from None
    return finding


def judge_run(run: Path, min_ap: float, device: str) -> str:
    """Describe a finished run. Its last AP counts, since the best is chosen on the same images."""
    metrics = _read(run / "metrics.json")
    seconds = ", ".join(f"{part} {spent:.0f} s" for part, spent in metrics["seconds"].items())
    finding = (
        f"AP {metrics['AP']:.3f} (at least {min_ap}) after {metrics['step']} steps in {metrics['precision']}, "
        f"{metrics['skipped_steps']} skipped, {metrics['replayed_steps']} replayed, "
        f"{metrics['images_per_second']:.1f} images/s, at most {metrics['peak_memory_mib']:,.0f} MiB; {seconds}"
    )
    if not metrics["AP"] >= min_ap or metrics["precision"] != "fp16":
        raise Failed(finding)
    if device == "cuda" and not metrics["replayed_steps"]:
        raise Failed(f"no step was replayed as a CUDA graph: {finding}")
    return finding


def count_agreeing_images(rows: list[dict[str, Any]], other_rows: list[dict[str, Any]]) -> int:
    """In how many images the best of `rows` is among `other_rows`, with the same class and box."""
    other_boxes = defaultdict(list)
    for row in other_rows:
        other_boxes[row["image_id"], row["category_id"]].append(row["bbox"])
    best_by_image = {row["image_id"]: row for row in sorted(rows, key=lambda row: row["score"])}
    return sum(
        any(math.dist(best["bbox"], box) <= SAME_BOX_PIXELS for box in other_boxes[image, best["category_id"]])
        for image, best in best_by_image.items()
    )


def _export(stage: Stage, format: str) -> str:
    """The command itself runs the file, and fails unless its results are the checkpoint's."""
    output = stage.scratch / format
    stage.python("detector", "export", *_demo_keys(stage, output), f"format={format}")
    return f"{(output / f'model.{format}').stat().st_size / 1e6:.1f} MB, compared with the checkpoint"


def _demo_keys(stage: Stage, output: Path) -> list[str]:
    return [path_key("checkpoint", _made_earlier(stage, "demo/best.pt")), path_key("output", output)]


def _made_earlier(stage: Stage, name: str) -> Path:
    if not (stage.scratch / name).exists():
        raise Skipped(f"a check that failed left no {name}")
    return stage.scratch / name


def _step_after(words: str, printed: str) -> int:
    found = re.search(rf"{words} (\d+)", printed)
    if not found:
        raise Failed(f"the output lacks '{words} N'")
    return int(found[1])


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
