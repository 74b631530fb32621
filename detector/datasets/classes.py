"""Classes by name: renaming and choosing them, and matching a split to a model."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from detector.config.data import DataConfig
from detector.datasets.annotations import Annotations, Category, clean_name
from detector.datasets.parsing import id_key
from detector.datasets.problems import Problems, some
from detector.datasets.skeletons import Skeleton
from detector.errors import UserError


def choose_classes(annotations: Annotations, config: DataConfig, problems: Problems) -> Annotations:
    """Apply data.rename and then data.classes."""
    new_names = _new_names(config)
    names = [new_names.get(name, name) for name in annotations.classes]
    wanted = _wanted(config) or names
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
        with_renamed_gaps(annotations, config).with_columns(categories=box_categories),
        categories=tuple(kept.values()),
        classes=tuple(kept),
        left_out=tuple(category for name, category in renamed.items() if name not in kept),
    )
    _note_suspicious_names(chosen.classes, problems)
    return chosen.select_boxes(~dropped) if dropped.any() else chosen


def with_renamed_gaps(annotations: Annotations, config: DataConfig) -> Annotations:
    new_names = _new_names(config)
    return replace(annotations, gaps=tuple(frozenset(new_names.get(n, n) for n in gap) for gap in annotations.gaps))


def unknown_names(config: DataConfig, source: object, names: Sequence[str], starting: Sequence[str]) -> str | None:
    """Return the error if data.rename or data.classes name a class that neither the data nor the weights have."""
    new_names = _new_names(config)
    renamed = [*(new_names.get(name, name) for name in names), *map(clean_name, starting)]
    for key, given, known in (("rename", new_names, names), ("classes", _wanted(config), renamed)):
        if unknown := [name for name, place in zip(given, positions_of([*given], known)) if place < 0]:
            owner = "It and the starting weights have" if starting and key == "classes" else "It has"
            return f"data.{key}: {source} has no class {some(unknown)}. {owner} {some([*dict.fromkeys(known)])}."
    return None


def unlabelled_classes(class_lists: Sequence[Set[str]], config: DataConfig) -> list[frozenset[str]]:
    """Return for each set's class list the classes of the others that it does not label, by their new names.

    Names that data.rename merges are taken for synonyms, unless one set tells them apart. A set that has only some
    of that one's then labels only a part of the merged class.
    """
    new_names, wanted = _new_names(config), set(_wanted(config))
    parts: dict[frozenset[str], dict[str, set[str]]] = {frozenset(names): {} for names in class_lists}
    for names, own in parts.items():
        for name in names:
            own.setdefault(new_names.get(name, name), set()).add(name.casefold())
    ways = {(new, frozenset(old)) for own in parts.values() for new, old in own.items() if not wanted or new in wanted}
    gaps = {names: frozenset(new for new, old in ways if own.get(new, set()) < old) for names, own in parts.items()}
    return [gaps[frozenset(names)] for names in class_lists]


def with_kept_classes(train: Annotations, config: DataConfig, starting: Sequence[str], notes: list[str]) -> Annotations:
    """Add the starting weights' classes that data.classes names and no set labels."""
    available, own = set(map(clean_name, starting)), {category.name: category for category in train.categories}
    if not (kept := [name for name in _wanted(config) if name in available and name not in own]):
        return train
    notes.append(f"train: classes of the starting weights that no set labels, kept and not trained: {some(kept)}")
    ids = [id_key(id) for one in (*train.categories, *train.left_out) for id in (one.id, *one.merged_ids)]
    first_id = max([0, *(id for id in ids if isinstance(id, int))]) + 1
    own |= {name: Category(id, name) for id, name in enumerate(kept, first_id)}
    names = tuple(name for name in _wanted(config) if name in own)
    train = train.with_columns(categories=positions_of(train.classes, names)[train.box_categories])
    return replace(train, classes=names, categories=tuple(own[name] for name in names)).with_unlabelled(kept)


def unscored_labels(train: Annotations, val: Annotations) -> list[int]:
    """Return the labels that have boxes in train, and none in val."""
    _, labels, usable = train.all_targets()
    scored = {val.categories[index].name for index in np.unique(val.box_categories[~val.crowds])}
    return [label for label in np.unique(labels[usable]).tolist() if train.classes[label - 1] not in scored]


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


def match_keypoints(val: Annotations, skeleton: Skeleton, problems: list[str], key: str = "val") -> Annotations:
    """Give a split the model's keypoints, matched by name, and note those that the model lacks."""
    own = val.skeleton
    unknown = [name for name, place in zip(own.names, own.places_among(skeleton.names)) if place < 0]
    is_numbered = not (own.is_named and skeleton.is_named)
    if unknown and (is_numbered or len(unknown) == len(own.names)):
        raise UserError(
            f"data.{key}: the {len(own.names)} keypoints of {val.source} ({some(own.names)}) are not the model's "
            f"{len(skeleton.names)} ({some(skeleton.names)}).\nKeypoints are matched by name, or else by their order."
        )
    if unknown:
        problems.append(f"{key}: keypoints that the model does not have, left out: {some(unknown)}")
    return val.with_skeleton(skeleton)


def positions_of(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """Return each name's index in `among`, or -1."""
    positions = {name: index for index, name in enumerate(among)}
    return np.array([positions.get(name, -1) for name in names], np.int64)


def _new_names(config: DataConfig) -> dict[str, str]:
    return {clean_name(str(old)): clean_name(str(new)) for old, new in (config.rename or {}).items()}


def _wanted(config: DataConfig) -> list[str]:
    return list(dict.fromkeys(clean_name(str(name)) for name in config.classes or ()))


def _note_suspicious_names(classes: Sequence[str], problems: Problems) -> None:
    spellings = Counter(name.casefold() for name in classes)
    for name in classes:
        if spellings[name.casefold()] > 1:
            problems.add("classes that differ only in letter case, kept apart (data.rename merges them)", name)
        if is_background(name):
            problems.add("background categories, kept as a class (data.classes leaves them out)", name)
