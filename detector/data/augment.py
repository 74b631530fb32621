"""Resizing and augmenting one training image. It stays uint8 throughout."""

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from detector.batch import resized_size
from detector.config.data import AugmentConfig

_MIN_CROPPED_SIZE = 1.0  # pixels; a sliver that a crop leaves of a box shows nothing of its object


def augment(
    image: Tensor,
    boxes: Tensor,
    labels: Tensor,
    config: AugmentConfig,
    min_size: float,
    max_size: float,
    random: np.random.Generator,
    turn: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Every choice comes from `random`, so it does not matter which process runs this. `turn`: by a quarter."""
    height, width = image.shape[1:]
    window = resized_size(height, width, min_size * random.choice(config.scales), max_size)
    zoom = random.uniform(config.jitter[0], config.jitter[1]) if config.jitter else 1
    size = [max(1, round(side * zoom)) for side in window]
    image = functional.resize(image, size, antialias=False)  # as the model resizes at inference
    boxes = boxes * torch.tensor([size[1] / width, size[0] / height] * 2)

    keep = torch.ones_like(labels, dtype=torch.bool)
    if zoom > 1:
        top, left = (int(random.integers(side - kept + 1)) for side, kept in zip(size, window))
        image = functional.crop(image, top, left, *window)
        boxes = (boxes - torch.tensor([left, top] * 2)).clamp(min=0).minimum(torch.tensor(window[::-1] * 2))
        keep = (boxes[:, 2:] - boxes[:, :2] >= _MIN_CROPPED_SIZE).all(1)
    if random.random() < config.flip:
        image = functional.horizontal_flip(image)
        boxes[:, [0, 2]] = image.shape[2] - boxes[:, [2, 0]]
    if config.vertical_flip and random.random() < config.vertical_flip:
        image = functional.vertical_flip(image)
        boxes[:, [1, 3]] = image.shape[1] - boxes[:, [3, 1]]
    if turn:  # a mirror along the diagonal, then one along either axis
        image, boxes, axis = image.transpose(1, 2), boxes[:, [1, 0, 3, 2]], int(random.integers(2))
        image = image.flip(2 - axis)
        boxes[:, [axis, axis + 2]] = image.shape[2 - axis] - boxes[:, [axis + 2, axis]]
    if config.color:
        image = _jitter_color(image, config.color, random)
    keep &= (boxes[:, 2:] > boxes[:, :2]).all(1)
    return image, boxes[keep], labels[keep]


def _jitter_color(image: Tensor, strength: float, random: np.random.Generator) -> Tensor:
    # Through Pillow, whose results, unlike PyTorch's sums, do not depend on the number of threads.
    picture = functional.to_pil_image(image)
    for adjust in (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation):
        picture = adjust(picture, random.uniform(1 - strength, 1 + strength))
    return functional.pil_to_tensor(functional.adjust_hue(picture, random.uniform(-strength, strength) / 8))
