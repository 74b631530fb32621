"""The dtypes and layouts in which the ops compute, and sum their gradients."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates, sums and losses that go with features of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def compute_dtype(features: Tensor) -> torch.dtype:
    """The dtype of a convolution over `features`: autocast's where it applies, or else their own."""
    device = features.device.type
    if features.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return features.dtype


def without_autocast(device_type: str) -> AbstractContextManager[object]:
    """Switch autocast off if it is on. Each use of `torch.autocast` would be a subgraph, and slow an export down."""
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_on else nullcontext()


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


@functools.lru_cache(maxsize=16)
def exact_threshold(threshold: float, dtype: torch.dtype) -> float:
    """`threshold` rounded down to the dtype of an IoU, which is then above both or above neither."""
    if dtype == torch.float64:
        return threshold
    rounded = np.float32(threshold)
    return float(np.nextafter(rounded, np.float32("-inf")) if float(rounded) > threshold else rounded)


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def empty_channels_last(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def in_layout_of(input: Tensor, output: Tensor) -> Tensor:
    """`output`, made contiguous unless `input` is channels-last. Code with plain tensors expects `.view` to work."""
    return output if has_channels_last(input) else output.contiguous()


def has_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and not tensor.is_contiguous()


def aligned_boxes(boxes: Tensor) -> Tensor:
    """`boxes`, contiguous and at an address from which CUDA can load a box at once."""
    boxes = boxes.contiguous()
    return boxes if boxes.data_ptr() % 16 == 0 else boxes.clone()


class Sums:
    """The map into which a backward kernel scatters gradients.

    It holds floats, or on CUDA under `torch.use_deterministic_algorithms` integers, which add alike in any order.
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
