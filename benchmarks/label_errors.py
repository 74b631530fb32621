"""Planting errors in a COCO file's labels at random, and counting those that the report lists among its first."""

import argparse
import copy
import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.scoring.analysis import analyse
from detector.scoring.coco_metrics import score_and_match
from detector.scoring.results import open_results, read_results

KINDS = ("wrong class", "missing", "spurious")


class Planted(NamedTuple):
    kind: str
    image_id: int
    bbox: list[float]  # the label's, or that of the one which was removed


def plant(content: dict[str, Any], kinds: Sequence[str], seed: int) -> tuple[dict[str, Any], list[Planted]]:
    """Return a copy with one error for each of `kinds`. Every label is as likely to be chosen, found or not."""
    random, changed, planted = np.random.default_rng(seed), copy.deepcopy(content), []
    rows = changed["annotations"]
    classes = sorted({row["category_id"] for row in rows})
    for kind, row in zip(kinds, [rows[index] for index in random.permutation(len(rows))]):
        if kind == "wrong class":
            row["category_id"] = int(random.choice([id for id in classes if id != row["category_id"]]))
        elif kind == "missing":
            rows.remove(row)
        elif kind == "shifted":
            axis = random.integers(2)
            row["bbox"][axis] += random.choice([-1, 1]) * random.uniform(0.35, 0.6) * row["bbox"][2 + axis]
        else:
            row = row | {"id": max(one["id"] for one in rows) + 1} | _empty_place(content, *row["bbox"][2:], random)
            rows.append(row)
        planted.append(Planted(kind, row["image_id"], row["bbox"]))
    return changed, planted


def _empty_place(content: dict[str, Any], width: float, height: float, random: np.random.Generator) -> dict[str, Any]:
    """Find a place in any image where a box of this size has an IoU under 0.1 with every label."""
    for _ in range(10_000):
        image = content["images"][random.integers(len(content["images"]))]
        spare = np.array([image["width"] - width, image["height"] - height])
        box = [*(random.random(2) * spare).tolist(), width, height]
        labels = [row["bbox"] for row in content["annotations"] if row["image_id"] == image["id"]]
        if spare.min() >= 0 and all(_iou(box, label) < 0.1 for label in labels):
            return {"image_id": image["id"], "bbox": box}
    raise SystemExit(f"No image has room for a box of {width}x{height}.")


def is_listed(error: Planted, suspects: Sequence[dict[str, Any]]) -> bool:
    """It must be listed as its own kind: by its label, or if that is gone, by a detection at IoU 0.5."""
    return any(
        one["truth"]["bbox"] == error.bbox if one["truth"] else _iou(one["found"]["bbox"], error.bbox) >= 0.5
        for one in suspects
        if (one["kind"], one["image_id"]) == (error.kind, error.image_id)
    )


def _iou(one: list[float], other: list[float]) -> float:
    return float(mask.iou([one], [other], [0])[0, 0])


def suspects_of(content: dict[str, Any], detections: Path) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "val.json")).write_text(json.dumps(content))
        val, _ = load_val(DataConfig(val=str(path)), None)
    scores, matches = score_and_match(val, read_results(open_results(detections), val, "ids"), 100)
    return analyse(val, matches, scores)["label_errors"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("val", type=Path, help="a COCO file")
    parser.add_argument("detections", type=Path, help="the detections.json that `detector eval` wrote for it")
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=[*KINDS, "shifted"])
    parser.add_argument("--errors", type=int, default=30)
    parser.add_argument("--first", type=int, default=50)
    parser.add_argument("--seeds", type=int, nargs=2, default=[1000, 1050], help="from, to; tuning used 0 to 40")
    options = parser.parse_args(arguments)
    content = json.loads(options.val.read_bytes())
    kinds = [options.kinds[index % len(options.kinds)] for index in range(options.errors)]
    caught, totals = Counter[str](), []
    for seed in range(*options.seeds):
        changed, planted = plant(content, kinds, seed)
        listed = suspects_of(changed, options.detections)[: options.first]
        own = [error.kind for error in planted if is_listed(error, listed)]
        caught.update(own)
        totals.append(len(own))
    print(f"| kind | planted | among the first {options.first} |\n| --- | ---: | ---: |")
    for kind, count in Counter(kinds).items():
        print(f"| {kind} | {count} | {caught[kind] / len(totals):.1f} |")
    print(f"| all | {len(kinds)} | {np.mean(totals):.1f} ({min(totals)} to {max(totals)}) |")
    print(f"\nAt least half in {sum(2 * total >= len(kinds) for total in totals)} of {len(totals)} seeds.")
    unchanged = suspects_of(content, options.detections)
    print(f"The {len(content['annotations']):,} labels as they are have {len(unchanged)} suspects.")


if __name__ == "__main__":
    main()
