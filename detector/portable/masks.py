"""The masks of one image's objects."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .contours import trace
from .rle import decode_counts, encode_counts

if TYPE_CHECKING:
    from torch import Tensor

Size = tuple[int, int]  # height and width
Window = tuple[int, int, int, int]  # x1, y1, x2, y2


@dataclass(frozen=True, eq=False, repr=False)
class Masks:
    """One binary mask for each of N objects. They may overlap, have holes or several parts, or be empty.

    A mask is kept as its vertical runs of pixels, so its memory grows with its outline and not with its area.
    """

    size: Size  # of the image
    runs: np.ndarray  # [R, 3] int32 x, y1, y2, in order within each object, and none touching the next
    starts: np.ndarray  # [N + 1] object i owns runs[starts[i]:starts[i + 1]]

    @staticmethod
    def empty(size: Size, count: int = 0) -> "Masks":
        """Return `count` masks without a pixel."""
        return Masks((int(size[0]), int(size[1])), np.zeros((0, 3), np.int32), np.zeros(count + 1, np.int64))

    @staticmethod
    def from_bitmaps(bitmaps: Iterable[Any], corners: Iterable[Sequence[int]], size: Size) -> "Masks":
        """Make them from each object's bitmap [h, w] and the x and y of its top left. The image's edges clip them."""
        runs = [_runs_of(np.asarray(bitmap, bool), int(x), int(y)) for bitmap, (x, y) in zip(bitmaps, corners)]
        owners = np.arange(len(runs)).repeat([len(one) for one in runs])
        return _tidied(size, len(runs), owners, *np.concatenate([np.zeros((0, 3), np.int32), *runs]).T)

    @staticmethod
    def from_dense(masks: Any) -> "Masks":
        """Make them from an array or a tensor [N, H, W], where whatever is not 0 is the object."""
        dense = _to_numpy(masks)
        if dense.ndim != 3:
            raise ValueError(f"masks must have the shape [N, H, W], not {list(dense.shape)}")
        return Masks.from_bitmaps(dense, [(0, 0)] * len(dense), (dense.shape[1], dense.shape[2]))

    @staticmethod
    def from_label_image(labels: np.ndarray) -> tuple["Masks", np.ndarray]:
        """Make one for each value of an image [H, W] but 0. Also return those values, which rise."""
        columns = np.ascontiguousarray(labels.T)
        begins = np.ones(columns.shape, bool)
        begins[:, 1:] = columns[:, 1:] != columns[:, :-1]
        firsts = np.flatnonzero(begins)
        values, lengths = columns.ravel()[firsts], np.diff(firsts, append=columns.size)
        x, y = np.divmod(firsts[values != 0], len(labels))
        distinct, owners = np.unique(values[values != 0], return_inverse=True)
        return _tidied(labels.shape, len(distinct), owners, x, y, y + lengths[values != 0]), distinct

    @staticmethod
    def from_rle(rles: Sequence[Mapping[str, Any]], size: Size) -> "Masks":
        """Make them from COCO's RLE, whose `counts` are compressed text or a list."""
        height, width = size
        spans = [np.zeros((0, 2), np.int64)]
        given = [rle["counts"] for rle in rles]
        texts = [one if isinstance(one, str | bytes) else encode_counts(np.array(one)) for one in given]
        for rle, counts in zip(rles, decode_counts(texts)):
            ends = counts.cumsum()
            if tuple(rle["size"]) != (height, width) or ends[-1] > height * width or counts.min() < 0:
                raise ValueError(f"the RLE is not one of an image of {width}x{height}")
            spans.append(ends[: len(ends) // 2 * 2].reshape(-1, 2))
        owners = np.arange(len(rles)).repeat([len(one) for one in spans[1:]])
        begins, ends = np.concatenate(spans).T
        span, x = _ranges(begins // height, -(-ends // height))  # a span may go on through several columns
        return _tidied(size, len(rles), owners[span], x, begins[span] - x * height, ends[span] - x * height)

    @staticmethod
    def from_polygons(polygons: Sequence[Sequence[Sequence[float]]], size: Size) -> "Masks":
        """Fill each object's polygons, [x1, y1, x2, y2, ...] each, as pycocotools does."""
        return Masks.from_rle([polygons_to_rle(parts, size) for parts in polygons], size)

    @staticmethod
    def concatenate(parts: Sequence["Masks"]) -> "Masks":
        if len({part.size for part in parts}) != 1:
            raise ValueError(f"the masks must be of one image size, not {[part.size for part in parts]}")
        counts = np.concatenate([np.diff(part.starts) for part in parts])
        return Masks(parts[0].size, np.concatenate([part.runs for part in parts]), np.append(0, counts.cumsum()))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __repr__(self) -> str:
        return f"Masks({len(self)} objects, height={self.size[0]}, width={self.size[1]})"

    def __getitem__(self, rows: Any) -> "Masks":
        """Choose objects by a number, a slice, or an array or tensor of numbers or of bools."""
        if not isinstance(rows, slice | list):
            rows = _to_numpy(rows)
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        begins, ends = self.starts[chosen], self.starts[chosen + 1]
        return Masks(self.size, self.runs[_ranges(begins, ends)[1]], np.append(0, (ends - begins).cumsum()))

    def areas(self) -> np.ndarray:
        """Return each mask's number of pixels [N]."""
        return np.diff(np.append(0, (self.runs[:, 2] - self.runs[:, 1]).cumsum(dtype=np.int64))[self.starts])

    def boxes(self) -> np.ndarray:
        """Return the tight boxes [N, 4] as integer x1, y1, x2, y2. An empty mask's is all 0."""
        boxes, filled = np.zeros((len(self), 4), np.int64), np.diff(self.starts) > 0
        firsts = self.starts[:-1][filled]
        boxes[filled, :2] = np.minimum.reduceat(self.runs[:, :2], firsts)
        boxes[filled, 2:] = np.maximum.reduceat(self.runs[:, ::2], firsts) + np.array([1, 0])
        return boxes

    def bitmaps(self) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield each object's tight box with its bool bitmap [h, w] inside that box."""
        boxes = self.boxes()
        left, top, _, bottom = boxes[self._owners()].T
        columns = (self.runs[:, 0] - left) * (bottom - top) - top
        edges = (self.runs[:, 1:] + columns[:, None]).ravel()  # where runs begin and end, counted within each box
        for (x1, y1, x2, y2), first, last in zip(boxes.tolist(), 2 * self.starts, 2 * self.starts[1:]):
            bounds = np.concatenate([[0], edges[first:last], [(x2 - x1) * (y2 - y1)]])
            inside = np.zeros(len(bounds) - 1, bool)
            inside[1::2] = True
            yield (x1, y1, x2, y2), inside.repeat(bounds[1:] - bounds[:-1]).reshape(x2 - x1, y2 - y1).T

    def dense(self) -> "Tensor":
        """Return a bool tensor [N, H, W]. It takes a byte for every object and pixel."""
        import torch

        return torch.from_numpy(self.numpy())

    def numpy(self) -> np.ndarray:
        """Return `dense()` as an array, without PyTorch."""
        dense = np.zeros((len(self), *self.size), bool)
        for mask, ((x1, y1, x2, y2), bitmap) in zip(dense, self.bitmaps()):
            mask[y1:y2, x1:x2] = bitmap
        return dense

    def label_image(self) -> np.ndarray:
        """Return int32 [H, W]: 0 for the background and i + 1 for object i. Of overlapping objects, the first shows."""
        labels = np.zeros(self.size, np.int32)
        for label, ((x1, y1, x2, y2), bitmap) in zip(range(len(self), 0, -1), self[::-1].bitmaps()):
            labels[y1:y2, x1:x2][bitmap] = label
        return labels

    def rle(self) -> list[dict[str, Any]]:
        """Return COCO's compressed RLE of each, with `counts` as text, ready for JSON and pycocotools."""
        height, width = self.size
        edges = (self.runs[:, 1:] + self.runs[:, :1].astype(np.int64) * height).ravel()
        rles = []
        for first, last in zip(2 * self.starts, 2 * self.starts[1:]):
            bounds, repeats = np.unique(edges[first:last], return_counts=True)
            bounds = bounds[(repeats == 1) & (bounds < height * width)]  # a run may go on in the next column
            counts = np.diff(np.concatenate([[0], bounds, [height * width]]))
            rles.append({"size": [height, width], "counts": encode_counts(counts)})
        return rles

    def json_fields(self) -> list[dict[str, Any]]:
        """Return for each the `segmentation` and the `area` in pixels of a COCO results file."""
        return [{"segmentation": rle, "area": area} for rle, area in zip(self.rle(), self.areas().tolist())]

    def polygons(self) -> list[list[np.ndarray]]:
        """Return for each object its parts, each [K, 2] integer x and y, along the pixels' edges.

        A hole is joined to its part by a cut of no width, so filling the polygons gives the mask back exactly.
        """
        return [[np.array(part) + box[:2] for part in trace(bitmap)] for box, bitmap in self.bitmaps()]

    def resize(self, height: int, width: int) -> "Masks":
        """Return them for the resized image: each new pixel takes the old one under its centre."""
        if (height, width) == self.size:
            return self
        x, y1, y2 = self.runs.astype(np.int64).T

        def moved(edges: np.ndarray, old: int, new: int) -> np.ndarray:
            return (2 * edges * new + old - 1) // (2 * old)

        run, new_x = _ranges(moved(x, self.size[1], width), moved(x + 1, self.size[1], width))
        y1, y2 = moved(y1, self.size[0], height), moved(y2, self.size[0], height)
        return _tidied((height, width), len(self), self._owners()[run], new_x, y1[run], y2[run])

    def crop(self, x1: int, y1: int, x2: int, y2: int) -> "Masks":
        """Return them for a window of the image. Every object stays, so one that lies outside is empty."""
        return self._shifted(-x1, -y1, (y2 - y1, x2 - x1))

    def placed_in(self, window: Window, size: Size) -> "Masks":
        """Return them for an image of `size`, of which theirs shows the `window`, perhaps resized."""
        x1, y1, x2, y2 = window
        return self.resize(y2 - y1, x2 - x1)._shifted(x1, y1, size)

    def clip(self, boxes: np.ndarray) -> "Masks":
        """Keep of each mask what lies in its own box, of integer x1, y1, x2, y2 [N, 4]."""
        owners, (x, y1, y2) = self._owners(), self.runs.T
        left, top, right, bottom = boxes[owners].T
        y2 = np.where((x >= left) & (x < right), np.minimum(y2, bottom), 0)
        return _tidied(self.size, len(self), owners, x, np.maximum(y1, top), y2)

    def flip(self, vertically: bool = False) -> "Masks":
        """Mirror left and right, or top and bottom."""
        (height, width), (x, y1, y2) = self.size, self.runs.T
        runs = (x, height - y2, height - y1) if vertically else (width - 1 - x, y1, y2)
        return _tidied(self.size, len(self), self._owners(), *runs)

    def transpose(self) -> "Masks":
        """Swap x and y."""
        bitmaps = (bitmap.T for _, bitmap in self.bitmaps())
        return Masks.from_bitmaps(bitmaps, self.boxes()[:, [1, 0]], (self.size[1], self.size[0]))

    def merge(self, groups: np.ndarray, count: int) -> "Masks":
        """Return `count` masks, of which number k is the union of those whose entry in `groups` [N] is k."""
        return _tidied(self.size, count, np.asarray(groups, np.int64)[self._owners()], *self.runs.T)

    def parts(self) -> tuple["Masks", np.ndarray]:
        """Split the masks into their connected regions, in which pixels touch at an edge or a corner.

        Also return which object each region is from.
        """
        owners, stride = self._owners(), self.size[0] + 1
        columns = (owners * (self.size[1] + 1) + self.runs[:, 0]) * stride
        begins, ends = columns + self.runs[:, 1], columns + self.runs[:, 2]
        left, right = _ranges(ends.searchsorted(begins + stride), begins.searchsorted(ends + stride, "right"))
        roots = np.arange(len(self.runs))
        while not np.array_equal(roots[left], roots[right]):  # union-find, on all pairs of touching runs at once
            np.minimum.at(roots, np.maximum(roots[left], roots[right]), np.minimum(roots[left], roots[right]))
            while not np.array_equal(roots, roots[roots]):
                roots = roots[roots]
        firsts, regions = np.unique(roots, return_inverse=True)
        return _tidied(self.size, len(firsts), regions, *self.runs.T), owners[firsts]

    def _shifted(self, right: int, down: int, size: Size) -> "Masks":
        return _tidied(size, len(self), self._owners(), *(self.runs + np.array([right, down, down])).T)

    def _owners(self) -> np.ndarray:
        return np.arange(len(self)).repeat(np.diff(self.starts))


def polygons_to_rle(parts: Sequence[Sequence[float]], size: Size) -> dict[str, Any]:
    """Fill the union of one object's polygons. Those of under three points have no inside."""
    from pycocotools import mask

    flat = [np.ravel(part).tolist() for part in parts if np.size(part) >= 6]
    if not flat:
        return {"size": list(size), "counts": encode_counts(np.array([size[0] * size[1]]))}
    rle = mask.merge(mask.frPyObjects(flat, *size))
    return {"size": list(size), "counts": rle["counts"].decode()}


def _tidied(size: Sequence[int], count: int, owners: np.ndarray, *runs: np.ndarray) -> Masks:
    """Make masks of runs x, y1, y2 in any order: clip them to the image, sort them, and join those that touch."""
    height, width = map(int, size)
    x, y1, y2 = runs[0], runs[1].clip(min=0), runs[2].clip(max=height)
    kept = (x >= 0) & (x < width) & (y1 < y2)
    if not kept.any():
        return Masks.empty((height, width), count)
    # All columns of all objects are laid along one line, with a gap after each.
    columns = (owners[kept].astype(np.int64) * width + x[kept]) * (height + 1)
    begins, ends = columns + y1[kept], columns + y2[kept]
    order = begins.argsort(kind="stable")
    begins, ends = begins[order], np.maximum.accumulate(ends[order])
    gaps = begins[1:] > ends[:-1]
    begins, ends = begins[np.append(True, gaps)], ends[np.append(gaps, True)]
    columns, y1 = np.divmod(begins, height + 1)
    tidy = np.stack([columns % width, y1, y1 + ends - begins], axis=1, dtype=np.int32)
    return Masks((height, width), tidy, columns.searchsorted(np.arange(count + 1) * width))


def _runs_of(bitmap: np.ndarray, left: int, top: int) -> np.ndarray:
    """Return the runs [R, 3] of a bitmap whose top left lies there."""
    height, width = bitmap.shape
    columns = np.zeros((width, height + 2), bool)
    columns[:, 1:-1] = bitmap.T
    x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), height + 1)
    return np.stack([x[::2] + left, y[::2] + top, y[1::2] + top], axis=1, dtype=np.int32)


def _ranges(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the numbers of all these ranges. Return which range each is from, and the number."""
    lengths = ends - begins
    sources = np.arange(len(lengths)).repeat(lengths)
    return sources, np.arange(len(sources)) + (ends - lengths.cumsum())[sources]


def _to_numpy(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if hasattr(values, "detach") else np.asarray(values)
