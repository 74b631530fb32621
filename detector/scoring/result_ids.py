"""Which image and class each row of a results file means. Other programs number both in their own ways."""

import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from hotcoco.primitives import bbox_iou

from detector.datasets.annotations import Annotations, Category, clean_name
from detector.datasets.locate import path_parts, stem_of
from detector.datasets.parsing import Id, id_key, id_order
from detector.datasets.problems import some
from detector.datasets.readers.coco_records import Records
from detector.errors import UserError

LEFT_OUT = -1

_FIRST_NUMBERS = {"from_0": 0, "from_1": 1}
_MOST_WITNESSES = 300  # rows of one image that tell the numbering


def images_of(results: Records, split: Annotations) -> np.ndarray:
    """Find each row's image in the split, by `file_name` if all rows have one, or else by `image_id`."""
    by_id = _positions([[split.image_id(index)] for index in range(len(split))])
    names = results.column("file_name")
    if not names or not all(isinstance(name, str) for name in names):
        fix = "Score against the split that they were made for, or give each a file_name."
        return results.lookup("image_id", by_id, f"the images of {split.source}", fix)
    candidates = _images_by_name(set(names), split)
    if not any(candidates.values()):
        raise UserError(f"{results.path}: no file_name, such as {names[0]}, is an image of {split.source}.")
    images = np.full(len(names), LEFT_OUT)
    for row, (name, image_id) in enumerate(zip(names, results.column("image_id"))):
        if len(candidates[name]) == 1:
            images[row] = candidates[name][0]
        elif candidates[name]:
            images[row] = by_id.get(id_key(image_id), LEFT_OUT)
            if images[row] not in candidates[name]:
                raise results.error(row, f"has the file_name {name}, which fits several images. Add its folder.")
    results.problems.add_where("rows for images outside the split, left out", images == LEFT_OUT, names.__getitem__)
    return images


def categories_of(
    results: Records, split: Annotations, images: np.ndarray, boxes: np.ndarray, numbering: str
) -> np.ndarray:
    """Find each row's category, by `category_name` if all rows have one, or else by `category_id` and `numbering`."""
    names = results.column("category_name")
    if numbering == "auto" and all(isinstance(name, str) for name in names):
        by_name = {category.name: index for index, category in enumerate(split.categories)}
        categories = np.array([by_name.get(clean_name(name), LEFT_OUT) for name in names], np.int64)
        if not names or (categories != LEFT_OUT).any():
            results.problems.add_where("rows of other classes, left out", categories == LEFT_OUT, names.__getitem__)
            return categories

    everything = [*split.categories, *split.left_out]
    numberings = _numberings(everything)
    if numbering == "auto":
        numbering = _likeliest(numberings, results, split, images, boxes)
    fix = "If they count the classes in order, set numbering=from_0 or from_1. Add a missing class to the annotations."
    categories = results.lookup("category_id", numberings[numbering], f"the categories of {split.source}", fix)
    return np.where(categories < len(split.categories), categories, LEFT_OUT)  # the rest are not in data.classes


def _images_by_name(names: set[str], split: Annotations) -> dict[str, list[int]]:
    """Find for each name the images whose paths end most like it, unless another name fits them better."""
    paths = list(map(os.fsdecode, split.paths))
    by_ending = defaultdict(list)
    for index, path in enumerate(paths):
        for ending in _endings(path):
            by_ending[ending].append(index)
    claims = defaultdict(list)
    for name in sorted(names):
        if shared := [ending for ending in _endings(name) if ending in by_ending]:
            claims[shared[-1]].append(name)
    found: dict[str, list[int]] = {name: [] for name in names}
    for index, path in enumerate(paths):
        if claimed := [ending for ending in _endings(path) if ending in claims]:
            best = claims[claimed[-1]]
            if len(best) > 1:
                raise UserError(f"detections: {some(best)} all fit {path}. Predict on the split's images alone.")
            found[best[0]].append(index)
    return found


def _endings(path: str) -> list[tuple[str | None, ...]]:
    """Return ever more exact ends of a path: with more of its folders, and each first without its suffix."""
    *folders, name = path_parts(path) or [""]
    counts = range(len(folders) + 1)
    return [(*folders[len(folders) - count :], stem_of(path), exact) for count in counts for exact in (None, name)]


def _numberings(categories: Sequence[Category]) -> dict[str, dict[Id | None, int]]:
    """Return for each way of numbering the category that each number means."""
    by_id = _positions([[category.id, *category.merged_ids] for category in categories])
    in_order = [by_id[key] for key in sorted(by_id, key=id_order)]
    return {"ids": by_id} | {name: dict(enumerate(in_order, first)) for name, first in _FIRST_NUMBERS.items()}


def _likeliest(
    numberings: dict[str, dict], results: Records, split: Annotations, images: np.ndarray, boxes: np.ndarray
) -> str:
    """Choose the split's own ids, unless the rows that lie on its boxes clearly fit another numbering better."""
    numbers = list(map(id_key, results.column("category_id")))
    possible = {name: known for name, known in numberings.items() if set(numbers) <= set(known)}
    if all(known == numberings["ids"] for known in possible.values()):
        return "ids"
    pairs = _best_rows(results, split, images, boxes)
    agreed = {name: sum(known[numbers[row]] == truth for row, truth in pairs) for name, known in possible.items()}
    best = max(agreed, key=agreed.__getitem__)
    # Ids that exist give way only to several boxes, since a model may just be wrong.
    needed = 2 * agreed["ids"] + 2 if "ids" in agreed else 1
    if agreed[best] < needed or 2 * agreed[best] <= len(pairs):
        return "ids"
    kind = f"category ids that count the classes in order, read as numbering={best} (numbering=ids keeps them)"
    results.problems.add(kind, f"then {agreed[best]:,} of {len(pairs):,} found boxes have their class")
    return best


def _best_rows(results: Records, split: Annotations, images: np.ndarray, boxes: np.ndarray) -> list[tuple[int, int]]:
    """Return for each true box that a row covers at IoU 0.5 the most confident such row, and the box's category."""
    by_score, pairs = np.argsort(-results.numbers("score"), kind="stable"), []
    rows_of = defaultdict(list)
    for row in by_score[images[by_score] != LEFT_OUT].tolist():
        rows_of[images[row]].append(row)
    for image, all_rows in rows_of.items():
        rows, truths = all_rows[:_MOST_WITNESSES], slice(*split.starts[image : image + 2])
        covers = bbox_iou(split.boxes[truths], boxes[rows], [False] * len(rows)) >= 0.5  # [truths, rows]
        pairs += [(rows[hit.argmax()], truth) for truth, hit in zip(split.box_categories[truths], covers) if hit.any()]
    return pairs


def _positions(spellings: Sequence[Sequence[Id]]) -> dict[Id | None, int]:
    return {key: index for index, ids in enumerate(spellings) for key in map(id_key, ids) if key is not None}
