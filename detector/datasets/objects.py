"""The record that holds objects from the reader to the batch, and the arithmetic of their boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

SAME_OBJECT_IOU = 0.5  # as in scoring
_BLOCK = 256  # boxes whose overlaps are computed at once


class Objects(dict[str, Any]):
    """Columns by name, each with a row for every object. Selecting and joining carry them all.

    A column is an array, or a class that is indexed like one and has a static `concatenate`.
    """

    def select(self, rows: np.ndarray | slice) -> "Objects":
        return Objects({name: column[rows] for name, column in self.items()})

    @staticmethod
    def join(parts: Sequence["Objects"]) -> "Objects":
        """Put the rows of several records, which have the same columns, one after another."""
        return Objects(
            {
                name: getattr(column, "concatenate", np.concatenate)([part[name] for part in parts])
                for name, column in parts[0].items()
            }
        )


def corners(xywh: np.ndarray) -> np.ndarray:
    return np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1)


def box_areas(xywh: np.ndarray) -> np.ndarray:
    return xywh[:, 2:].clip(min=0).prod(1)


def best_overlaps(boxes: np.ndarray, others: np.ndarray, least_iou: float) -> np.ndarray:
    """Return for each box the index of the other that overlaps it most, or -1 if none reaches `least_iou`.

    Both are x, y, width, height. Only boxes that lie near each other along x are compared.
    """
    best = np.full(len(boxes), -1)
    own_order, order = boxes[:, 0].argsort(), others[:, 0].argsort()
    lefts = others[order, 0]
    for start in range(0, len(boxes), _BLOCK):
        block = own_order[start : start + _BLOCK]
        x, _, width, _ = boxes[block].T
        first, end = lefts.searchsorted([(x - width / least_iou).min(), (x + width).max()])
        if first < end:
            near = np.sort(order[first:end])  # so that the first wins a tie
            ious = coco_mask.iou(boxes[block], others[near], [0] * len(near))
            best[block] = np.where(ious.max(1) >= least_iou, near[ious.argmax(1)], -1)
    return best
