"""Merging and selecting a model's classes by `data.rename` and `data.classes`."""

from collections.abc import Collection, Sequence

import numpy as np

from detector.config.data import DataConfig
from detector.datasets.annotations import clean_name
from detector.datasets.classes import positions_of
from detector.datasets.problems import some
from detector.errors import UserError
from detector.portable.detections import Detections


class ClassChoice:
    """The keys may also name `others`, which are not the model's, as long as one of its own classes is left."""

    def __init__(self, model_classes: Sequence[str], keys: DataConfig, others: Collection[str] = ()) -> None:
        own, rename = list(map(clean_name, model_classes)), renaming(keys)
        self.renamed = renamed = [rename.get(name, name) for name in own]
        wanted = list(dict.fromkeys(clean_name(str(name)) for name in keys.classes or renamed))
        self.names = [name for name, place in zip(wanted, positions_of(wanted, renamed)) if place >= 0]
        further = {rename.get(name, name) for name in others} if self.names else set()
        for key, unknown, known in (
            ("rename", rename.keys() - {*own, *others}, own),
            ("classes", set(wanted) - {*renamed, *further}, [*dict.fromkeys(renamed)]),
        ):
            if unknown:
                has = some(known, most=100)
                raise UserError(f"data.{key}: the model has no class {some(sorted(unknown))}. It has {has}.")
        self.labels = positions_of(renamed, self.names) + 1  # for each of the model's classes; 0 if it is left out
        self._sizes = np.bincount(self.labels)
        self.most_merged = int(self._sizes[1:].max())
        # Of merged classes, the one that has kept its name stands for all, or else the first.
        places = {renamed[k]: k for k in sorted(range(len(own)), key=lambda k: (own[k] == renamed[k], -k))}
        self.model_labels = np.array([places[name] + 1 for name in self.names])

    def apply(self, found: Detections, nms_iou: float) -> Detections:
        """Keep the chosen classes, each under one of `model_labels`. What merged classes both found is there once."""
        labels = self.labels[found.labels - 1]
        rows = np.flatnonzero(labels)
        if self.most_merged > 1:
            groups = np.where(self._sizes[labels[rows]] > 1, labels[rows], -1 - rows)  # the others have had their NMS
            merged = Detections(found.boxes[rows], found.scores[rows], groups, rows=rows)
            rows = merged.without_duplicates(nms_iou, across_classes=False).extra["rows"]
        return found.select(rows).with_columns(labels=self.model_labels[labels[rows] - 1])


def renaming(keys: DataConfig | None) -> dict[str, str]:
    return {clean_name(str(old)): clean_name(str(new)) for old, new in ((keys and keys.rename) or {}).items()}
