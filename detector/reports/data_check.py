"""`detector check-data`: what training would see, as text, JSON and two pictures."""

import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from detector.config.keys import as_typed
from detector.config.training import RunConfig
from detector.data.anchor_fit import SMALL_BOX, Geometry, sample_sides, suggest
from detector.data.annotations import Annotations
from detector.data.problems import Problems, some
from detector.data.shapes import generate_shapes
from detector.data.splits import load_splits
from detector.data.verify import crowding_warning
from detector.reports.pictures import draw_boxes, font, printable
from detector.runtime.files import atomic_write, write_json
from detector.runtime.paths import output_folder

_HANDFUL = 10  # boxes of a class
_TILE, _CAPTION, _COLUMNS, _ROWS = 480, 22, 4, {"train": 3, "val": 1}


def check_data(config: RunConfig) -> str:
    """Write check.json, box_sizes.png and samples.jpg into the output folder, and return the report to print."""
    data, output = config.data, None
    if data.generate and not data.train:
        output = output_folder(config.output)
        train, val = generate_shapes(output / "data")
        data = replace(data, train=str(train.absolute()), val=data.val or str(val.absolute()))
    loaded = load_splits(data, config.seed, decode=True).with_contrast(config.model.contrast or "stretch")
    splits = {"train": loaded.train, "val": loaded.val}
    counts = {name: _count(split) for name, split in splits.items()}
    problems = loaded.problems + _thin_classes(counts["train"]["per_class"], counts["val"]["per_class"])
    for name, split in splits.items():
        problems += _duplicates(split).lines(name)
        if warning := crowding_warning(split, config.model):
            problems.append(f"{name}: {warning}")

    random, model = np.random.default_rng(config.seed % 2**64), config.model
    sides = sample_sides(loaded.train, model.tile, random)
    current = Geometry.of(model)
    better = suggest(current, *sides)
    changes = {key: value for key, value in asdict(better).items() if value != getattr(current, key)}
    overrides = [f"model.{key}={as_typed(value)}" for key, value in changes.items()]
    geometries = {"As configured": current} | ({"With the overrides": better} if overrides else {})

    output = output or output_folder(config.output)
    write_json(output / "check.json", {**counts, "problems": problems, "overrides": overrides})
    _plot_box_sizes(geometries, *sides, output / "box_sizes.png")
    _draw_sheet(splits, random, output / "samples.jpg")
    lines = [f"{name}: {c['images']:,} images, {c['boxes']:,} boxes, from {c['source']}" for name, c in counts.items()]
    lines += ["", f"{'train':>9} {'val':>9}  class"]
    for name, count in counts["train"]["per_class"].items():
        lines.append(f"{count:>9,} {counts['val']['per_class'][name]:>9,}  {name}")
    lines += ["", "Problems and notes:" if problems else "No problems.", *(f"  {line}" for line in problems), ""]
    lines += [f"{title}: {_describe_fit(geometry, *sides)}." for title, geometry in geometries.items()]
    lines.append(
        "  " + " ".join(map(shlex.quote, overrides)) if overrides else "These sizes and anchors suit the boxes."
    )
    return "\n".join([*lines, "", f"Wrote check.json, box_sizes.png and samples.jpg in {output}"])


def _count(split: Annotations) -> dict[str, Any]:
    _, labels, usable = split.all_targets()
    per_class = np.bincount(labels[usable], minlength=len(split.classes) + 1)[1:]
    return {
        "source": str(split.source),
        "images": len(split),
        "boxes": int(usable.sum()),
        "crowds": int(split.crowds.sum()),
        "classes": list(split.classes),
        "per_class": dict(zip(split.classes, per_class.tolist())),
    }


def _thin_classes(train: dict[str, int], val: dict[str, int]) -> list[str]:
    kinds = {
        "train: classes without boxes, which cannot be learnt": [name for name in train if train[name] == 0],
        f"train: classes with under {_HANDFUL} boxes, too few to learn well": [
            f"{name} ({count})" for name, count in train.items() if 0 < count < _HANDFUL
        ],
        "val: classes with no boxes in val, which are not scored": [
            name for name in train if train[name] and not val[name]
        ],
    }
    return [f"{kind}: {some(names)}" for kind, names in kinds.items() if names]


def _duplicates(split: Annotations) -> Problems:
    """Count the boxes that all but cover an earlier one of their image."""
    problems = Problems()
    for index in np.flatnonzero(np.diff(split.starts) > 1).tolist():
        boxes, labels = split.targets(index)
        for start in range(0, len(boxes), 1000):  # in blocks, to bound the memory for crowded images
            repeats = (box_iou(boxes[start : start + 1000], boxes) >= 0.95).tril(start - 1)
            same_class = labels[start : start + 1000, None] == labels
            for kind, pairs in (
                ("of the same class", repeats & same_class),
                ("with another class", repeats & ~same_class),
            ):
                if count := int(pairs.any(1).sum()):
                    problems.add(f"duplicate boxes {kind} (IoU 0.95 or more), kept", split.path(index).name, count)
    return problems


def _describe_fit(geometry: Geometry, box_sides: np.ndarray, image_sides: np.ndarray) -> str:
    matched = geometry.matched(box_sides, image_sides).mean()
    small = (geometry.resized(box_sides, image_sides).prod(1) < SMALL_BOX**2).mean()
    return f"{matched:.0%} of the boxes have an anchor at IoU 0.5, {small:.0%} are under {SMALL_BOX} px"


def _plot_box_sizes(
    geometries: dict[str, Geometry], box_sides: np.ndarray, image_sides: np.ndarray, path: Path
) -> None:
    figure = Figure(figsize=(6.4 * len(geometries), 6.4), layout="constrained")
    panels = figure.subplots(1, len(geometries), squeeze=False, sharex=True, sharey=True)[0]
    for axes, (title, geometry) in zip(panels, geometries.items()):
        sides, anchors = geometry.resized(box_sides, image_sides), geometry.anchors().reshape(-1, 2)
        matched = geometry.matched(box_sides, image_sides)
        for mask, colour, label in ((matched, "C0", "boxes with an anchor"), (~matched, "C1", "boxes without")):
            axes.scatter(sides[mask, 1], sides[mask, 0], 9, colour, alpha=0.5, linewidths=0, label=label)
        axes.scatter(anchors[:, 1], anchors[:, 0], 70, "k", marker="+", label="anchors")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        resizing = f"short side {geometry.min_size}, long side at most {geometry.max_size}"
        axes.set_title(f"{title}: {resizing}\n{_describe_fit(geometry, box_sides, image_sides)}", fontsize=10)
        axes.set(xlabel="width after resizing (px)", ylabel="height after resizing (px)")
        axes.grid(alpha=0.25)
        axes.legend(loc="upper left")
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi=110)


def _draw_sheet(splits: dict[str, Annotations], random: np.random.Generator, path: Path) -> None:
    picks = [
        (name, split, int(index))
        for name, split in splits.items()
        for index in random.permutation(len(split))[: _ROWS[name] * _COLUMNS]
    ]
    tiles = [_tile(split, index) for _, split, index in picks]
    row_height = max(tile.height for tile in tiles) + _CAPTION
    size = (min(len(tiles), _COLUMNS) * (_TILE + 4), math.ceil(len(tiles) / _COLUMNS) * row_height)
    sheet = Image.new("RGB", size, "white")
    for position, ((name, split, index), tile) in enumerate(zip(picks, tiles)):
        left, top = position % _COLUMNS * (_TILE + 4), position // _COLUMNS * row_height
        sheet.paste(tile, (left, top + _CAPTION))
        caption = f"{name}: {printable(split.path(index).name, index + 1)}"
        ImageDraw.Draw(sheet).text((left + 2, top + 4), caption, fill="black", font=font(13))
    with atomic_write(path) as partial:
        sheet.save(partial, "JPEG", quality=90, subsampling=0)


def _tile(split: Annotations, index: int) -> Image.Image:
    """Resized before the boxes are drawn, so that their names stay sharp."""
    image = Image.fromarray(split.read_image(index).permute(1, 2, 0).numpy())
    scale = _TILE / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    boxes, labels = split.targets(index)
    return draw_boxes(torch.from_numpy(np.array(image)).permute(2, 0, 1), boxes * scale, labels, split.classes)
