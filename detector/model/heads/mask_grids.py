"""Between a mask in the image and the grid over a box: cutting out training targets, and pasting results back.

Without `aligned_masks`, both keep torchvision's half-pixel shift and rounding, with which its weights were trained.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from detector.batch import Batch
from detector.model.boxes import sizes_of, take
from detector.ops.roi_align import pyramid_roi_align

MASK_SIZE = 28  # cells along a grid's side


def mask_targets(batch: Batch, boxes: Tensor, gt_index: Tensor, valid: Tensor, aligned: bool) -> Tensor:
    """Return how much of each grid cell [B * R, 28, 28] of boxes [B, R, 4] their objects cover, from 0 to 1."""
    assert batch.gt_masks is not None
    image_count, slots, height, width = batch.gt_masks.shape
    if not aligned:
        corners = boxes[..., :2] + 0.5
        boxes = torch.cat([corners, corners + sizes_of(boxes).clamp(min=1)], -1)
    windows = take(batch.gt_boxes if batch.mask_windows is None else batch.mask_windows, gt_index)
    window_widths, window_heights = sizes_of(windows).unbind(-1)
    zoom = torch.stack([window_widths / width, window_heights / height] * 2, -1)
    boxes = (boxes - windows[..., :2].repeat(1, 1, 2)) / zoom  # in the bitmaps' pixels

    # Each bitmap is an image of one channel. RoIAlign repeats an image's edge, so it gets a border of zeros.
    bitmaps = functional.pad(batch.gt_masks.flatten(0, 1)[:, None], (1, 1, 1, 1)).to(boxes.dtype)
    bitmap_index = torch.arange(image_count, device=boxes.device)[:, None] * slots + gt_index
    rois = torch.cat([bitmap_index.where(valid, -1)[..., None], (boxes + 1).where(valid[..., None], 0)], -1)
    return pyramid_roi_align([bitmaps], [1.0], rois.flatten(0, 1), None, (MASK_SIZE, MASK_SIZE), 0, True)[:, 0] / 255


def paste(grids: Tensor, boxes: Tensor, size: Sequence[int], aligned: bool) -> Tensor:
    """Stretch grids [N, 28, 28] over their boxes in an image of that height and width, which gives [N, 1, H, W]."""
    boxes = boxes if aligned else _torchvision_boxes(boxes)
    rows = _bilinear_weights(boxes[:, 1], boxes[:, 3], size[0])
    columns = _bilinear_weights(boxes[:, 0], boxes[:, 2], size[1])
    with torch.autocast(grids.device.type, enabled=False):
        return (rows @ grids @ columns.mT).clamp_(max=1)[:, None]


def _torchvision_boxes(boxes: Tensor) -> Tensor:
    """Return where torchvision puts the grids. It gives each a border of one cell, and rounds that to whole pixels."""
    centres, reach = (boxes[:, :2] + boxes[:, 2:]) * 0.5, sizes_of(boxes) * 0.5 * ((MASK_SIZE + 2) / MASK_SIZE)
    first, end = (centres - reach).trunc(), (centres + reach).trunc() + 1
    border = (end - first) / (MASK_SIZE + 2)
    return torch.cat([first + border, end - border], 1)


def _bilinear_weights(starts: Tensor, ends: Tensor, pixels: int) -> Tensor:
    """Return each cell's share [N, pixels, 28] in each pixel along one axis. They fade to zero outside the grid."""
    pixel_centres, cell_centres = (torch.arange(count, device=starts.device) + 0.5 for count in (pixels, MASK_SIZE))
    in_cells = (pixel_centres - starts[:, None]) * (MASK_SIZE / (ends - starts).clamp(min=1e-6))[:, None]
    return (1 - (in_cells[..., None] - cell_centres).abs()).clamp(min=0)
