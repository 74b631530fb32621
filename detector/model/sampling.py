"""Drawing a fixed number of training samples from matched boxes."""

from typing import NamedTuple

import torch
from torch import Tensor

from detector.ops.reference import BACKGROUND


class Samples(NamedTuple):
    """[B, S] each. Positives come first, then negatives, then slots that nothing was left to fill."""

    index: Tensor  # type: ignore[assignment]  # hides tuple.index
    gt_index: Tensor  # 0 where not positive
    positive: Tensor
    valid: Tensor
    total: Tensor  # a scalar: the valid slots of all images, at least 1


def at_most(limit: int, size: int) -> int:
    """Return the smaller number. It branches, since Inductor fails on strides that hold a symbolic `min`."""
    return limit if size >= limit else size


def sample(matches: Tensor, size: int, positive_fraction: float) -> Samples:
    """Draw random positives up to their quota, and fill up with random negatives. Top-k keeps the shapes fixed."""
    noise = torch.rand(matches.shape, device=matches.device)
    quota = at_most(int(size * positive_fraction), matches.shape[1])
    drawn_noise, drawn = noise.where(matches >= 0, -1).topk(quota, sorted=False)
    # Drawn positives have a priority above 2, negatives from 0 to 1, and everything else is -1.
    priority = noise.where(matches == BACKGROUND, -1)
    priority = priority.scatter_reduce(1, drawn, torch.where(drawn_noise >= 0, drawn_noise + 2, -1), "amax")
    priority, index = priority.topk(at_most(size, matches.shape[1]))
    valid = priority >= 0
    gt_index = matches.gather(1, index).clamp(min=0)
    return Samples(index, gt_index, positive=priority >= 2, valid=valid, total=valid.sum().clamp(min=1))
