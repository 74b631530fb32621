"""Changing a large map between NCHW and channels-last. On the CPU, PyTorch's copy takes longer than pooling does."""

from typing import Any

import torch
from torch import Tensor

from detector.ops.backend.launch import launch
from detector.ops.dispatch import has_kernel, is_eager

_LEAST_VALUES = 2**16  # below this, the call costs more than it saves


def to_layout(maps: Tensor, layout: torch.memory_format) -> Tensor:
    """`maps.contiguous(memory_format=layout)` for [B, C, H, W]."""
    other = torch.contiguous_format if layout == torch.channels_last else torch.channels_last
    is_large = is_eager(maps) and not maps.is_cuda and maps.numel() >= _LEAST_VALUES
    is_transposed = (
        is_large and not maps.is_contiguous(memory_format=layout) and maps.is_contiguous(memory_format=other)
    )
    if is_transposed and has_kernel("transpose", maps.device, maps.dtype):
        return _Transpose.apply(maps, layout)
    return maps.contiguous(memory_format=layout)


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, layout: torch.memory_format) -> Tensor:
        batch, channels, height, width = maps.shape
        rows, columns = (channels, height * width) if layout == torch.channels_last else (height * width, channels)
        target = torch.empty_like(maps, memory_format=layout)
        launch(
            "transpose",
            "copy",
            maps,
            {"source": maps, "target": target, "count": batch, "rows": rows, "columns": columns},
        )
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
