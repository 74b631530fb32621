"""A split's scores, and the thresholds that follow from them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ClassScores:
    boxes: int  # without crowds
    AP: float
    AP50: float
    found: int  # these three at the threshold with the best F1 over all classes
    common_precision: float | None
    common_recall: float
    threshold: float | None  # with this class's own best F1, and what it gives
    precision: float | None
    recall: float
    f1: float


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]  # as metrics.json holds them
    max_detections: int  # per image and class; AR100 is the recall at this cap
    classes: dict[str, ClassScores]  # those with boxes
    curves: dict[str, np.ndarray]  # for these, the precision [10 IoU thresholds, 101 recalls]
    thresholds: np.ndarray  # [T, 4] falling score, and the precision, recall and F1 from it up, at IoU 0.5
    geometries: dict[str, int] = field(default_factory=dict)  # those that were scored beside the boxes, and their caps
    score_threshold: float = -np.inf  # the model's, if known. Nothing under it was scored

    @property
    def aps(self) -> dict[str, float]:
        """The AP of the boxes and of each geometry that has one, by its name in `metrics`."""
        names = ["AP", *(f"{name}_AP" for name in self.geometries)]
        return {name: self.metrics[name] for name in names if self.metrics[name] is not None}

    @property
    def main_metric(self) -> str:
        """The name of the metric by which the best weights are chosen."""
        return next((name for name in self.aps if name != "AP"), "AP")

    @property
    def lost_classes(self) -> list[str]:
        """Those of which the common threshold keeps less than a third of what their own does."""
        return [name for name, one in self.classes.items() if 3 * one.common_recall < one.recall]

    @property
    def best_threshold(self) -> float | None:
        """The `model.score_threshold` that gives the best F1. None if no detection is right."""
        lowest_kept = self.metrics["best_f1_threshold"]
        return None if lowest_kept is None else self.threshold_keeping(lowest_kept)

    def threshold_keeping(self, score: float) -> float:
        """Return a short number halfway between this score and the next lower one. A model keeps what is above it.

        After an easy or small split that gap is wide, and its upper end would lose most objects of other images.
        """
        levels = self.thresholds[:, 0]
        below = float(levels[levels < score].max(initial=0 if score > 0 else score - 1))
        for digits in range(4, 8):
            threshold = round((below + score) / 2, digits)
            if below <= threshold and np.float32(threshold) < np.float32(score):
                return max(threshold, self.score_threshold)
        return max(below, self.score_threshold)

    def above(self, threshold: float) -> tuple[float, float, float]:
        """Return the precision, recall and F1 under this `model.score_threshold`."""
        rows = self.thresholds[self.thresholds[:, 0] > threshold]
        precision, recall, f1 = rows[-1, 1:].tolist() if len(rows) else (0.0, 0.0, 0.0)
        return precision, recall, f1
