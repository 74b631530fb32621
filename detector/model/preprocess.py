"""From torchvision's calling convention, lists of images and of targets, to a padded batch."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from detector.batch import Batch, pad_batch, round_up
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.boxes import sizes_of
from detector.ops.dispatch import is_exporting
from detector.ops.tensors import wide_dtype
from detector.portable.pixels import BRIGHTEST_FLOAT, per_band, resized_size
from detector.runtime.torch_private import assert_on_device


def make_batch(
    images: Sequence[Tensor],
    targets: Sequence[Mapping[str, Tensor]] | None,
    config: ModelConfig,
    class_count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Batch, Tensor]:
    """Resize and pad images into a batch of `dtype`, fp32 or fp64. Also return their own widths and heights [B, 2]."""
    if len(images) == 0:
        raise ValueError("images is empty")
    if targets is not None and len(targets) != len(images):
        raise ValueError(f"there are {len(images)} images but {len(targets)} targets")
    resized = [_resize(image, f"images[{i}]", config, dtype, device) for i, image in enumerate(images)]
    if targets is None:  # detecting waits for the device anyway
        require_unit_range(images, config)
    checked = [_checked_target(target, f"targets[{i}]", class_count) for i, target in enumerate(targets or [])]
    boxes = [boxes.to(device, dtype, non_blocking=True) for boxes, _ in checked]
    labels = [labels.to(device, non_blocking=True) for _, labels in checked]
    height, width = (round_up(max(image.shape[axis] for image in resized)) for axis in (1, 2))
    batch = pad_batch(resized, boxes, labels, height, width)

    original_sizes = torch.tensor([[image.shape[2], image.shape[1]] for image in images]).to(device, non_blocking=True)
    gt_boxes = rescale(batch.gt_boxes, original_sizes, batch.sizes)
    gt_labels = batch.gt_labels.where((sizes_of(gt_boxes) > 0).all(-1), 0)  # a box of no size is left out
    return batch._replace(gt_boxes=gt_boxes, gt_labels=gt_labels), original_sizes


def normalize(batch: Batch, config: ModelConfig, dtype: torch.dtype) -> Tensor:
    """Return the standardised pixels in `dtype`, with zeros in the padding."""
    white = 255 if batch.images.dtype == torch.uint8 else 1
    means, deviations = (per_band(values, config.channels) for values in (config.image_mean, config.image_std))
    planes = zip(batch.images.to(wide_dtype(dtype)).unbind(1), means, deviations, strict=True)
    standardized = [(plane - white * mean) / (white * std) for plane, mean, std in planes]
    rows = torch.arange(batch.images.shape[2], device=batch.images.device) < batch.sizes[:, 1:]
    columns = torch.arange(batch.images.shape[3], device=batch.images.device) < batch.sizes[:, :1]
    if is_exporting():  # other runtimes keep the channels first, and multiply much faster than they select
        return (torch.stack(standardized, 1) * rows[:, None, :, None] * columns[:, None, None]).to(dtype)
    inside = rows[:, :, None, None] & columns[:, None, :, None]
    return torch.stack(standardized, -1).to(dtype).where(inside, 0).permute(0, 3, 1, 2)


def with_mirror_images(batch: Batch) -> Batch:
    """Return a batch of 2B, in which each image is followed by its mirror image. The padding stays on the right."""
    x, widths = torch.arange(batch.images.shape[3], device=batch.images.device), batch.sizes[:, :1]
    columns = torch.where(x < widths, widths - 1 - x, x)  # [B, W]
    mirrored = batch.images.gather(3, columns[:, None, None].expand_as(batch.images))
    images = torch.stack([batch.images, mirrored], 1).flatten(0, 1)
    return batch._replace(images=images, sizes=batch.sizes[:, None].expand(-1, 2, -1).flatten(0, 1))


def rescale(boxes: Tensor, sizes: Tensor, new_sizes: Tensor) -> Tensor:
    """Scale boxes [B, *, 4] from images of `sizes` [B, 2] to images of `new_sizes`."""
    return boxes * (new_sizes.float() / sizes.float()).repeat(1, 2)[:, None]


def to_original(boxes: Tensor, sizes: Tensor, original_sizes: Tensor) -> Tensor:
    """Scale detected boxes [B, D, 4] to the original images, and clip what rounding took past their edges."""
    return rescale(boxes, sizes, original_sizes).minimum(original_sizes.repeat(1, 2)[:, None])


def _resize(image: Tensor, name: str, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Tensor:
    channels = config.bands
    if not isinstance(image, Tensor) or image.dim() != 3 or image.shape[0] != channels or image.numel() == 0:
        found = list(image.shape) if isinstance(image, Tensor) else type(image).__name__
        kind = "an RGB tensor" if channels == 3 else "a tensor of model.channels bands,"
        raise ValueError(f"{name} must be {kind} of shape [{channels}, H, W], not {found}")
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise TypeError(f"{name} must be uint8, or float in 0..1, not {image.dtype}")
    pixels = image.to(device, non_blocking=image.is_cpu).to(dtype)
    size = resized_size(image.shape[1], image.shape[2], config.min_size, config.max_size)
    if size != image.shape[1:]:
        pixels = functional.interpolate(pixels[None], size, mode="bilinear")[0]
    return pixels / 255 if image.dtype == torch.uint8 else pixels


def require_unit_range(images: Sequence[Tensor], config: ModelConfig) -> None:
    """Raise if a float image seems to be in 0..255 while the model expects 0..1."""
    white = max(1, *config.image_mean, *config.image_std)  # these keys may be given in 0..255 as well
    for i, image in enumerate(images):
        if image.is_floating_point() and image.max() > BRIGHTEST_FLOAT * white:
            raise UserError(f"images[{i}] is float and reaches {image.max():.0f}. Pass uint8, or divide it by 255.")


def _checked_target(target: Mapping[str, Tensor], name: str, class_count: int) -> tuple[Tensor, Tensor]:
    boxes, labels = target.get("boxes"), target.get("labels")
    if not isinstance(boxes, Tensor) or not isinstance(labels, Tensor):
        raise ValueError(f"{name} must hold the tensors 'boxes' and 'labels'")
    if boxes.numel() == 0 and labels.numel() == 0:
        return boxes.reshape(0, 4), labels.reshape(0)
    if labels.dim() != 1 or boxes.shape != (len(labels), 4) or labels.is_floating_point():
        raise ValueError(
            f"{name} must hold boxes [G, 4] and integer labels [G], "
            f"not {list(boxes.shape)} and {labels.dtype} {list(labels.shape)}"
        )
    require((labels >= 1) & (labels <= class_count), f"{name}['labels'] must run from 1 to {class_count}")
    sizes = sizes_of(boxes)
    require(sizes.isfinite() & (sizes >= 0), f"{name}['boxes'] must be finite x1, y1, x2, y2 with x1 <= x2, y1 <= y2")
    return boxes, labels


def require(condition: Tensor, message: str) -> None:
    if not condition.is_cpu:
        assert_on_device(condition.all(), message)  # the device checks, so that the host need not wait
    elif not condition.all():
        raise ValueError(message)
