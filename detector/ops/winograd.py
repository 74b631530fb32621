"""3x3 convolutions on the CPU with a quarter of the multiplications. kernels/winograd.h says how.

Everything between the map and the result is fp32, whatever the map's dtype.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from detector.ops.backend.launch import launch
from detector.ops.dispatch import has_kernel
from detector.ops.tensors import channels_last, empty_channels_last

_MAX_TILES = 512  # at a time, which bounds the memory beside the maps
_WEIGHT_ROWS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # over 24


def pays(input: Tensor, weight: Tensor) -> bool:
    """Whether to use it where stride, padding and dilation are 1. Narrow layers and small maps lose by it."""
    if torch.compiler.is_compiling() or type(input) is not Tensor or input.dtype == torch.float64:
        return False
    channels = weight.shape[:2]
    return (
        weight.shape[1:] == (input.shape[1], 3, 3)
        and all(count >= 64 and count % 16 == 0 for count in channels)
        and input.shape[2] * input.shape[3] >= 2 * max(channels)
        and len(input) > 0
        and has_kernel("winograd", input.device, input.dtype)
    )


def conv2d(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _convolve(channels_last(input), weight, bias, False)


@torch.library.custom_op("detector::winograd", mutates_args=())
@torch.autocast("cpu", enabled=False)
def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, flip: bool) -> Tensor:
    """`flip` turns the 3x3 taps by half a turn."""
    transform = _weight_transform().flip(1) if flip else _weight_transform()
    taps = weight.permute(2, 3, 1, 0)  # [3, 3, inputs, outputs]
    weights = (transform @ taps.float().reshape(9, -1)).view(36, *taps.shape[2:])
    output = _empty_result(input, weight)
    bias = None if bias is None else bias.float().contiguous()
    for first, tiles in _tiles("input", input):
        _launch("output", output, torch.bmm(tiles, weights), first, bias)
    return output


@_convolve.register_fake
def _empty_result(input: Tensor, weight: Tensor, *_: object) -> Tensor:
    return empty_channels_last((input.shape[0], weight.shape[0], *input.shape[2:]), input)


@torch.library.custom_op("detector::winograd_weight_gradient", mutates_args=())
@torch.autocast("cpu", enabled=False)
def _weight_gradient(input: Tensor, grad: Tensor) -> Tensor:
    """[outputs, 9, inputs]."""
    total = input.new_zeros(36, grad.shape[1], input.shape[1], dtype=torch.float32)
    for (_, tiles), (_, grad_tiles) in zip(_tiles("input", input), _tiles("gradient", grad)):
        total.baddbmm_(grad_tiles.mT, tiles)
    return torch.matmul(_weight_transform().T, total.transpose(0, 1)).to(input.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    grad, needed = channels_last(grad), ctx.needs_input_grad
    grad_input = _convolve(grad, weight.transpose(0, 1), None, True) if needed[0] else None
    grad_weight = _weight_gradient(input, grad).unflatten(1, (3, 3)).permute(0, 3, 1, 2) if needed[1] else None
    grad_bias = grad.sum((0, 2, 3)) if needed[2] else None
    return grad_input, grad_weight, grad_bias, None


_weight_gradient.register_fake(lambda input, grad: input.new_empty(grad.shape[1], 9, input.shape[1]))
_convolve.register_autograd(_differentiate, setup_context=_save)


def _tiles(kernel: str, map: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each chunk's first tile, and its transform [36, tiles, C] in a buffer that the next chunk overwrites."""
    map = channels_last(map)
    batch, channels, height, width = map.shape
    tile_count = batch * math.ceil(height / 4) * math.ceil(width / 4)
    chunks = math.ceil(tile_count / _MAX_TILES)
    tiles_per_chunk = math.ceil(tile_count / chunks) | 1  # odd, so that the planes use different cache sets
    buffer = map.new_empty(36 * tiles_per_chunk * channels, dtype=torch.float32)
    for first in range(0, tile_count, tiles_per_chunk):
        count = min(tiles_per_chunk, tile_count - first)
        tiles = buffer[: 36 * count * channels].view(36, count, channels)
        _launch(kernel, map, tiles, first)
        yield first, tiles


def _launch(kernel: str, map: Tensor, tiles: Tensor, first: int, bias: Tensor | None = None) -> None:
    fields = {"map": map, "tiles": tiles, "bias": bias, "first": first, "count": tiles.shape[1]}
    fields |= {"channels": map.shape[1], "height": map.shape[2], "width": map.shape[3], "plane": tiles.stride(0)}
    launch("winograd", kernel, map, fields)


def _weight_transform() -> Tensor:
    """[36, 9]."""
    rows = torch.tensor(_WEIGHT_ROWS, dtype=torch.float32, device="cpu")
    return torch.kron(rows, rows) / 24**2
