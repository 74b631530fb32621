"""Running a head on the box slots [B, R] that are filled. The empty ones can cost as much as the backbone."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from detector.config.model import ModelConfig
from detector.model.parts import SampledRois
from detector.model.postprocess import PaddedDetections, in_parts
from detector.model.sampling import at_most
from detector.ops.dispatch import is_eager, is_exporting
from detector.runtime.torch_private import assume_in_trace, in_dispatch_mode

Rows = Tensor | slice  # of the flattened slots

_SLOTS_AT_A_TIME = 128  # of each image, in inference


def positive_slots(rois: SampledRois, config: ModelConfig) -> int:
    """Return how many of an image's first slots hold all of its positives."""
    return at_most(max(1, int(config.roi_samples * config.roi_positive_fraction)), rois.boxes.shape[1])


def or_first(counted: Tensor) -> Tensor:
    """With nothing to learn, the first box runs all the same: norms need statistics, and ranks need gradients."""
    is_first = torch.arange(counted.numel(), device=counted.device).view_as(counted) == 0
    return counted | (is_first & ~counted.any())


def rows_to_run(valid: Tensor) -> Rows:
    """All run, to keep shapes fixed, except eagerly on a CPU and in an export that takes a single image."""
    if is_exporting() and statically_known_true(valid.shape[0] == 1):
        rows = (valid[0] | (torch.arange(valid.shape[1]) == 0)).nonzero()[:, 0]  # not every runtime takes no rows
        assume_in_trace(rows.shape[0] > 0)
        return rows
    return slice(None) if _keeps_shapes(valid) else valid.flatten().nonzero()[:, 0]


def for_each_detection(
    detections: PaddedDetections, shape: tuple[int, ...], run: Callable[[Tensor, Tensor, Tensor, Rows], Tensor]
) -> Tensor:
    """Return a column [B, D, *shape], with zeros in an empty slot. `run(boxes, labels, valid, rows)` gives its rows."""
    parts = []
    for boxes, labels, valid in in_parts(_SLOTS_AT_A_TIME, detections.boxes, detections.labels, detections.valid):
        rows = rows_to_run(valid)
        if isinstance(rows, slice):
            values = run(boxes, labels, valid, rows)
        else:
            values = boxes.new_zeros(valid.numel(), *shape)
            if is_exporting() or len(rows):
                values[rows] = run(boxes, labels, valid, rows)
        parts.append(values.unflatten(0, valid.shape).where(valid[(..., *[None] * len(shape))], 0))
    return torch.cat(parts, 1)


def _keeps_shapes(tensor: Tensor) -> bool:
    """Return whether no shape may depend on values: on a GPU, or while the step is traced or recorded."""
    return not (tensor.is_cpu and is_eager(tensor)) or in_dispatch_mode()
