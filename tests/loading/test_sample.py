"""Columns that the core knows nothing of reach the batch, each row with its object."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from detector.config.data import AugmentConfig
from detector.datasets.merging import merge
from detector.datasets.problems import Problems
from detector.loading import sample
from detector.loading.loader import TrainingBatches
from detector.portable.tiles import Tiling


@dataclass
class Centres:
    """A further kind of geometry."""

    points: np.ndarray  # [N, 3] x, y, and 1 unless a crop has cut the box

    def __getitem__(self, rows):
        return Centres(self.points[rows])

    @staticmethod
    def concatenate(parts):
        return Centres(np.concatenate([part.points for part in parts]))

    def moved(self, matrix):
        return Centres(self.points @ matrix.T)

    def cropped(self, size, boxes, cut):
        return Centres(self.points * ~cut[:, None]), boxes

    def batched(self, boxes):
        return {"centres": self.points}


@pytest.mark.parametrize("tiling", [None, Tiling(48, 0.25, 48)])
def test_a_new_column_and_a_new_geometry(write_voc, load, monkeypatch, tiling):
    monkeypatch.setitem(sample._GEOMETRIES, "centres", lambda points, split, size: Centres(points))
    sets = []
    for number, name in enumerate(["cat", "dog"], 1):
        write_voc(f"{name}/a", name, box=f"{10 * number} 20 {10 * number + 12} 30")
        columns = {"weights": np.array([10.0 * number]), "centres": np.array([[10.0 * number + 6, 25, 1]])}
        sets.append(load(name).train.with_columns(**columns))
    augment = AugmentConfig(vertical_flip=0.5, rotate90=0.5, jitter=(0.7, 2.0), mosaic=0.5)
    batches, whole = TrainingBatches(merge(sets, Problems(), True), augment, 48, 80, 0, 2, tiling=tiling), []
    for step in range(20):
        [batch] = batches.read(step)
        assert torch.equal(batch.columns["weights"], 10.0 * batch.gt_labels.double())
        boxes, centres = batch.gt_boxes[batch.gt_labels > 0], batch.columns["centres"][batch.gt_labels > 0].float()
        uncut = centres[:, 2] == 1
        torch.testing.assert_close(centres[uncut, :2], (boxes[uncut, :2] + boxes[uncut, 2:]) / 2)
        whole += uncut.tolist()
    assert sum(whole) > 20 and not all(whole)
