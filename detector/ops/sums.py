"""The map into which a backward kernel scatters gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from detector.ops.tensors import empty_channels_last, wide_dtype


class Sums:
    """Floats, or on CUDA under `torch.use_deterministic_algorithms` integers, whose atomics add alike in any order.

    `bound` gives a number that no sum of absolute terms passes. Each term is rounded to 2^-61 of it.
    """

    def __init__(self, shape: Sequence[int], grad: Tensor, bound: Callable[[], Tensor]) -> None:
        self.dtype, self.unit = grad.dtype, None
        exact = grad.is_cuda and grad.numel() > 0 and torch.are_deterministic_algorithms_enabled()
        self.kernel = "backward_exact" if exact else "backward"
        self.map = empty_channels_last(shape, grad, torch.int64 if exact else wide_dtype(grad.dtype)).zero_()
        if exact:
            unit = (bound() * 2.0**-61).clamp(min=1e-300)
            self.unit = torch.stack([1 / unit, unit])

    def result(self) -> Tensor:
        return (self.map if self.unit is None else self.map * self.unit[1]).to(self.dtype)


def largest(tensor: Tensor) -> Tensor:
    return tensor.abs().max().double()
