"""Clips of the demo's shapes on known paths, and the score of a tracker on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.optimize import linear_sum_assignment

from detector.inference.sources.video import Frame
from detector.inference.writers.video_encoder import VideoEncoder

SIZE, RATE = 128, 30
COLOURS = {"circle": (240, 80, 80), "square": (80, 240, 80), "triangle": (80, 80, 240)}


class Mover(NamedTuple):
    """A shape whose centre goes through `path`: frame, x and y. It is not drawn in the `hidden` frames."""

    name: str
    path: Sequence[tuple[float, float, float]]
    hidden: range = range(0)
    side: int = 26

    def box(self, frame: int) -> np.ndarray | None:
        frames, xs, ys = np.transpose(self.path)
        if not frames[0] <= frame <= frames[-1] or frame in self.hidden:
            return None
        centre = np.array([np.interp(frame, frames, xs), np.interp(frame, frames, ys)] * 2)
        return centre + np.array([-1, -1, 1, 1]) * self.side / 2

    def crossing(self, frames: Sequence[int]) -> str | None:
        """The direction in which it passes the picture's level middle line. One that never leaves that has none."""
        first, *_, last = ((box[1] + box[3] - SIZE) / 2 for box in map(self.box, frames) if box is not None)
        return None if first * last > 0 or max(abs(first), abs(last)) <= self.side / 2 else "down" if last > 0 else "up"


def crossing_paths(random: np.random.Generator, count: int, frames: int) -> list[Mover]:
    """Two or three shapes that pass each other near the middle, from all sides. The first is hidden for 0.27 s."""
    movers, first_angle, hidden = [], random.uniform(0, 2 * np.pi), int(random.integers(frames // 6, 3 * frames // 4))
    for index, name in enumerate(list(COLOURS)[:count]):
        start = first_angle + 2.1 * index + random.uniform(-0.3, 0.3)
        ends = (0, start), (frames, start + np.pi + random.uniform(-0.8, 0.8))
        path = [(frame, SIZE / 2 + 48 * np.cos(angle), SIZE / 2 + 48 * np.sin(angle)) for frame, angle in ends]
        movers.append(Mover(name, path, range(hidden, hidden + 8 * (index == 0)), int(random.integers(22, 30))))
    return movers


def labelled_frames(random: np.random.Generator, count: int) -> Iterator[tuple[Image.Image, list[tuple[str, Any]]]]:
    """Single frames of such clips, to train on."""
    for _ in range(count):
        movers, number = crossing_paths(random, int(random.integers(2, 4)), 60), int(random.integers(60))
        objects = [(one.name, box.tolist()) for one in movers if (box := one.box(number)) is not None]
        yield _picture(movers, number), objects


def write_video(path: Path, frames: Sequence[np.ndarray], rate: float = RATE) -> Path:
    with closing(VideoEncoder(path, (frames[0].shape[1], frames[0].shape[0]), 1 / rate)) as encoder:
        for number, pixels in enumerate(frames):
            encoder.add(Image.fromarray(pixels), Frame(number, number / rate, 1 / rate))
    return path


def render(movers: Sequence[Mover], count: int) -> list[np.ndarray]:
    return [np.asarray(_picture(movers, number)) for number in range(count)]


def _picture(movers: Sequence[Mover], frame: int) -> Image.Image:
    """Later shapes cover earlier ones."""
    image = Image.new("RGB", (4 * SIZE, 4 * SIZE), (45, 50, 60))
    draw = ImageDraw.Draw(image)
    for mover in movers:
        if (box := mover.box(frame)) is not None:
            x1, y1, x2, y2 = box * 4
            if mover.name == "triangle":
                draw.polygon([(x1, y2), ((x1 + x2) / 2, y1), (x2, y2)], COLOURS[mover.name])
            else:
                (draw.ellipse if mover.name == "circle" else draw.rectangle)((x1, y1, x2, y2), COLOURS[mover.name])
    return image.reduce(4)


def idf1(movers: Sequence[Mover], frames: Sequence[int], rows: Iterable[Mapping[str, Any]]) -> float:
    """Ristani et al.'s IDF1 at IoU 0.5, of rows of detections.json, over these frames."""
    rows = [row for row in rows if row["track_id"] >= 0]
    ids = sorted({row["track_id"] for row in rows})
    agreed = np.zeros((len(movers), len(ids)))
    for row in rows:
        x, y, width, height = row["bbox"]
        for index, mover in enumerate(movers):
            if (box := mover.box(row["frame"])) is not None:
                shared = (np.minimum(box[2:], (x + width, y + height)) - np.maximum(box[:2], (x, y))).clip(0).prod()
                agreed[index, ids.index(row["track_id"])] += shared / (width * height + mover.side**2 - shared) >= 0.5
    truths = sum(mover.box(frame) is not None for mover in movers for frame in frames)
    return 2 * agreed[linear_sum_assignment(agreed, maximize=True)].sum() / (truths + len(rows))
