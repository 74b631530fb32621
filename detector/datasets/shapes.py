"""The demo's data set: coloured shapes on a textured background, written as COCO JSON."""

import colorsys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from detector.runtime.files import atomic_write, write_json
from detector.runtime.outputs import Outputs

Writing = Callable[[str], AbstractContextManager[Path]]  # gives the path for a file's name while that is written

SHAPES_NAMES = ("data/train/", "data/val/", "data/train.json", "data/val.json")
CLASSES = ("circle", "square", "triangle")
_SMOOTHING = 4  # shapes are drawn this many times larger, then shrunk
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_OUTLINES = {  # in the unit square
    "circle": 0.5 + 0.5 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1),
    "square": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    "triangle": np.array([(0, 1), (0.5, 0), (1, 1)]),
}


def shapes_in(outputs: Outputs, masks: bool, reuse: bool = False) -> tuple[Path, Path]:
    """Generate the set as part of a command's result, whose names include `SHAPES_NAMES`, or `reuse` a whole one."""
    train, val = outputs.folder / "data/train.json", outputs.folder / "data/val.json"
    if reuse and train.is_file() and val.is_file():  # the last to be written
        return train, val
    return generate_shapes(lambda name: outputs.writing(f"data/{name}"), masks=masks)


def generate_shapes(
    to: Path | Writing, train: int = 512, val: int = 64, size: int = 128, seed: int = 0, masks: bool = False
) -> tuple[Path, Path]:
    """Write both splits and return their annotation files. With `masks` they hold each shape's outline."""
    writing = to if callable(to) else lambda name: nullcontext(to / name)
    train_path = _write_split(writing, "train", train, size, seed, masks)
    return train_path, _write_split(writing, "val", val, size, seed, masks)


def _write_split(writing: Writing, split: str, count: int, size: int, seed: int, masks: bool) -> Path:
    random = np.random.default_rng([seed % 2**64, split == "val"])
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id in range(1, count + 1):
        image = _background(random, size)
        for x, y, side in _places(random, size):
            label = int(random.integers(len(CLASSES)))
            colour = _colour(random.random(), random.uniform(0.5, 0.85), random.uniform(0.85, 1))
            image.paste(colour, (x, y), _mask(CLASSES[label], side))
            box = {"bbox": [x, y, side, side], "area": side * side, "iscrowd": 0}
            if masks:
                box["segmentation"] = [(_OUTLINES[CLASSES[label]] * side + (x, y)).round(2).ravel().tolist()]
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1, **box})
        images.append({"id": image_id, "file_name": f"{split}/{image_id:05}.jpg", "width": size, "height": size})
        with writing(images[-1]["file_name"]) as path, atomic_write(path) as partial:
            image.save(partial, "JPEG", quality=95, subsampling=0)
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)]
    coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    with writing(f"{split}.json") as path:
        write_json(path, coco, indent=None)
    return path


def _background(random: np.random.Generator, size: int) -> Image.Image:
    tint = _colour(random.random(), random.uniform(0.2, 0.5), random.uniform(0.18, 0.34))
    coarse = tint + random.normal(0, 8, (5, 5, 1)) + random.normal(0, 3, (5, 5, 3))
    clouds = Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize((size, size), Image.Resampling.BICUBIC)
    return Image.fromarray((np.asarray(clouds) + random.integers(-4, 5, (size, size, 1))).clip(0, 255).astype(np.uint8))


def _places(random: np.random.Generator, size: int) -> list[tuple[int, int, int]]:
    """Choose the corner and side of one to four squares, none of which covers more than a twentieth of another."""
    wanted = random.integers(1, 5)
    places: list[tuple[int, int, int]] = []
    for _ in range(50):
        side = max(2, round(random.uniform(20, 56) * size / 128))
        x, y = random.integers(0, size - side + 1, 2).tolist()
        if all(
            _shared(x, side, u, other) * _shared(y, side, v, other) <= min(side, other) ** 2 / 20
            for u, v, other in places
        ):
            places.append((x, y, side))
        if len(places) == wanted:
            break
    return places


def _shared(start: int, length: int, other_start: int, other_length: int) -> int:
    return max(0, min(start + length, other_start + other_length) - max(start, other_start))


def _mask(shape: str, side: int) -> Image.Image:
    mask = Image.new("L", (side * _SMOOTHING,) * 2, 255 if shape == "square" else 0)
    end = mask.width - 1
    if shape == "circle":
        ImageDraw.Draw(mask).ellipse((0, 0, end, end), fill=255)
    elif shape == "triangle":
        ImageDraw.Draw(mask).polygon([(0, end), (end / 2, 0), (end, end)], fill=255)
    return mask.reduce(_SMOOTHING)


def _colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value))
