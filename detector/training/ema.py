"""An exponential moving average of a model's weights."""

import copy

import torch
from torch import Tensor

from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.norms import running_statistics


class MovingAverage:
    def __init__(self, source: FasterRCNN, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(source).eval(), decay
        self._current, self.average = _changing_tensors(source), _changing_tensors(self.model)

    @torch.no_grad()
    def update(self, updates: Tensor, skipped: Tensor) -> None:
        """Move towards the current weights, unless the step was skipped. Both arguments are scalars on the device."""
        # Early on the weight is larger, so that the average forgets the initial weights.
        weight = (9 / (10 + updates)).clamp(min=1 - self.decay).where(~skipped, 0)
        differences = torch._foreach_sub(self._current, self.average)
        torch._foreach_mul_(differences, weight)
        torch._foreach_add_(self.average, differences)


def _changing_tensors(model: FasterRCNN) -> list[Tensor]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [*trained, *(tensor for tensor in running_statistics(model) if tensor.is_floating_point())]
