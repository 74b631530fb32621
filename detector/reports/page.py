"""report.html: an evaluation's errors as one page that needs no other file. The template beside this lays it out."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.objects import corners
from detector.errors import UserError
from detector.loading.decoding import DecodedImage, to_picture
from detector.portable.pixels import ReadOptions
from detector.reports.shape_pictures import DRAWN, draw_rows
from detector.scoring.analysis import confusion
from detector.scoring.matching import Matches
from detector.scoring.scores import Scores

_MATRIX_CLASSES, _SUSPECTS = 20, 50  # on the page; errors.json has more
_PICTURE_SIDE, _CROP_SIDE = 720, 260
_RIGHT, _WRONG, _LABEL, _FOUND = (57, 217, 138), (255, 107, 129), (255, 210, 63), (76, 201, 240)  # as in the template

Coloured = Sequence[tuple[dict[str, Any], tuple[int, ...]]]  # objects of errors.json, each with its colour


def render_page(
    val: Annotations,
    scores: Scores,
    matches: Matches,
    errors: dict[str, Any],
    curves: bytes,
    warnings: Sequence[str],
    options: ReadOptions,
    checkpoint: str | None,
) -> str:
    """`val` supplies the images, where they can be read, and `curves` is a PNG file."""
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        checkpoint=checkpoint,
        errors=errors,
        metrics=scores.metrics,
        geometries=scores.geometries,
        is_painted=lambda one: any(one.get(kind.key) for kind in DRAWN.values() if kind.outlines),
        best_threshold=scores.best_threshold,
        lost=set(errors["lost_classes"]),
        source=Path(*val.source.parts[-2:]),  # the page gets passed on, and the rest tells of the user's machine
        image_count=len(val),
        warnings=warnings,
        curves=_data_url("png", curves),
        matrix=_matrix(*confusion(val, matches, errors["threshold"], _MATRIX_CLASSES)),
        worst=[(one, _worst_pictures(val, options, one)) for one in errors["worst_images"]],
        suspects=[(one, _suspect_picture(val, options, one)) for one in errors["label_errors"][:_SUSPECTS]],
        file_name=lambda one: Path(one["file_name"]).name,
    )


def _matrix(classes: list[str], counts: np.ndarray) -> dict[str, Any]:
    """Leave out the empty classes. The first `own` of the rest are each one class."""
    used = np.flatnonzero(counts[:, :-1].any(0) | counts[:-1].any(1))
    rows = [*used, len(classes)]
    names = [*(classes[index] for index in used), "background"]
    return {"names": names, "rows": counts[np.ix_(rows, rows)].tolist(), "own": (used < _MATRIX_CLASSES).sum()}


def _worst_pictures(val: Annotations, options: ReadOptions, image: dict[str, Any]) -> list[dict[str, Any] | None]:
    """Encode the image for its labels and for its detections. The two differ only in what is painted in."""
    sides = [[(one, _RIGHT if one["kind"] == "hit" else _WRONG) for one in image[key]] for key in ("truth", "found")]
    if not any(kind.key in one for objects in sides for one, _ in objects for kind in DRAWN.values()):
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
    picture = to_picture(pixels)
    size = picture.height * reduction, picture.width * reduction
    window = [0, 0, *size[::-1]]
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
    draw_rows(picture, [one for one, _ in objects], [colour for _, colour in objects], size, window)
    picture.save(file := io.BytesIO(), "JPEG", quality=80)
    return {"url": _data_url("jpeg", file.getvalue()), "window": window}


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
