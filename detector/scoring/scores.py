"""A split's scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ClassScores:
    boxes: int  # without crowds
    AP: float
    AP50: float
    common_precision: float | None  # these two at the threshold with the best F1 over all classes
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
    thresholds: np.ndarray  # [T, 4] score threshold, precision, recall and F1 over all classes, at IoU 0.5

    @property
    def main_metric(self) -> str:
        """The name of the metric by which the best weights are chosen."""
        return "AP" if self.metrics.get("mask_AP") is None else "mask_AP"

    @property
    def lost_classes(self) -> list[str]:
        """Those of which the common threshold keeps less than a third of what their own does."""
        return [name for name, one in self.classes.items() if 3 * one.common_recall < one.recall]
