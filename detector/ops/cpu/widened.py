"""Convolutions and linear layers that are usable in half precision on a CPU.

Without half arithmetic, PyTorch's own are 13 to 85 times slower than in fp32. Widening the operands for the one
call and rounding the result is a tensor core's arithmetic (half in, fp32 sum, half out) at about fp32's speed.
Only the half operands are saved for backward. The exception is bf16 on a CPU with AMX or AVX512-BF16, which PyTorch
uses by itself, at two to four times the speed of fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from detector.ops.arguments import Pair, pair
from detector.ops.cpu import conv_gradient, winograd
from detector.ops.dispatch import is_exporting, public_op
from detector.ops.fused.bias_act import bias_act
from detector.ops.tensors import cast, compute_dtype, in_layout_of
from detector.runtime.devices import has_native_bf16
from detector.runtime.torch_private import in_func_transform, tree_map_only

# Also slow in half, but a small part of a network: autograd may keep their widened operands.
_OTHER_PRODUCTS = {torch.matmul, Tensor.matmul, torch.bmm, functional.conv1d, functional.conv_transpose2d}
_OTHER_PRODUCTS |= {functional.scaled_dot_product_attention, functional.multi_head_attention_forward}
_HAS_NATIVE_BF16 = has_native_bf16()  # asked on import, since torch.compile cannot trace the question
_MOST_SCORES = 2**21  # of attention at a time, so that they stay in the cache


@torch.jit.ignore
@public_op
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """A convolution in autocast's dtype, or else in that of `input`."""
    dtype = compute_dtype(input)
    input, weight, bias = input.to(dtype), weight.to(dtype), cast(bias, dtype)
    stride, padding, dilation = pair(stride), pair(padding), pair(dilation)
    if not _uses_cpu_kernels(input) or (_is_native(dtype) and groups == 1):
        return functional.conv2d(input, weight, bias, stride, padding, dilation, groups)
    if stride == padding == dilation == (1, 1) and groups == 1 and winograd.is_faster(input, weight, dtype):
        return winograd.conv2d(input, weight, bias)
    if weight.shape[2:] == (1, 1) and stride != (1, 1) and padding == (0, 0):
        # With AVX2, PyTorch's own backward corrupts memory here if there are fewer than 8 channels.
        step_y, step_x = pair(stride)
        return conv2d(input[:, :, ::step_y, ::step_x], weight, bias, groups=groups)
    has_own_backward = weight.requires_grad and conv_gradient.is_faster(input, weight, pair(stride), pair(dilation))
    run: Any = WidenedConvolution.apply if dtype.itemsize == 2 or has_own_backward else functional.conv2d
    return run(input, weight, bias, stride, padding, dilation, groups)


@torch.jit.ignore
@public_op
def conv_bias_act(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: int, residual: Tensor | None, relu: bool
) -> Tensor:
    """`conv2d` with the padding that keeps the size, and then `bias_act`."""
    padding, dtype = weight.shape[2] // 2, compute_dtype(input)
    if is_exporting():  # other runtimes fuse by themselves, and expect the bias in its usual place
        return bias_act(conv2d(input, weight, bias, stride, padding), None, residual, relu)
    if stride == 1 and input.is_cpu and not _is_native(dtype) and winograd.is_faster(input, weight, dtype):
        return winograd.conv2d(input.to(dtype), weight.to(dtype), bias, cast(residual, dtype), relu)
    return bias_act(conv2d(input, weight, None, stride, padding), bias, residual, relu)


@public_op
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer in autocast's dtype, or else in that of `input`. On the CPU it may be a 1x1 convolution."""
    dtype = compute_dtype(input)
    if not _uses_cpu_kernels(input) or input.numel() == 0 or _is_native(dtype):
        return functional.linear(input.to(dtype), weight.to(dtype), cast(bias, dtype))
    pixels = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)  # [1, C, 1, rows], channels-last
    rows = conv2d(pixels, weight[:, :, None, None], bias)[0, :, 0].T
    return rows.reshape(*input.shape[:-1], weight.shape[0])


class widened_layers(TorchFunctionMode):
    """A context in which ordinary convolutions, linear layers and attention are widened, if they run in half on a CPU.

    Backward needs no context, unless it recomputes: enter this one inside a checkpointed function, not around it.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.conv2d or func is functional.linear or func in _OTHER_PRODUCTS:
            input = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            if input.is_floating_point() and compute_dtype(input).itemsize == 2 and _uses_cpu_kernels(input):
                if func is functional.scaled_dot_product_attention and _suits_products(args, kwargs):
                    return _attention_by_products(*args)
                if func in _OTHER_PRODUCTS:
                    return _in_fp32(func, args, kwargs, compute_dtype(input))
                func = _any_conv2d if func is functional.conv2d else _any_linear
        return func(*args, **kwargs)


def _in_fp32(func: Callable[..., Any], args: Any, kwargs: Any, result_dtype: torch.dtype) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        return tree_map_only(Tensor, lambda x: x.to(result_dtype), func(*args, **kwargs))


def _suits_products(args: Any, options: dict[str, Any]) -> bool:
    """Whether it is attention without options, over as many keys as queries, in a dtype that is native."""
    is_plain = len(args) == 3 and not any(isinstance(one, Tensor) or one for one in options.values())
    return is_plain and all(_is_native(one.dtype) and one.shape == args[0].shape for one in args)


def _attention_by_products(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """PyTorch's fused attention gains nothing from AVX512-BF16. Like it, this saves no scores for backward."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value

    if torch.is_grad_enabled() and any(one.requires_grad for one in (query, key, value)):
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    heads = max(1, _MOST_SCORES // query.shape[-2] ** 2)
    parts = zip(*(one.reshape(-1, *query.shape[-2:]).split(heads) for one in (query, key, value)))
    return torch.cat([attend(*part) for part in parts]).view(query.shape)


def _any_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` with the rest of PyTorch's contract: padding by name, no batch, a result in the input's layout."""
    if input.dim() == 3:
        return _any_conv2d(input[None], weight, bias, stride, padding, dilation, groups)[0]
    if padding == "same":
        extra_y, extra_x = (step * (size - 1) for step, size in zip(pair(dilation), weight.shape[2:]))
        padding = extra_y // 2, extra_x // 2
        if extra_y % 2 or extra_x % 2:
            input = functional.pad(input, (0, extra_x % 2, 0, extra_y % 2))
    elif isinstance(padding, str):  # "valid"
        padding = 0
    output = conv2d(input, weight, bias, stride, padding, dilation, groups)
    return output if weight.stride(1) == 1 and not weight.is_contiguous() else in_layout_of(input, output)


def _any_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with a contiguous result, as PyTorch's has."""
    return linear(input.contiguous(), weight, bias).contiguous()


def _uses_cpu_kernels(input: Tensor) -> bool:
    """Whether `input` is on the CPU, outside export, `torch.jit.trace` and `torch.func`: those need plain layers."""
    traced = is_exporting() or torch.jit.is_tracing() or in_func_transform()
    return input.is_cpu and not traced


def _is_native(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and _HAS_NATIVE_BF16


class WidenedConvolution(torch.autograd.Function):
    """PyTorch's convolution in fp32, with our kernel for the weight's gradient where that is faster."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.settings = settings
        with torch.autocast("cpu", enabled=False):
            wide = functional.conv2d(input.float(), weight.float(), cast(bias, torch.float32), *settings)
        return wide.to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        stride, padding, dilation, groups = ctx.settings
        of_input, of_weight, of_bias = ctx.needs_input_grad[:3]
        # The kernel has no second derivative.
        by_kernel = (
            of_weight and not torch.is_grad_enabled() and conv_gradient.is_faster(input, weight, stride, dilation)
        )
        needed = of_input, of_weight and not by_kernel, of_bias
        # The other gradients need only the input's shape and layout.
        wide_input = torch.empty_like(input, dtype=torch.float32) if by_kernel else input.float()
        wide_grad = grad.float()
        operands = wide_grad, wide_input, weight.float(), weight.shape[:1]
        wide = torch.ops.aten.convolution_backward(*operands, stride, padding, dilation, False, (0, 0), groups, needed)
        grads = [one.to(grad.dtype) if need else None for one, need in zip(wide, needed)]
        if by_kernel:
            grads[1] = conv_gradient.weight_gradient(input, wide_grad, weight.shape, stride, padding)
        return *grads, None, None, None, None
