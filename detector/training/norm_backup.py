"""Taking back what a forward pass did to BatchNorm's running statistics."""

import torch
from torch import Tensor, nn

from detector.model.layers.norms import running_statistics


class NormBackup:
    """The statistics from before a step, which come back if that step is skipped or cut short."""

    def __init__(self, model: nn.Module) -> None:
        self.statistics = running_statistics(model)
        self._saved = [tensor.clone() for tensor in self.statistics]

    def save(self) -> None:
        if self.statistics:
            torch._foreach_copy_(self._saved, self.statistics)

    def restore(self) -> None:
        if self.statistics:
            torch._foreach_copy_(self.statistics, self._saved)

    def restore_where(self, condition: Tensor) -> None:
        """Restore if a scalar on the device is true, without waiting for it."""
        for tensor, saved in zip(self.statistics, self._saved):
            torch.where(condition, saved, tensor, out=tensor)
