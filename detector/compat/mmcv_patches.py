"""Replacing those of mmcv's Python wrappers that would round to half, copy results or repeat work."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from detector.compat import mmcv_ops
from detector.ops.tensors import wide_dtype

_Function = Callable[..., Any]


def apply() -> None:
    """Patch `mmcv.ops`, which has just been imported."""
    for name in ("roi_align", "roi_pool", "deform_roi_pool", "deform_conv2d", "modulated_deform_conv2d"):
        _replace(name, functools.partial(_direct, getattr(mmcv_ops, name)))
    _replace("batched_nms", _wide_batched_nms)
    _replace("sigmoid_focal_loss", _wide_focal_loss)


def _replace(name: str, wrap: Callable[[_Function], _Function]) -> None:
    """Replace a function of `mmcv.ops`, also in the modules of that package that hold it."""
    original = getattr(sys.modules["mmcv.ops"], name)
    replacement = wrap(original)
    replacement.__module__, replacement.__name__, replacement.__qualname__ = "mmcv.ops", name, name  # for pickle
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("mmcv.ops") and vars(module).get(name) is original:
            setattr(module, name, replacement)


def _direct(ours: _Function, original: _Function) -> _Function:
    """Call our op without mmcv's autograd function, unless the ONNX exporter needs that function's `symbolic`."""

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (original if torch.jit.is_tracing() else ours)(*args, **kwargs)

    return call


def _wide_batched_nms(original: _Function) -> _Function:
    """mmcv keeps classes apart by adding large numbers to the boxes, which in half destroys them."""

    @functools.wraps(original)
    def batched_nms(boxes: Tensor, scores: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(boxes.dtype, scores.dtype)
        detections, kept = original(boxes.to(wide_dtype(dtype)), scores.to(wide_dtype(dtype)), *args, **kwargs)
        return detections.to(dtype), kept

    return batched_nms


def _wide_focal_loss(original: _Function) -> _Function:
    """mmcv sums the losses in the logits' dtype, where they overflow. Under autocast the result stays in fp32."""

    def sigmoid_focal_loss(input: Tensor, *args: Any) -> Tensor:
        loss = original(input.to(wide_dtype(input.dtype)), *args)
        return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)

    return sigmoid_focal_loss
