"""`detector check-data`: its report as text, JSON and two pictures."""

import math
import shlex
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from detector.autofit.anchor_fit import SMALL_BOX, Geometry, sample_sides
from detector.autofit.check_data import DataCheck, data_paths, inspect_data
from detector.config.keys import as_overrides
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.datasets.annotations import Annotations
from detector.datasets.shapes import SHAPES_NAMES, shapes_in
from detector.portable.images import picture_options
from detector.portable.pixels import ReadOptions, as_picture
from detector.reports.pictures import class_colour, draw_boxes, font, printable
from detector.reports.shape_pictures import draw_rows
from detector.runtime.files import atomic_write, write_json
from detector.runtime.outputs import Outputs
from detector.scoring.geometries import labelled_fields
from detector.weights.pretrained import starting_classes

_NAMES = ("check.json", "box_sizes.png", "samples.jpg")
_MOST_ROWS = 100  # of the printed table of classes
_THUMBNAIL_SIDE, _CAPTION_HEIGHT = 480, 22
_COLUMNS, _ROWS = 4, {"train": 3, "val": 1}


def run_check(resolved: Resolved[RunConfig]) -> tuple[dict[str, Any], str]:
    """Check the data and write the report's files. Return what check.json holds, and the text to print."""
    config, data = resolved.config, resolved.config.data
    generates = data.generate and not data.train
    names = (*_NAMES, *SHAPES_NAMES) if generates else _NAMES
    with Outputs(config.output, "check-data", names, data_paths(data)) as outputs:
        if generates:
            train, val = shapes_in(outputs, config.model.masks)
            data = replace(data, train=str(train.absolute()), val=data.val or str(val.absolute()))
        check = inspect_data(resolved, data, starting_classes(resolved.config))
        options = picture_options(check.resolved.config.model)
        sheet = _draw_sheet(check.splits, options, np.random.default_rng(config.seed))
        with outputs.writing("check.json") as path:
            write_json(path, check.content())
        with outputs.writing("box_sizes.png") as path, atomic_write(path) as partial:
            _plot_box_sizes(_models(check), check.splits["train"]).savefig(partial, format="png", dpi=110)
        with outputs.writing("samples.jpg") as path, atomic_write(path) as partial:
            sheet.save(partial, "JPEG", quality=90, subsampling=0)
    return check.content(), f"{_describe(check)}\n\nWrote check.json, box_sizes.png and samples.jpg in {outputs.folder}"


def _models(check: DataCheck) -> dict[str, ModelConfig]:
    """Return by their titles the model as it is configured, and as it is fitted if that differs."""
    config = check.resolved.config
    titles = ("Before autofit", "With autofit") if config.autofit else ("As configured", "With the overrides")
    return dict(zip(titles, (config.model, check.fitted))) if check.overrides else {"As configured": config.model}


def _describe(check: DataCheck) -> str:
    config, counts, problems, train = check.resolved.config, check.counts, check.problems, check.splits["train"]
    overrides = as_overrides(check.overrides)
    lines = [f"{name}: {c['images']:,} images, {c['boxes']:,} boxes, from {c['source']}" for name, c in counts.items()]
    if counts["train"]["masks"]:
        use = "" if config.model.masks else " model.masks=true trains on them."
        lines.append(
            f"Objects with a mask: {counts['train']['masks']:,} in train, {counts['val']['masks']:,} in val.{use}"
        )
    lines += ["", f"{'train':>9} {'val':>9}  class"]
    rows = [(count, counts["val"]["per_class"][name], name) for name, count in counts["train"]["per_class"].items()]
    shown = rows if len(rows) <= _MOST_ROWS else sorted(rows, key=lambda row: -row[0])[:_MOST_ROWS]
    lines += ["{:>9,} {:>9,}  {}".format(*row) for row in shown]
    if len(shown) < len(rows):
        lines.append(f"These are the {len(shown)} largest of {len(rows):,} classes. check.json has all.")
    lines += ["", "Problems and notes:" if problems else "No problems.", *(f"  {line}" for line in problems), ""]
    lines.append(f"Recipe: {check.resolved.layers.recipe_note}")
    lines += [f"{title}: {_describe_fit(model, train)}." for title, model in _models(check).items()]
    if overrides:
        lines.append("train sets these by itself:" if config.autofit else "To use them, add to train:")
        lines.append("  " + " ".join(map(shlex.quote, overrides)))
    else:
        lines.append("Training will change no anchors, tiles or caps.")
    if config.autofit and config.train.minutes:
        lines.append(
            "With train.minutes it also measures its speed, and fits the size, the tiles and the augmentation."
        )
    return "\n".join(lines)


def _describe_fit(model: ModelConfig, train: Annotations) -> str:
    geometry, (box_sides, image_sides) = Geometry.of(model), sample_sides(train, model.tile)
    matched = geometry.matched(box_sides, image_sides).mean()
    small = (geometry.resized(box_sides, image_sides).prod(1) < SMALL_BOX**2).mean()
    if model.first_stage != "rpn":
        return f"{small:.0%} of the boxes are under {SMALL_BOX} px, and the first stage needs no anchors"
    return f"{matched:.0%} of the boxes have an anchor at IoU 0.5, {small:.0%} are under {SMALL_BOX} px"


def _plot_box_sizes(models: dict[str, ModelConfig], train: Annotations) -> Figure:
    figure = Figure(figsize=(6.4 * len(models), 6.4), layout="constrained")
    panels = figure.subplots(1, len(models), squeeze=False, sharex=True, sharey=True)[0]
    for axes, (title, model) in zip(panels, models.items()):
        geometry, (box_sides, image_sides) = Geometry.of(model), sample_sides(train, model.tile)
        sides, anchors = geometry.resized(box_sides, image_sides), geometry.anchors().reshape(-1, 2)
        matched = geometry.matched(box_sides, image_sides)
        kinds = [(matched, "C0", "boxes with an anchor"), (~matched, "C1", "boxes without")]
        has_anchors = model.first_stage == "rpn"
        for mask, colour, label in kinds if has_anchors else [(np.ones_like(matched), "C0", "boxes")]:
            axes.scatter(sides[mask, 1], sides[mask, 0], 9, colour, alpha=0.5, linewidths=0, label=label)
        if has_anchors:
            axes.scatter(anchors[:, 1], anchors[:, 0], 70, "k", marker="+", label="anchors")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        resizing = f"short side {geometry.min_size}, long side at most {geometry.max_size}"
        resizing = f"tiles of {model.tile} px, resized to {model.min_size}" if model.tile else resizing
        axes.set_title(f"{title}: {resizing}\n{_describe_fit(model, train)}", fontsize=10)
        axes.set(xlabel="width after resizing (px)", ylabel="height after resizing (px)")
        axes.grid(alpha=0.25)
        axes.legend(loc="upper left")
    return figure


def _draw_sheet(splits: dict[str, Annotations], options: ReadOptions, random: np.random.Generator) -> Image.Image:
    picks = [
        (name, split, int(index))
        for name, split in splits.items()
        for index in random.permutation(len(split))[: _ROWS[name] * _COLUMNS]
    ]
    thumbnails = [_thumbnail(split, index, options) for _, split, index in picks]
    row_height = max(thumbnail.height for thumbnail in thumbnails) + _CAPTION_HEIGHT
    size = (min(len(thumbnails), _COLUMNS) * (_THUMBNAIL_SIDE + 4), math.ceil(len(thumbnails) / _COLUMNS) * row_height)
    sheet = Image.new("RGB", size, "white")
    for position, ((name, split, index), thumbnail) in enumerate(zip(picks, thumbnails)):
        left, top = position % _COLUMNS * (_THUMBNAIL_SIDE + 4), position // _COLUMNS * row_height
        sheet.paste(thumbnail, (left, top + _CAPTION_HEIGHT))
        caption = f"{name}: {printable(split.path(index).name, index + 1)}"
        ImageDraw.Draw(sheet).text((left + 2, top + 4), caption, fill="black", font=font(13))
    return sheet


def _thumbnail(split: Annotations, index: int, options: ReadOptions) -> Image.Image:
    """Resize an image and then draw its boxes and shapes, so that their names stay sharp."""
    image = as_picture(split.decode(index, options)[0])
    scale = _THUMBNAIL_SIDE / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    boxes, labels = split.targets(index)
    own = np.arange(*split.starts[index : index + 2])
    own = own[~split.crowds[own]].tolist()
    colours = [class_colour(int(split.category_labels[split.box_categories[box]])) for box in own]
    height, width = split.size(index)  # the shapes go under the boxes, which are to be checked too
    draw_rows(image, [labelled_fields(split, box) for box in own], colours, (height, width), (0, 0, width, height))
    return draw_boxes(torch.from_numpy(np.array(image)).permute(2, 0, 1), boxes * scale, labels, split.classes)
