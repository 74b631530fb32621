"""Between points [N, K, 2] and heatmaps [N, K, 56, 56] that are stretched over boxes [N, 4].

Products are einsums, which an fp16 export leaves in fp32.
"""

import torch
from torch import Tensor
from torch.nn import functional

from detector.model.boxes import sizes_of

HEATMAP_SIZE = 56
_COARSE = 2 * HEATMAP_SIZE  # pixels of a box along each axis, in the first pass of the search
_HILLS, _WINDOW = 4, 32  # the second pass reads so many pixels around each of the highest hills
_SCORE_WIDTH = 4.0  # in cells: how near to a point the probability counts for its score
_CUBIC = -0.75  # the parameter of PyTorch's bicubic kernel
_LOWEST = -1e9  # not -inf, since calibrating an int8 export measures these values too


def heatmap_cells(keypoints: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cell of each point [..., K, 3] in its box [..., 4], and whether it is labelled and in the box."""
    points, starts, ends = keypoints[..., :2], boxes[..., None, :2], boxes[..., None, 2:]
    cells = ((points - starts) * (HEATMAP_SIZE / (ends - starts))).floor().where(points != ends, HEATMAP_SIZE - 1)
    counted = ((cells >= 0) & (cells < HEATMAP_SIZE)).all(-1) & (keypoints[..., 2] > 0)
    return (cells[..., 1] * HEATMAP_SIZE + cells[..., 0]).where(counted, 0).long(), counted


def peaks(heatmaps: Tensor, boxes: Tensor) -> Tensor:
    """Return each heatmap's highest pixel once it is resized bicubically to its box, which is torchvision's point.

    Boxes differ in size. To keep shapes fixed, the search reads evenly spread pixels, and then all near the best.
    """
    sides = sizes_of(boxes).clamp(min=1)
    counts = sides.ceil()[:, None, None, :, None]  # [N, 1, 1, 2, 1]: the box's pixels along x and y
    spacing = (counts / _COARSE).clamp(min=1)

    def heights(pixels: Tensor) -> Tensor:
        """Return the heights on grids of pixels [N, K or 1, T, 2, P], and the lowest outside the box."""
        is_inside = (pixels >= 0) & (pixels < counts)
        grids = _sampled(heatmaps, (pixels + 0.5) * (HEATMAP_SIZE / counts))
        return grids.where(is_inside[..., 1, :, None] & is_inside[..., 0, None, :], _LOWEST)

    def steps(count: int) -> Tensor:
        return torch.arange(count, dtype=boxes.dtype, device=boxes.device)

    coarse = heights(((steps(_COARSE) + 0.5) * spacing).floor())[:, :, 0]
    tops = coarse.where(coarse >= functional.max_pool2d(coarse, 3, 1, 1), _LOWEST)
    hills = (_x_and_y(tops.flatten(2).topk(_HILLS).indices, _COARSE)[..., None].to(boxes.dtype) + 0.5) * spacing
    # A window reaches the next coarse pixels. In a box of over 1,792 pixels it has to skip some for that.
    windows = hills.floor() + (steps(_WINDOW) - _WINDOW // 2) * (2 * spacing / _WINDOW).ceil()
    best = heights(windows).flatten(2).argmax(2)
    hill, place = best // _WINDOW**2, _x_and_y(best % _WINDOW**2, _WINDOW)
    along_axes = windows.transpose(2, 3).flatten(3)  # [N, K, 2, T * P]
    pixels = along_axes.gather(3, (hill[..., None] * _WINDOW + place)[..., None])[..., 0]
    return (pixels + 0.5) * (sides / sides.ceil())[:, None] + boxes[:, None, :2]


def heights_at(heatmaps: Tensor, points: Tensor, boxes: Tensor) -> Tensor:
    """Return each heatmap's value at its point [N, K]."""
    return _sampled(heatmaps, _in_cells(points, boxes)[:, :, None, :, None]).flatten(1)


def scores_at(heatmaps: Tensor, points: Tensor, boxes: Tensor) -> Tensor:
    """Return the probability [N, K] that each heatmap puts near its point. It is about 0.03 for a flat one."""
    centres = torch.arange(HEATMAP_SIZE, dtype=boxes.dtype, device=boxes.device) + 0.5
    x, y = (-0.5 * ((centres - _in_cells(points, boxes)[..., None]) / _SCORE_WIDTH).square()).exp().unbind(2)
    probabilities = heatmaps.flatten(2).softmax(2).view_as(heatmaps)
    return ((probabilities * x[:, :, None]).sum(3) * y).sum(2)


def _in_cells(points: Tensor, boxes: Tensor) -> Tensor:
    return (points - boxes[:, None, :2]) * (HEATMAP_SIZE / sizes_of(boxes).clamp(min=1))[:, None]


def _x_and_y(index: Tensor, width: int) -> Tensor:
    return torch.stack([index % width, index // width], -1)


def _sampled(heatmaps: Tensor, places: Tensor) -> Tensor:
    """Interpolate bicubically on T grids. `places` [N, K or 1, T, 2, P] are their x and y in cells."""
    cells = torch.arange(-2, HEATMAP_SIZE + 2, dtype=places.dtype, device=places.device) + 0.5
    distances = (places[..., None] - cells).abs().clamp(max=2)
    near = ((_CUBIC + 2) * distances - (_CUBIC + 3)) * distances.square() + 1
    far = _CUBIC * (distances - 1) * (distances - 2).square()
    x, y = near.where(distances <= 1, far).expand(-1, heatmaps.shape[1], -1, -1, -1, -1).unbind(3)
    rows = torch.einsum("nktph,nkhw->nktpw", y, functional.pad(heatmaps, (2, 2, 2, 2), mode="replicate"))
    return torch.einsum("nktpw,nktqw->nktpq", rows, x)
