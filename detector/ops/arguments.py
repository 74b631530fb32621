"""Reading the ops' arguments, and refusing by name any that would make a kernel misread memory."""

import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detector.ops.backend.sources import DTYPES
from detector.ops.tensors import wide_dtype

Pair = int | tuple[int, int] | list[int]  # one number for both axes, or (y, x). TorchScript knows no Sequence
_MAX_LEVELS = 8  # as in roi_align.h and deform_roi_pool.h
_MAX_SIDE = 2**29  # FAR in numeric.h. Near 2^31, the last pixel's position would round to beyond an int


@torch.jit.ignore
def pair(value: Pair) -> tuple[int, int]:
    if type(value) is int:
        return value, value
    values = list(value) if isinstance(value, (Sequence, np.ndarray)) else [value]
    first, second = values * 2 if len(values) == 1 else values
    return operator.index(first), operator.index(second)


def check_floats(op: str, **tensors: Tensor | None) -> None:
    """All are floating point and on one device."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in DTYPES:
            raise TypeError(f"{op}: {name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}")
    check_device(op, **tensors)


def check_device(op: str, **tensors: Tensor | None) -> None:
    """The first is never None."""
    first, *others = tensors.values()
    for other in others:
        if other is not None and other.device != first.device:  # type: ignore[union-attr]
            found = ", ".join(f"{name} on {one.device}" for name, one in tensors.items() if one is not None)
            raise ValueError(f"{op}: all tensors must be on one device, but found {found}")


def check_shape(op: str, name: str, tensor: Tensor | None, *shape: int | str) -> None:
    """The tensor, if there is one, has this shape. A string stands for any size."""
    if tensor is None:
        return
    fits = tensor.dim() == len(shape)
    for wanted, size in zip(shape, tensor.shape):
        fits = fits and (type(wanted) is str or wanted == size)
    if not fits:
        raise ValueError(f"{op}: {name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")


def check_map(op: str, input: Tensor) -> None:
    check_shape(op, "input", input, "B", "C", "H", "W")
    if not 0 < input.shape[2] * input.shape[3] < 2**31:
        raise ValueError(f"{op}: a map must have between 1 and 2^31 pixels, but input has shape {list(input.shape)}")
    if any(type(side) is int and side > _MAX_SIDE for side in input.shape[2:]):  # an export's sizes stay open
        raise ValueError(f"{op}: a map's sides must be at most 2^29, but input has shape {list(input.shape)}")


def check_pyramid(op: str, maps: list[Tensor], scales: list[float], rois: Tensor, levels: Tensor | None) -> None:
    """The maps share device, dtype, B and C, since a kernel reads every map as it reads the first."""
    if not 1 <= len(maps) == len(scales) <= _MAX_LEVELS:
        raise ValueError(f"{op}: need 1 to {_MAX_LEVELS} maps and as many scales, not {len(maps)} and {len(scales)}")
    check_shape(op, "rois", rois, "K", 5)
    check_shape(op, "levels", levels, rois.shape[0])
    for index, level in enumerate(maps):
        check_map(op, level)
        check_shape(op, f"maps[{index}]", level, *maps[0].shape[:2], "H", "W")
        check_device(op, map=level, rois=rois, levels=levels)
        if level.dtype != maps[0].dtype:
            raise TypeError(f"{op}: the maps must share a dtype, but found {maps[0].dtype} and {level.dtype}")


@torch.jit.ignore
def checked_rois(op: str, input: Tensor, boxes: Tensor | list[Tensor], bins: tuple[int, int]) -> Tensor:
    """[K, 5] rows of (image, x1, y1, x2, y2), never below fp32, from that form or one [k, 4] tensor per image."""
    check_map(op, input)
    if min(bins) < 1:
        raise ValueError(f"{op}: output_size must be positive, not {bins}")
    dtype = wide_dtype(input.dtype)
    if isinstance(boxes, Tensor):
        check_shape(op, "boxes", boxes, "K", 5)
        check_floats(op, input=input, boxes=boxes)
        return boxes.detach() if boxes.dtype == dtype else boxes.detach().to(dtype)
    if len(boxes) > input.shape[0]:
        raise ValueError(f"{op}: boxes lists {len(boxes)} images, but input has {input.shape[0]}")
    check_floats(op, input=input)
    rows = [input.new_empty(0, 5, dtype=dtype)]
    for image, image_boxes in enumerate(boxes):
        check_shape(op, f"boxes[{image}]", image_boxes, "K", 4)
        check_floats(op, input=input, boxes=image_boxes)
        rows.append(torch.nn.functional.pad(image_boxes.detach().to(dtype), (1, 0), value=image))
    return torch.cat(rows)
