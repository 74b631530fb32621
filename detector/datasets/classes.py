"""Classes by name: renaming and choosing them, and matching a split to a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.config.data import DataConfig
from detector.datasets.annotations import Annotations, Category, clean_name
from detector.datasets.problems import Problems, some
from detector.errors import UserError


def choose_classes(annotations: Annotations, config: DataConfig, problems: Problems, strict: bool) -> Annotations:
    """Apply data.rename and then data.classes. If `strict`, they may name only classes that the set has."""
    new_names = {clean_name(str(old)): clean_name(str(new)) for old, new in (config.rename or {}).items()}
    names = [new_names.get(name, name) for name in annotations.classes]
    wanted = list(dict.fromkeys(clean_name(str(name)) for name in config.classes or names))
    for key, given, known in (("rename", new_names, annotations.classes), ("classes", wanted, names)):
        if strict and (unknown := [name for name, place in zip(given, positions_of([*given], known)) if place < 0]):
            raise UserError(f"data.{key}: {annotations.source} has no class {some(unknown)}. It has {some(known)}.")

    renamed: dict[str, Category] = {}
    for name, category in zip(names, annotations.categories):
        if first := renamed.get(name):
            category = first._replace(merged_ids=(*first.merged_ids, category.id, *category.merged_ids))
        renamed[name] = category._replace(name=name)
    kept = {name: renamed[name] for name in wanted if name in renamed}
    box_categories = positions_of(names, [*kept])[annotations.box_categories]
    dropped = box_categories < 0
    problems.add_where("boxes left out by data.classes", dropped, lambda box: names[annotations.box_categories[box]])
    chosen = replace(
        annotations.with_columns(categories=box_categories),
        categories=tuple(kept.values()),
        classes=tuple(kept),
        left_out=tuple(category for name, category in renamed.items() if name not in kept),
    )
    _note_suspicious_names(chosen.classes, problems)
    return chosen.select_boxes(~dropped) if dropped.any() else chosen


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() in ("background", "bg")


def match_classes(val: Annotations, classes: Sequence[str], problems: list[str]) -> Annotations:
    """Give a val split the model's classes, matched by name, and note those that the model lacks."""
    if not val.categories:  # a bare list of images: its results carry the model's labels
        problems.append("val: the file names no categories, so results carry the model's labels, from 1")
        val = replace(val, categories=tuple(Category(label, clean_name(name)) for label, name in enumerate(classes, 1)))
    own_names = val.classes
    val = replace(val, classes=tuple(classes))
    if not val.category_labels.any():
        raise UserError(
            f"data.val: no class of {val.source} ({some(own_names)}) is among the model's ({some(classes)}).\n"
            "Classes are matched by name: set data.rename, or name another file."
        )
    counts = np.bincount(val.box_categories, minlength=len(val.categories))
    unknown = [
        f"{category.name} ({count:,} boxes)"
        for category, label, count in zip(val.categories, val.category_labels, counts)
        if label == 0
    ]
    if unknown:
        problems.append(f"val: classes that the model does not have, whose boxes count as missed: {some(unknown)}")
    return val


def positions_of(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """Return each name's index in `among`, or -1."""
    positions = {name: index for index, name in enumerate(among)}
    return np.array([positions.get(name, -1) for name in names], np.int64)


def _note_suspicious_names(classes: Sequence[str], problems: Problems) -> None:
    spellings = Counter(name.casefold() for name in classes)
    for name in classes:
        if spellings[name.casefold()] > 1:
            problems.add("classes that differ only in letter case, kept apart (data.rename merges them)", name)
        if is_background(name):
            problems.add("background categories, kept as a class (data.classes leaves them out)", name)
