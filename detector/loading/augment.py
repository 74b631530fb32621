"""Resizing and augmenting one training image. It stays uint8 throughout."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import ImageStat
from torch import Tensor
from torchvision.transforms.v2 import functional

from detector.config.data import AugmentConfig
from detector.loading.crops import mosaic
from detector.loading.decoding import to_picture
from detector.loading.sample import Sample
from detector.loading.turning import can_turn, turn
from detector.portable.pixels import resized_size

_MIN_CROPPED_SIZE = 1.0  # pixels; a sliver that a crop leaves of a box shows nothing of its object
_LUMA = np.array([0.299, 0.587, 0.114])  # the shares of red, green and blue in grey
_QUARTER_TURN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / 3**0.5  # of a colour, around the axis of the greys


def augment(
    sample: Sample,
    config: AugmentConfig,
    min_size: float,
    max_size: float,
    random: np.random.Generator,
    quarter_turn: bool = False,
    partners: Sequence[Sample] = (),
) -> Sample:
    """Resize and augment a sample, as a mosaic if it has `partners`.

    Every choice comes from `random`, so any process gives the same result.
    """
    short_side = min_size * random.choice(config.scales)
    sizes = [resized_size(*one.size, short_side, max_size) for one in (sample, *partners)]
    moved = [_move(one, size, config, random, quarter_turn) for one, size in zip((sample, *partners), sizes)]
    height, width = sizes[0][::-1] if quarter_turn else sizes[0]
    sample = mosaic(moved, height, width, random) if partners else moved[0]
    if config.color:
        sample = replace(sample, image=_jitter_color(sample.image, config.color, random))
    return sample.select(sample.box_sizes.min(1) > 0)


def _move(
    sample: Sample, size: tuple[int, int], config: AugmentConfig, random: np.random.Generator, quarter_turn: bool
) -> Sample:
    """Zoom, mirror and turn. Before the turn, the result is at most of `size`."""
    zoom = random.uniform(config.jitter[0], config.jitter[1]) if config.jitter else 1
    height, width = (max(1, round(side * zoom)) for side in size)
    sample = sample.resize(height, width)
    if config.rotate and can_turn(sample):
        sample = turn(sample, random.uniform(-config.rotate, config.rotate))
        sample = sample.select(sample.box_sizes.min(1) >= _MIN_CROPPED_SIZE)
    if zoom > 1:
        sample = _random_crop(sample, *size, random)
    if random.random() < config.flip:
        sample = sample.flip()
    if config.vertical_flip and random.random() < config.vertical_flip:
        sample = sample.flip(vertically=True)
    if quarter_turn:  # a mirror along the diagonal, then one along either axis
        sample = sample.transpose().flip(vertically=bool(random.integers(2)))
    return sample


def _random_crop(sample: Sample, height: int, width: int, random: np.random.Generator) -> Sample:
    top = int(random.integers(sample.size[0] - height + 1))
    left = int(random.integers(sample.size[1] - width + 1))
    cropped = sample.crop(left, top, left + width, top + height)
    return cropped.select(cropped.box_sizes.min(1) >= _MIN_CROPPED_SIZE)


def _jitter_color(image: Tensor, strength: float, random: np.random.Generator) -> Tensor:
    # Through Pillow, whose results, unlike PyTorch's sums, do not depend on the number of threads.
    if len(image) != 3:  # such bands have no hue, and change alike
        brightness, contrast = random.uniform(1 - strength, 1 + strength, 2)
        bands = (functional.adjust_brightness(functional.to_pil_image(band), brightness) for band in image)
        return torch.cat([functional.pil_to_tensor(functional.adjust_contrast(band, contrast)) for band in bands])
    brightness, contrast, saturation = random.uniform(1 - strength, 1 + strength, 3)
    angle = random.uniform(-strength, strength) / 8 * 2 * np.pi
    # All four changes are linear, so they take one pass over the pixels.
    hue = np.cos(angle) * np.eye(3) + np.sin(angle) * _QUARTER_TURN + (1 - np.cos(angle)) / 3
    matrix = brightness * contrast * hue @ (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    picture = to_picture(image)
    shift = brightness * (1 - contrast) * (_LUMA @ ImageStat.Stat(picture).mean)
    return functional.pil_to_tensor(picture.convert("RGB", tuple(np.c_[matrix, np.full(3, shift)].ravel())))
