"""How masks move and are batched. They keep the file's pixels until then, so no augmentation blurs them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from detector.datasets.segmentations import Segmentations
from detector.portable.masks import Masks, Size

MASK_SIDE = 56  # of a mask in a batch: twice that of the mask head's output


@dataclass(frozen=True)
class SampleMasks:
    """A `Geometry` of a sample."""

    masks: Masks  # as in the file; empty for an object that has only a box
    to_sample: np.ndarray  # [N, 3, 3] maps x, y, 1 from each mask's pixels to the sample's. It keeps boxes upright

    @staticmethod
    def of_outlines(outlines: Segmentations, size: Size) -> "SampleMasks":
        return SampleMasks(outlines.filled(size), np.tile(np.eye(3), (len(outlines.spans), 1, 1)))

    @staticmethod
    def concatenate(parts: Sequence["SampleMasks"]) -> "SampleMasks":
        """Join the masks of several files. Each keeps its own pixels, within a size that holds them all."""
        height, width = np.max([part.masks.size for part in parts], 0).tolist()
        masks = Masks.concatenate([replace(part.masks, size=(height, width)) for part in parts])
        return SampleMasks(masks, np.concatenate([part.to_sample for part in parts]))

    @property
    def present(self) -> np.ndarray:
        """Which objects have a mask [N]."""
        return np.diff(self.masks.starts) > 0

    def __getitem__(self, rows: np.ndarray) -> "SampleMasks":
        return SampleMasks(self.masks[rows], self.to_sample[rows])

    def moved(self, matrix: np.ndarray) -> "SampleMasks":
        return replace(self, to_sample=matrix @ self.to_sample)

    def cropped(self, size: Size, boxes: np.ndarray, cut: np.ndarray) -> tuple["SampleMasks", np.ndarray]:
        """Shrink each box that was cut to the part of its mask that it holds, which may be nothing."""
        rows = cut & self.present
        chosen, clipped, boxes = self[rows], boxes[rows], boxes.copy()
        windows = _mapped(clipped, np.linalg.inv(chosen.to_sample)).round().astype(np.int64)
        tight = _mapped(chosen.masks.clip(windows).boxes(), chosen.to_sample)
        boxes[rows] = tight.clip(np.tile(clipped[:, :2], 2), np.tile(clipped[:, 2:], 2))
        return self, boxes

    def batched(self, boxes: np.ndarray) -> dict[str, np.ndarray]:
        return {"masks": self.inside(boxes), "has_mask": self.present}

    def inside(self, boxes: np.ndarray, side: int = MASK_SIDE) -> np.ndarray:
        """Resample each mask bilinearly inside its box [N, 4], as uint8 [N, side, side] from 0 to 255."""
        sheet = Image.new("L", (side, side * len(boxes)))  # one conversion to an array is faster than N
        windows = _mapped(boxes, np.linalg.inv(self.to_sample)).tolist()
        for index, (box, bitmap) in enumerate(self.masks.bitmaps()):
            sheet.paste(_resampled(bitmap, box[0], box[1], windows[index], side), (0, side * index))
        squares = np.array(sheet, np.uint8).reshape(len(boxes), side, side)
        transposed = self.to_sample[:, 0, 1] != 0
        mirrored, upside_down = (self.to_sample[:, :2, :2].sum(2) < 0).T
        squares[transposed] = squares[transposed].transpose(0, 2, 1)
        squares[mirrored] = squares[mirrored, :, ::-1]
        squares[upside_down] = squares[upside_down, ::-1]
        return squares


def _mapped(boxes: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    corners = boxes.reshape(-1, 2, 2) @ matrices[:, :2, :2].transpose(0, 2, 1) + matrices[:, None, :2, 2]
    return np.sort(corners, axis=1).reshape(-1, 4)


def _resampled(bitmap: np.ndarray, left: int, top: int, window: list[float], side: int) -> Image.Image:
    """Resample the `window`, x1, y1, x2, y2, of a mask whose bitmap has its top left there."""
    x1, y1, x2, y2 = window
    height, width = bitmap.shape
    canvas_left, canvas_top = min(math.floor(x1), left) - 1, min(math.floor(y1), top) - 1
    canvas_right, canvas_bottom = max(math.ceil(x2), left + width) + 1, max(math.ceil(y2), top + height) + 1
    canvas = np.zeros((canvas_bottom - canvas_top, canvas_right - canvas_left), np.uint8)
    canvas[top - canvas_top :, left - canvas_left :][:height, :width] = bitmap * np.uint8(255)
    box = x1 - canvas_left, y1 - canvas_top, x2 - canvas_left, y2 - canvas_top
    picture = Image.frombuffer("L", (canvas.shape[1], canvas.shape[0]), canvas.tobytes(), "raw", "L", 0, 1)
    return picture.resize((side, side), Image.Resampling.BILINEAR, box)
