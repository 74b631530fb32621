"""A step's gradients at fixed addresses, where several graphs add to them and the ranks average them at once."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, distributed, nn

from detector.batch import round_up
from detector.runtime import ranks
from detector.training.objective import gradient_group


class GradientSums:
    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        starts = [0, *accumulate(round_up(parameter.numel()) for parameter in parameters)]  # aligned for wide loads
        self.flat = parameters[0].new_zeros(starts[-1])
        self._sums = {
            one: self.flat.as_strided(one.shape, one.stride(), start) for one, start in zip(parameters, starts)
        }
        self._used: dict[nn.Parameter, Tensor] = {}  # an optimiser must pass over those that the losses do not reach
        self._group = gradient_group(device)

    def collect(self) -> None:
        """Move the parameters' own gradients into the sums."""
        used = {parameter: sums for parameter, sums in self._sums.items() if parameter.grad is not None}
        torch._foreach_add_(list(used.values()), [parameter.grad for parameter in used])  # type: ignore[misc]
        self._used |= used
        for parameter in used:
            parameter.grad = None

    def average_over_ranks(self) -> None:
        if ranks.count() > 1:
            distributed.all_reduce(self.flat.div_(ranks.count()), group=self._group)

    def hand_over(self) -> None:
        """Make the sums the parameters' gradients."""
        for parameter, sums in self._used.items():
            parameter.grad = sums
