"""3x3 convolutions on the CPU with a quarter of the multiplications. kernels/winograd.h says how.

Everything between the map and the result is fp32, whatever the map's dtype.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from detector.ops.backend import cpu as _cpu
from detector.ops.backend.launch import has_kernel
from detector.ops.backend.sources import pack_arguments

_CHUNK = 512  # tiles at a time, which bounds the memory beside the maps
_WEIGHT_ROWS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # over 24


def pays(input: Tensor, weight: Tensor) -> bool:
    """For a convolution with stride, padding and dilation 1. Narrow layers and small maps lose on the transforms."""
    if torch.compiler.is_compiling() or type(input) is not Tensor or not input.is_cpu or input.dtype == torch.float64:
        return False
    channels = weight.shape[:2]
    return (
        weight.shape[1:] == (input.shape[1], 3, 3)
        and all(count >= 64 and count % 16 == 0 for count in channels)
        and input.shape[2] * input.shape[3] >= 2 * max(channels)
        and len(input) > 0
        and has_kernel("winograd", "cpu", input.dtype)
    )


class Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input = input.contiguous(memory_format=torch.channels_last)
        ctx.save_for_backward(input, weight)
        with torch.autocast("cpu", enabled=False):
            return _convolve(input, weight.permute(2, 3, 1, 0), bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad, needed = grad.contiguous(memory_format=torch.channels_last), ctx.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            return (
                _convolve(grad, weight.permute(2, 3, 0, 1), None, flip=True) if needed[0] else None,
                _weight_gradient(input, grad) if needed[1] else None,
                grad.sum((0, 2, 3)) if needed[2] else None,
            )


def _convolve(input: Tensor, taps: Tensor, bias: Tensor | None, flip: bool = False) -> Tensor:
    """`taps` is [3, 3, inputs, outputs]."""
    transform = _weight_transform().flip(1) if flip else _weight_transform()
    weights = (transform @ taps.float().reshape(9, -1)).view(36, *taps.shape[2:])
    shape = len(input), taps.shape[3], *input.shape[2:]
    output = torch.empty(shape, dtype=input.dtype, device="cpu", memory_format=torch.channels_last)
    bias = None if bias is None else bias.float().contiguous()
    for first, tiles in _tiles("input", input):
        _launch("output", output, torch.bmm(tiles, weights), first, bias)
    return output


def _weight_gradient(input: Tensor, grad: Tensor) -> Tensor:
    total = torch.zeros(36, grad.shape[1], input.shape[1], dtype=torch.float32, device="cpu")
    for (_, tiles), (_, grad_tiles) in zip(_tiles("input", input), _tiles("gradient", grad)):
        total.baddbmm_(grad_tiles.mT, tiles)
    taps = torch.matmul(_weight_transform().T, total.transpose(0, 1))  # [outputs, 9, inputs]
    return taps.unflatten(1, (3, 3)).permute(0, 3, 1, 2).to(input.dtype)


def _tiles(kernel: str, map: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each chunk's first tile, and its transform [36, tiles, C] in a buffer that the next chunk overwrites."""
    count = len(map) * -(-map.shape[2] // 4) * -(-map.shape[3] // 4)
    chunk = -(-count // -(-count // _CHUNK)) | 1  # odd, or the 36 planes would share their cache sets
    buffer = map.new_empty(36 * chunk * map.shape[1], dtype=torch.float32)
    for first in range(0, count, chunk):
        tiles = buffer[: 36 * min(chunk, count - first) * map.shape[1]].view(36, -1, map.shape[1])
        _launch(kernel, map, tiles, first)
        yield first, tiles


def _launch(kernel: str, map: Tensor, tiles: Tensor, first: int, bias: Tensor | None = None) -> None:
    fields = {"map": map, "tiles": tiles, "bias": bias, "first": first, "count": tiles.shape[1]}
    fields |= {"channels": map.shape[1], "height": map.shape[2], "width": map.shape[3], "plane": tiles.stride(0)}
    _cpu.launch("winograd", f"winograd_{kernel}", map.dtype, pack_arguments("winograd", fields))


def _weight_transform() -> Tensor:
    """[36, 9]."""
    rows = torch.tensor(_WEIGHT_ROWS, dtype=torch.float32, device="cpu")
    return torch.kron(rows, rows) / 24**2
