"""`model.test_flip`: test-time augmentation. An image and its mirror image both give candidates to one NMS."""

import torch
from torch import Tensor

from detector.batch import Batch


def with_mirror_images(batch: Batch) -> Batch:
    """Return a batch of 2B, in which each image is followed by its mirror image. The padding stays on the right."""
    x, widths = torch.arange(batch.images.shape[3], device=batch.images.device), batch.sizes[:, :1]
    columns = torch.where(x < widths, widths - 1 - x, x)  # [B, W]
    mirrored = batch.images.gather(3, columns[:, None, None].expand_as(batch.images))
    images = torch.stack([batch.images, mirrored], 1).flatten(0, 1)
    return batch._replace(images=images, sizes=batch.sizes[:, None].expand(-1, 2, -1).flatten(0, 1))


def joined_candidates(scores: Tensor, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """From scores [2B, K, R] and boxes [2B, K, R, 4], give each of the B images both its lists, as one of 2R."""
    x1, y1, x2, y2 = boxes[1::2].unbind(-1)
    widths = sizes[:, 0, None, None]
    mirrored_back = torch.stack([widths - x2, y1, widths - x1, y2], -1)
    return torch.cat([scores[::2], scores[1::2]], 2), torch.cat([boxes[::2], mirrored_back], 2)
