"""report.html: an evaluation's errors as one page that needs no other file. The template beside this lays it out."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from detector.datasets.annotations import Annotations, corners
from detector.errors import UserError
from detector.loading.decoding import DecodedImage
from detector.portable.masks import Masks
from detector.portable.pixels import ReadOptions
from detector.reports.mask_pictures import draw_masks
from detector.reports.score_tables import threshold_advice
from detector.runtime.files import write_text
from detector.scoring.scores import Scores

_MATRIX_CLASSES, _SUSPECTS = 20, 24  # on the page; errors.json has all
_PICTURE_SIDE, _CROP_SIDE = 720, 260
_RIGHT, _WRONG, _LABEL, _FOUND = (57, 217, 138), (255, 107, 129), (255, 210, 63), (76, 201, 240)  # as in the template

Coloured = Sequence[tuple[dict[str, Any], tuple[int, ...]]]  # objects of errors.json, each with its colour


def write_page(errors: dict[str, Any], scores: Scores, val: Annotations, folder: Path, options: ReadOptions) -> None:
    """Write the page. `val` supplies the images, where they can be read. pr_curves.png must be in the folder."""
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True)
    suspects = errors["label_errors"][:_SUSPECTS]
    text = template.render(
        errors=errors,
        metrics=scores.metrics,
        source=Path(*val.source.parts[-2:]),  # the page gets passed on, and the rest tells of the user's machine
        image_count=len(val),
        advice=threshold_advice(scores),
        curves=_data_url("png", (folder / "pr_curves.png").read_bytes()),
        matrix=_matrix(errors["classes"], np.array(errors["confusion"])),
        worst=[(one, _worst_pictures(val, options, one)) for one in errors["worst_images"]],
        suspects=[(one, _suspect_picture(val, options, one)) for one in suspects],
        file_name=lambda one: Path(one["file_name"]).name,
    )
    write_text(folder / "report.html", text)


def _matrix(classes: list[str], counts: np.ndarray) -> dict[str, Any]:
    """Cut the confusion matrix down to the classes with the most errors. Any others share a row and a column."""
    errors = (counts.sum(0) + counts.sum(1) - 2 * counts.diagonal())[:-1]
    used = np.flatnonzero((counts.sum(0) + counts.sum(1))[:-1])
    shown = np.sort(used[np.argsort(-errors[used], kind="stable")[:_MATRIX_CLASSES]])
    others = len(used) - len(shown)
    places = np.full(len(counts), len(shown))
    places[shown], places[-1] = np.arange(len(shown)), len(shown) + bool(others)
    cells = np.zeros((places[-1] + 1,) * 2, int)
    rows, columns = counts.nonzero()
    np.add.at(cells, (places[rows], places[columns]), counts[rows, columns])
    names = [*(classes[index] for index in shown), *[f"{others:,} others"] * bool(others), "background"]
    return {"names": names, "rows": cells.tolist(), "own": len(shown)}


def _worst_pictures(val: Annotations, options: ReadOptions, image: dict[str, Any]) -> list[dict[str, Any] | None]:
    """Encode the image for its labels and for its detections. The two differ only in their masks."""
    sides = [[(one, _RIGHT if one["kind"] == "hit" else _WRONG) for one in image[key]] for key in ("truth", "found")]
    if val.segmentations is None:
        return [_picture(val, options, image["image"], [], [])] * 2
    return [_picture(val, options, image["image"], [], objects) for objects in sides]


def _suspect_picture(val: Annotations, options: ReadOptions, suspect: dict[str, Any]) -> dict[str, Any] | None:
    objects = [(one, colour) for one, colour in ((suspect["truth"], _LABEL), (suspect["found"], _FOUND)) if one]
    return _picture(val, options, suspect["image"], [one for one, _ in objects], objects)


def _picture(
    val: Annotations, options: ReadOptions, index: int, around: Sequence[dict[str, Any]], objects: Coloured
) -> dict[str, Any] | None:
    """Encode the whole image, or a square around some boxes. `window` is what it shows, as x, y, width, height."""
    limits = None if around else (_PICTURE_SIDE, _PICTURE_SIDE)
    try:
        pixels, reduction = DecodedImage.of(*val.decode(index, replace(options, size_limits=limits)))
    except UserError:
        return None
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    window = [0, 0, picture.width * reduction, picture.height * reduction]
    if around:
        points = corners(np.array([one["bbox"] for one in around])).reshape(-1, 2).clip(0, picture.size)
        side = min(max(64, round(1.8 * np.ptp(points, axis=0).max())), max(picture.size))
        spare = np.array(picture.size) - side
        left, top = ((points.min(0) + points.max(0) - side) / 2).clip(
            np.minimum(spare / 2, 0), np.maximum(spare, spare / 2)
        )
        window = [int(left), int(top), side, side]
        picture = picture.crop((int(left), int(top), int(left) + side, int(top) + side)).resize((_CROP_SIDE,) * 2)
    picture.thumbnail((_PICTURE_SIDE,) * 2)
    if masked := [(one["segmentation"], colour) for one, colour in objects if "segmentation" in one]:
        x, y, width, height = window
        masks = Masks.from_rle([rle for rle, _ in masked], tuple(masked[0][0]["size"]))
        shown = masks.crop(x, y, x + width, y + height).resize(picture.height, picture.width)
        draw_masks(picture, shown, [colour for _, colour in masked])
    picture.save(file := io.BytesIO(), "JPEG", quality=80)
    return {"url": _data_url("jpeg", file.getvalue()), "window": window}


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
