"""Deformable convolution: a kernel gathers columns, and a matrix product does the rest.

B images, C input and O output channels, G weight groups, K kernel taps, P output positions of a chunk.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import Pair, check_floats, check_map, check_shape, pair
from detector.ops.backend.launch import launch_teams
from detector.ops.backend.sources import DTYPES
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import (
    Sums,
    cast,
    channels_last,
    compute_dtype,
    empty_channels_last,
    in_layout_of,
    largest,
    wide_dtype,
)

# Columns are K times the size of the input, so they exist one chunk at a time. The CPU's stays in its cache.
_CPU_CHUNK_BYTES = 8 << 20
_CUDA_CHUNK_BYTES = 128 << 20
_Geometry = list[tuple[int, int]]  # stride, padding and dilation


@public_op
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """torchvision's `deform_conv2d`: DCNv2 with a mask, v1 without.

    It runs in autocast's dtype, or else in that of `input`. Offset and mask are read in whatever dtype they have.
    """
    return _convolve(input, offset, weight, bias, mask, [pair(stride), pair(padding), pair(dilation)])


@torch.jit.ignore
def _convolve(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, geometry: _Geometry
) -> Tensor:
    _check(input, offset, weight, bias, mask, geometry)
    dtype = compute_dtype(input)
    features, weight = channels_last(input.to(dtype)), channels_last(weight.to(dtype))
    return in_layout_of(input, _operator(features, offset, weight, cast(bias, dtype), mask, *geometry))


def _check(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, geometry: _Geometry
) -> None:
    stride, padding, dilation = geometry
    op = "deform_conv2d"
    check_floats(op, input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    check_map(op, input)
    check_shape(op, "weight", weight, "O", "C / groups", "kernel height", "kernel width")
    if min(*stride, *dilation) < 1 or min(padding) < 0:
        raise ValueError(f"{op}: {stride=} and {dilation=} must be positive, and {padding=} not negative")
    batch, channels = input.shape[:2]
    outputs, group_channels, *kernel = weight.shape
    if channels == 0 or weight.numel() == 0 or channels % group_channels or outputs % (channels // group_channels):
        raise ValueError(f"{op}: a weight of shape {list(weight.shape)} does not fit {channels} input channels")
    reach = [dilation[i] * (kernel[i] - 1) + 1 for i in range(2)]
    size = [(input.shape[2 + i] + 2 * padding[i] - reach[i]) // stride[i] + 1 for i in range(2)]
    if size[0] < 1 or size[1] < 1:
        raise ValueError(f"{op}: the kernel is larger than the padded input of shape {list(input.shape)}")
    if size[0] * size[1] >= 2**31 or weight.shape[2:].numel() * channels >= 2**31:
        raise ValueError(f"{op}: an output's pixels, and the channels times the taps, must be fewer than 2^31")
    check_shape(op, "offset", offset, batch, "2 * offset groups * taps", *size)
    found, per_group = offset.shape[1], 2 * kernel[0] * kernel[1]
    if found == 0 or found % per_group or channels % (found // per_group):
        raise ValueError(f"{op}: offset has {found} channels, not {per_group} times a divisor of input's {channels}")
    check_shape(op, "mask", mask, batch, offset.shape[1] // 2, *size)
    check_shape(op, "bias", bias, outputs)


class _Columns:
    """The chunks of one call, and the views that make each a batch of G matrix products."""

    def __init__(self, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, *geometry: Any) -> None:
        self.input = channels_last(input)
        self.dtype = input.dtype if input.is_cuda else wide_dtype(input.dtype)  # `Column` in the kernels
        self.groups, self.taps = input.shape[1] // weight.shape[1], weight.shape[2] * weight.shape[3]
        self.offset_groups = offset.shape[1] // (2 * self.taps)
        self.pixels = offset.shape[2] * offset.shape[3]
        self.positions = offset.shape[0] * self.pixels
        # [G, O/G, KC/G]
        self.weight = _rows(weight).view(self.groups, weight.shape[0] // self.groups, -1).to(self.dtype)
        self.fields = {
            "input": self.input,
            "offset": offset,
            "offset_strides": offset.stride(),
            "offset_dtype": list(DTYPES).index(offset.dtype),
            "size": input.shape[2:],
            "out_size": offset.shape[2:],
            "kernel": weight.shape[2:],
            "channels": input.shape[1],
            "offset_groups": self.offset_groups,
            "group_channels": input.shape[1] // self.offset_groups,
            **dict(zip(("stride", "padding", "dilation"), geometry)),
        }
        if mask is not None:
            self.fields.update(mask=mask, mask_strides=mask.stride(), mask_dtype=list(DTYPES).index(mask.dtype))

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Ranges of positions, each with a [P, K, C] buffer."""
        budget = _CUDA_CHUNK_BYTES if self.input.is_cuda else _CPU_CHUNK_BYTES
        bytes_per_position = self.taps * self.input.shape[1] * self.dtype.itemsize
        size = max(1, min(self.positions, budget // bytes_per_position))
        buffer = self.input.new_empty(size, self.taps, self.input.shape[1], dtype=self.dtype)
        for first in range(0, self.positions, size):
            yield slice(first, first + size), buffer[: self.positions - first]

    def launch(self, kernel: str, chunk: slice, columns: Tensor, **gradients: Tensor | None) -> None:
        fields = self.fields | gradients
        fields.update(zip(("first_image", "first_pixel"), divmod(chunk.start, self.pixels)))
        fields.update(columns=columns, positions=len(columns))
        items = len(columns) * self.offset_groups * self.taps
        launch_teams("deform_conv", kernel, [self.input], fields, items, self.input.shape[1] // self.offset_groups)

    def by_group(self, rows: Tensor) -> Tensor:
        """[P, K, C] as [G, P, K, C/G], or [P, O] as [G, P, O/G]."""
        return rows.unflatten(-1, (self.groups, -1)).movedim(-2, 0)


def _rows(tensor: Tensor) -> Tensor:
    """[B, C, H, W] as [B * H * W, C]: a view of a channels-last tensor."""
    return channels_last(tensor).permute(0, 2, 3, 1).view(-1, tensor.shape[1])


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
    """Write `left @ right + bias` to `out`, without a copy in the usual case of one group and one dtype."""
    direct = out.is_contiguous() and out.dtype == left.dtype
    target = out.flatten(2) if direct else None
    product = torch.bmm(left, right, out=target) if bias is None else torch.baddbmm(bias, left, right, out=target)
    if not direct:
        out.copy_(product.view(out.shape))


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """A product whose sums come back unrounded, so that chunks add up in fp32."""
    dtype = wide_dtype(left.dtype)
    # PyTorch has this form on CUDA only, and for bf16 only from compute capability 8.0.
    on_cuda_in_half = left.is_cuda and left.dtype.itemsize == 2
    if on_cuda_in_half and (left.dtype == torch.float16 or torch.cuda.get_device_capability(left.device)[0] >= 8):
        return torch.bmm(left, right, out_dtype=dtype)
    return torch.bmm(left.to(dtype), right.to(dtype))


def _forward(input: Tensor, offset: Tensor, weight: Tensor, bias: Any, mask: Tensor | None, *geometry: Any) -> Tensor:
    output = _empty_result(input, offset, weight)
    plan = _Columns(input, offset, weight, mask, *geometry)
    bias = None if bias is None else bias.to(plan.dtype).reshape(plan.groups, 1, -1)
    with torch.autocast(input.device.type, enabled=False):
        for chunk, columns in plan.chunks():
            plan.launch("forward", chunk, columns)
            _multiply_into(plan.by_group(_rows(output)[chunk]), plan.by_group(columns).flatten(2), plan.weight.mT, bias)
    return output


def _empty_result(input: Tensor, offset: Tensor, weight: Tensor, *_: object) -> Tensor:
    return empty_channels_last((input.shape[0], weight.shape[0], *offset.shape[2:]), input)


@torch.library.custom_op("detector::deform_conv2d_backward", mutates_args=())
def _backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    input_needs_grad: bool,
) -> list[Tensor]:
    """The gradients of offset and weight, then that of the mask and that of the input where there is one."""

    def bound() -> Tensor:
        """As if every sample of an image fell on one pixel."""
        of_a_column = largest(grad) * weight.double().abs().sum(0).max()
        return of_a_column * (1 if mask is None else largest(mask)) * (plan.pixels * plan.taps)

    plan = _Columns(input, offset, weight, mask, stride, padding, dilation)
    sums = Sums(input.shape, grad, bound) if input_needs_grad else None
    grad_offset = empty_channels_last(offset.shape, offset)
    grad_mask = None if mask is None else empty_channels_last(mask.shape, mask)
    outputs = {"grad_offset": grad_offset, "grad_mask": grad_mask}
    outputs |= {"grad_input": sums.map, "unit": sums.unit} if sums else {}
    grad_rows, weight_sums = _rows(grad), None
    with torch.autocast(input.device.type, enabled=False):
        for chunk, columns in plan.chunks():
            grad_chunk = plan.by_group(grad_rows[chunk].to(plan.dtype))
            _multiply_into(plan.by_group(columns), grad_chunk, plan.weight)
            plan.launch(sums.kernel if sums else "backward", chunk, columns, **outputs)
            product = _wide_product(grad_chunk.mT, plan.by_group(columns).flatten(2))
            weight_sums = product if weight_sums is None else weight_sums.add_(product)
    grad_weight = empty_channels_last(weight.shape, weight)
    _rows(grad_weight).view(plan.weight.shape).copy_(grad.new_zeros(()) if weight_sums is None else weight_sums)
    gradients = [grad_offset, grad_weight, grad_mask, sums.result() if sums else None]
    return [tensor for tensor in gradients if tensor is not None]


@_backward.register_fake
def _empty_gradients(grad: Tensor, input: Tensor, *rest: Any) -> list[Tensor]:
    offset, weight, mask, *_, input_needs_grad = rest
    tensors = [offset, weight, mask, input if input_needs_grad else None]
    return [empty_channels_last(tensor.shape, tensor) for tensor in tensors if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, offset, weight, _, mask, *ctx.geometry = inputs
    ctx.save_for_backward(input, offset, weight, mask)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    input, offset, weight, mask = ctx.saved_tensors
    input_needs_grad, _, _, bias_needs_grad = ctx.needs_input_grad[:4]
    grad_offset, grad_weight, *rest = _backward(grad, input, offset, weight, mask, *ctx.geometry, input_needs_grad)
    grad_input = rest[-1] if input_needs_grad else None
    grad_bias = grad.sum((0, 2, 3)) if bias_needs_grad else None
    grad_mask = None if mask is None else rest[0]
    return grad_input, grad_offset, grad_weight, grad_bias, grad_mask, None, None, None


_operator = Operator("deform_conv2d", "deform_conv", _forward, _empty_result, reference.deform_conv2d)
_operator.custom_op.register_autograd(_differentiate, setup_context=_save)
