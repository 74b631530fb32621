"""A rough measure of the training speed, before there is a model to train, for `autofit` under `train.minutes`."""

from time import monotonic

import torch

from detector.batch import Batch, round_up
from detector.config.training import RunConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime import ranks
from detector.runtime.devices import autocast

_CPU_IMAGES, _MAX_CPU_SIDE = 2, 384  # a CPU is as fast on these as on more, while a GPU needs its real batch
_SHARE_IN_PASSES = 0.75  # of a run's time; the rest is the optimiser, evaluations and the start


def affordable_pixels(config: RunConfig, classes: tuple[str, ...], device: torch.device) -> float:
    """Return about how many pixels all ranks can train on in `train.minutes`, by timing forward and backward."""
    count = config.train.micro_batch or config.train.batch_size // ranks.count()
    side = round_up(min(config.model.min_size, config.model.max_size))
    if device.type == "cpu":
        count, side = min(count, _CPU_IMAGES), min(side, _MAX_CPU_SIDE)
    model = FasterRCNN(config.model, classes).to(device)
    batch = model.with_example_targets(_noise(count, side)).to(device)
    for _ in range(2):  # the first pass also loads kernels
        start = monotonic()
        with autocast(device, config.precision):
            loss = torch.stack(list(model.losses(batch).values())).sum()
        loss.backward()
        loss.item()  # waits for the device
    pixels_per_second = ranks.count() * count * side**2 / (monotonic() - start)
    return _SHARE_IN_PASSES * pixels_per_second * 60 * (config.train.minutes or 0)


def _noise(count: int, side: int) -> Batch:
    """Return a batch of random images, each with one object."""
    images = torch.randint(256, (count, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    boxes, labels = torch.tensor([0.25, 0.25, 0.75, 0.75]).repeat(count, 1, 1) * side, torch.ones(count, 1).long()
    return Batch(images, torch.full((count, 2), side), boxes, labels)
