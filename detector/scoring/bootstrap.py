"""Whether one model's AP differs from another's by more than the choice of images explains: a paired bootstrap.

Detections are matched once. A resample of the images is then a weight for each: how often it was drawn.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.scoring.coco_metrics import Ranking, rankings
from detector.scoring.geometries import GEOMETRIES
from detector.scoring.results import Results
from detector.scoring.scores import Scores

RESAMPLES, CONFIDENCE = 1000, 0.95
_FEWEST_IMAGES = 6  # on fewer, even a win on every image happens by chance more than once in twenty
_RECALLS = np.linspace(0, 1, 101)
_CELLS_AT_ONCE = 2**20


def compare(val: Annotations, models: Sequence[tuple[set[str], Results, Scores]]) -> dict[str, Any]:
    """Compare each model, given as its classes, detections and scores, with the first. Return tables by metric."""
    random, count = np.random.default_rng(0), len(val)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    weights = np.stack([np.ones(count, np.uint8), *(draw.astype(np.uint8) for draw in draws)])
    shared = set.intersection(*(classes for classes, _, _ in models))
    geometries = [one for one in GEOMETRIES if all(one.name in scores.geometries for _, _, scores in models)]
    tables = {}
    for geometry in (None, *geometries):
        aps = []
        for _, results, scores in models:
            ranked = rankings(val, results, scores.max_detections, geometry)
            aps.append({name: weighted_ap(ranking, weights) for name, ranking in ranked.items()})
        if ranked:
            images = {name: ranking.object_images for name, ranking in ranked.items()}
            common = [name for name in images if name in shared]
            tables[f"{geometry.name}_AP" if geometry else "AP"] = {
                "all": _row(aps, images, list(images)),
                "shared": _row(aps, images, common) if common else None,
                "per_class": {name: _row(aps, images, [name]) for name in images},
            }
    return tables


def weighted_ap(ranking: Ranking, weights: np.ndarray) -> np.ndarray:
    """Return a class's AP for each row of `weights` [R, images], or NaN where that holds none of its objects."""
    aps, step = np.zeros(len(weights)), max(1, _CELLS_AT_ONCE // max(len(ranking.images), len(ranking.object_images)))
    for start in range(0, len(weights), step):
        part = weights[start : start + step]
        objects, drawn = part[:, ranking.object_images].sum(1, keepdims=True), part[:, ranking.images]
        so_far = drawn.cumsum(1, np.int32)
        for hits, ignored in zip(ranking.hits, ranking.ignored):
            # The curve's envelope has its corners at hits, so only those are visited.
            correct, counted = drawn[:, hits].cumsum(1, np.int32), so_far[:, hits]
            if ignored.any():
                counted -= np.pad(drawn[:, ignored].cumsum(1, np.int32), ((0, 0), (1, 0)))[:, ignored.cumsum()[hits]]
            envelope = np.maximum.accumulate((correct / counted.clip(1))[:, ::-1], 1)[:, ::-1]
            reached = _RECALLS.searchsorted(correct / objects.clip(1), "right")
            aps[start : start + step] += (envelope * np.diff(reached, prepend=0)).sum(1)
        aps[start : start + step][objects[:, 0] == 0] = np.nan
    return aps / (len(ranking.hits) * len(_RECALLS))


def _row(aps: Sequence[Mapping[str, np.ndarray]], images: Mapping[str, np.ndarray], names: list[str]) -> dict[str, Any]:
    """Compare the mean AP of these classes. Resample 0 is the split itself."""
    table = np.array([[model[name] for name in names] for model in aps])  # [models, classes, 1 + RESAMPLES]
    means = np.nanmean(table[..., ~np.isnan(table[0]).all(0)], 1)
    count, tail = len(np.unique(np.concatenate([images[name] for name in names]))), (1 - CONFIDENCE) / 2
    differences = []
    for gains in means[1:] - means[0]:
        low, high = np.quantile(gains[1:], [tail, 1 - tail]).tolist()
        verdict = "better" if low > 0 else "worse" if high < 0 else "within noise"
        judged: dict[str, Any] = {"interval": [low, high], "verdict": verdict}
        judged = judged if count >= _FEWEST_IMAGES else {"interval": None, "verdict": "too few images"}
        differences.append({"gain": float(gains[0]), **judged})
    return {"images": count, "values": means[:, 0].tolist(), "differences": differences}
