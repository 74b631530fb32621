"""What stands in for `mmcv._ext`, mmcv's compiled module. Its functions write into tensors that the caller brings.

A backward function gets no graph, so it runs the forward pass again. `mmcv_patches` spares the usual callers that.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detector import __version__, ops
from detector.compat import mmcv_ops
from detector.compat.max_roi_align import max_roi_align
from detector.ops.arguments import checked_rois
from detector.ops.reference import SOFT_NMS_METHODS
from detector.ops.tensors import wide_dtype

_AVERAGE = 1  # of mmcv's pool modes
_OVER_FOREGROUND = 1  # of its modes of overlap: the shared area over the first box's
_EXACT_IN_BF16 = 256


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """Stand in for every other op, since importing `mmcv.ops` asks for all of them."""
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"detector.compat lacks mmcv's op {name}. It has RoIAlign, RoIPool, NMS, soft-NMS, DCN v1 and v2, "
            "deformable RoI pooling, the IoU and NMS of rotated boxes, and the sigmoid focal loss. For the others, "
            "install a compiled mmcv."
        )

    return missing


def get_compiler_version() -> str:
    return f"none (detector.compat {__version__})"


def get_compiling_cuda_version() -> str:
    return torch.version.cuda or "not available"


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    # mmcv rounds the threshold to fp32, which decides for an IoU that equals it.
    return ops.nms(_with_far_edge(boxes, offset), scores, float(np.float32(iou_threshold)))


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    settings = iou_threshold, sigma, min_score, SOFT_NMS_METHODS[method]
    kept, lowered = ops.soft_nms(_with_far_edge(boxes, offset), scores, *settings)
    dets[: len(kept), :4], dets[: len(kept), 4] = boxes[kept], lowered
    return kept


def _with_far_edge(boxes: Tensor, offset: int) -> Tensor:
    """With an `offset` of 1, mmcv counts the pixels at x2 and y2 as part of a box."""
    if offset == 0:
        return boxes
    return boxes + boxes.new_tensor([0, 0, offset, offset], dtype=wide_dtype(boxes.dtype))


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    boxes, others = (_in_degrees(one)[:, None] if aligned else _in_degrees(one) for one in (boxes1, boxes2))
    found = ops.box_iou_rotated(boxes, others)
    if mode_flag == _OVER_FOREGROUND:
        areas, other_areas = (one[..., 2:3] * one[..., 3:4] for one in (boxes, others))
        found = (found / (1 + found) * (1 + other_areas.mT / areas)).where(found > 0, 0)
    ious.copy_(found.view_as(ious))


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    ordered: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    """mmcv's kernels take labels and never compare them, so its boxes suppress each other across classes."""
    return ops.nms_rotated(_in_degrees(dets), scores, float(np.float32(iou_threshold)))


def _in_degrees(boxes: Tensor) -> Tensor:
    """mmcv's angles are clockwise, in radians. A further column is a score or a label."""
    boxes = boxes.to(wide_dtype(boxes.dtype))
    return torch.cat([boxes[:, :4], boxes[:, 4:5] * (-180 / math.pi)], 1)


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    settings = (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned
    if pool_mode == _AVERAGE:
        output.copy_(ops.roi_align(input, rois, *settings))
        return
    pooled, winners = max_roi_align(input, rois, *settings)
    output.copy_(pooled)
    # Only backward reads these. They have the dtype of `input`, which may be too coarse for coordinates.
    argmax_y.copy_(winners // _EXACT_IN_BF16)
    argmax_x.copy_(winners % _EXACT_IN_BF16)


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    settings = (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned

    def pool(input: Tensor) -> Tensor:
        if pool_mode == _AVERAGE:
            return ops.roi_align(input, rois, *settings)
        return max_roi_align(input, rois, *settings, argmax_y.long() * _EXACT_IN_BF16 + argmax_x.long())[0]

    _add_gradients(pool, grad_output, [grad_input], [grad_input])  # it is linear, so any input of that shape serves


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    bins = pooled_height, pooled_width
    rois = checked_rois("roi_pool", input, rois, bins)
    pooled, winners = torch.ops.detector.roi_pool(input.detach(), rois, bins, spatial_scale, True)
    output.copy_(pooled)
    argmax.copy_(winners)


def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    sums = grad_input.new_zeros(grad_input.shape, dtype=wide_dtype(grad_input.dtype))
    has_winner = argmax >= 0
    roi, channel, _, _ = has_winner.nonzero(as_tuple=True)
    places = rois[roi, 0].long(), channel, argmax[has_winner].long()
    sums.flatten(2).index_put_(places, grad_output[has_winner].to(sums.dtype), accumulate=True)
    grad_input.add_(sums)


def deform_roi_pool_forward(input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, **settings: Any) -> None:
    output.copy_(_deform_roi_pool(rois, **settings)(input, offset))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    **settings: Any,
) -> None:
    _add_gradients(_deform_roi_pool(rois, **settings), grad_output, [input, offset], [grad_input, grad_offset])


def _deform_roi_pool(rois: Tensor, pooled_height: int, pooled_width: int, **settings: Any) -> Callable[..., Tensor]:
    bins = pooled_height, pooled_width
    return lambda input, offset: mmcv_ops.deform_roi_pool(input, rois, offset, bins, **settings)


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor, **settings: int
) -> None:
    output.copy_(_deform_conv(settings)(input, offset, weight))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **settings: int,
) -> None:
    _add_gradients(_deform_conv(settings), grad_output, [input, offset, weight], [grad_input, grad_offset])


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    scale: float,
    **settings: int,
) -> None:
    def convolve(weight: Tensor) -> Tensor:
        return _deform_conv(settings)(input.detach(), offset.detach(), weight)

    _add_gradients(convolve, grad_output * scale, [grad_weight], [grad_weight])  # it is linear in the weight


def _deform_conv(settings: dict[str, int]) -> Callable[..., Tensor]:
    geometry: Any = [(settings[f"{name}H"], settings[f"{name}W"]) for name in ("d", "pad", "dilation")]
    geometry += [settings["group"], settings["deformable_group"], False, settings["im2col_step"]]
    return lambda input, offset, weight: mmcv_ops.deform_conv2d(input, offset, weight, *geometry)


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **settings: int,
) -> None:
    output.copy_(_modulated_deform_conv(settings)(input, offset, mask, weight, bias))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    **settings: int,
) -> None:
    gradients = [grad_input, grad_offset, grad_mask, grad_weight, grad_bias]
    _add_gradients(_modulated_deform_conv(settings), grad_output, [input, offset, mask, weight, bias], gradients)


def _modulated_deform_conv(settings: dict[str, int]) -> Callable[..., Tensor]:
    geometry: Any = [(settings[f"{name}_h"], settings[f"{name}_w"]) for name in ("stride", "pad", "dilation")]
    geometry += [settings["group"], settings["deformable_group"]]

    def convolve(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        used_bias = bias if settings["with_bias"] else None
        return mmcv_ops.modulated_deform_conv2d(input, offset, mask, weight, used_bias, *geometry)

    return convolve


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_losses(input, target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    def total(logits: Tensor) -> Tensor:
        return _focal_losses(logits, target, weight, gamma, alpha).sum()

    _add_gradients(total, input.new_ones(()), [input], [grad_input])


def _focal_losses(logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """Return the [N, classes] losses, in fp32 at least. A target that equals `classes` is the background."""
    logits = logits.to(wide_dtype(logits.dtype))
    is_positive = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    margins = logits.where(is_positive, -logits)
    # In logarithms, so that a confident logit gives neither log(0) nor, with gamma below 1, an infinite slope.
    losses = -functional.logsigmoid(margins) * (gamma * functional.logsigmoid(-margins)).exp()
    losses = torch.where(is_positive, alpha * losses, (1 - alpha) * losses)
    if weight.numel():
        losses = losses * functional.pad(weight, (0, 1), value=1)[target, None]  # the background's weight is 1
    return losses


def _add_gradients(function: Callable[..., Tensor], grad: Tensor, inputs: list[Tensor], sums: list[Tensor]) -> None:
    """Add to each of `sums` the gradient of `function(*inputs)` by the input in the same place."""
    leaves = [tensor.detach().requires_grad_(index < len(sums)) for index, tensor in enumerate(inputs)]
    with torch.enable_grad():
        result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves[: len(sums)], grad.to(result.dtype), materialize_grads=True)
    for total, gradient in zip(sums, gradients):
        total.add_(gradient)
