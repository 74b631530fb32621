"""What follows a convolution, in one pass over its result: the bias, a residual and the ReLU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detector.ops.backend.launch import launch, widest_pack
from detector.ops.dispatch import has_kernel, is_eager
from detector.ops.tensors import cast, channels_last, empty_channels_last, wide_dtype


def bias_act(sums: Tensor, bias: Tensor | None, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """It may overwrite `sums` [B, C, H, W]. Channels beyond those of the bias are padding, and are dropped."""
    if bias is None and residual is None:
        return sums.relu_() if relu else sums
    if not (is_eager(sums) and sums.dim() == 4 and has_kernel("bias_act", sums.device, sums.dtype)):
        return plain_bias_act(sums, bias, residual, relu)
    if residual is not None:
        residual = channels_last(residual.to(sums.dtype).expand(-1, -1, *sums.shape[2:]))
    return _BiasAct.apply(channels_last(sums), cast(bias, wide_dtype(sums.dtype)), residual, relu)


def plain_bias_act(sums: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor:
    """It rounds once, as the kernel does."""
    if bias is not None:
        wide = sums[..., : len(bias), :, :] + bias.to(wide_dtype(sums.dtype))[:, None, None]
        sums = (wide if residual is None else wide + residual).to(sums.dtype)
    elif residual is not None:
        sums = sums.add_(residual)
    return sums.relu_() if relu else sums


def bias_act_gradients(grad: Tensor, rectified: Tensor | None, of_bias: bool) -> tuple[Tensor, Tensor | None]:
    """That of the sums and the residual, and that of the bias. `rectified` is the result, if there was a ReLU."""
    if rectified is not None:
        grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
    return grad, grad.sum((0, 2, 3), dtype=wide_dtype(grad.dtype)) if of_bias else None


class _BiasAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor:
        batch, sum_channels, height, width = sums.shape
        channels = sum_channels if bias is None else len(bias)
        ctx.padding = sum_channels - channels
        output = empty_channels_last((batch, channels, height, width), sums) if ctx.padding else sums
        tensors = {"sums": sums, "bias": None if bias is None else bias.contiguous(), "residual": residual}
        fields = {"pixels": batch * height * width, "channels": channels, "sum_channels": sum_channels, "relu": relu}
        pack = widest_pack([tensor for tensor in tensors.values() if tensor is not None], channels, sum_channels)
        launch("bias_act", "forward", sums, tensors | fields | {"output": output}, output.numel() // pack, pack)
        if output is sums:
            ctx.mark_dirty(sums)
        ctx.save_for_backward(output if relu else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, grad_bias = bias_act_gradients(grad, ctx.saved_tensors[0], ctx.needs_input_grad[1])
        grad_sums = functional.pad(grad, (0, 0, 0, 0, 0, ctx.padding)) if ctx.padding else grad
        return grad_sums, grad_bias, grad if ctx.needs_input_grad[2] else None, None
