"""What every op asks of its tensors: dtype, device, layout and shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detector.ops.backend.sources import DTYPES

Pair = int | Sequence[int]  # one number for both axes, or (y, x)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates, sums and losses that go with features of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def compute_dtype(features: Tensor) -> torch.dtype:
    """The dtype of a convolution over `features`: autocast's where it applies, or else their own."""
    device = features.device.type
    if features.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return features.dtype


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def pair(value: Pair) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    first, second = values * 2 if len(values) == 1 else values
    return first, second


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def empty_channels_last(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def in_layout_of(input: Tensor, output: Tensor) -> Tensor:
    """Kernels write channels-last. Code that passes plain tensors expects `.view` to work on the result."""
    return output if input.stride(1) == 1 and not input.is_contiguous() else output.contiguous()


def aligned_boxes(boxes: Tensor) -> Tensor:
    """Contiguous, and at an address from which CUDA can load a box at once."""
    boxes = boxes.contiguous()
    return boxes if boxes.data_ptr() % 16 == 0 else boxes.clone()


def check_floats(op: str, **tensors: Tensor | None) -> None:
    """All are floating point and on one device."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in DTYPES:
            raise TypeError(f"{op}: {name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}")
    check_device(op, **tensors)


def check_device(op: str, **tensors: Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    first, *others = devices.values()
    if any(device != first for device in others):
        found = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"{op}: all tensors must be on one device, but found {found}")


def check_shape(op: str, name: str, tensor: Tensor, *shape: int | str) -> None:
    """A letter stands for any size."""
    if tensor.dim() != len(shape) or any(
        not isinstance(want, str) and want != n for want, n in zip(shape, tensor.shape)
    ):
        raise ValueError(f"{op}: {name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")


def check_map(op: str, input: Tensor) -> None:
    check_shape(op, "input", input, "B", "C", "H", "W")
    if not 0 < input.shape[2] * input.shape[3] < 2**31:
        raise ValueError(f"{op}: a map must have between 1 and 2^31 pixels, but input has shape {list(input.shape)}")


def checked_rois(op: str, input: Tensor, boxes: Tensor | Sequence[Tensor], bins: tuple[int, int]) -> Tensor:
    """[K, 5] rows of (image, x1, y1, x2, y2), never below fp32, from that form or one [k, 4] tensor per image."""
    check_map(op, input)
    if min(bins) < 1:
        raise ValueError(f"{op}: output_size must be positive, not {bins}")
    dtype = wide_dtype(input.dtype)
    if isinstance(boxes, Tensor):
        check_shape(op, "boxes", boxes, "K", 5)
        check_floats(op, input=input, boxes=boxes)
        return boxes.detach().to(dtype)
    if len(boxes) > input.shape[0]:
        raise ValueError(f"{op}: boxes lists {len(boxes)} images, but input has {input.shape[0]}")
    check_floats(op, input=input)
    rows = [input.new_empty(0, 5, dtype=dtype)]
    for image, image_boxes in enumerate(boxes):
        check_shape(op, f"boxes[{image}]", image_boxes, "K", 4)
        check_floats(op, input=input, boxes=image_boxes)
        rows.append(torch.nn.functional.pad(image_boxes.detach().to(dtype), (1, 0), value=image))
    return torch.cat(rows)
