"""The model that a run starts with: a new one, a resumed run's, or the caller's own."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic

import numpy as np
import torch

from detector.autofit.band_count import with_band_count
from detector.autofit.check_data import data_paths
from detector.autofit.choices import fit_keys, settled_keys
from detector.autofit.keypoint_fit import with_points_of
from detector.batch import Batch, round_up
from detector.config.data import DataConfig
from detector.config.keys import as_overrides, to_dict
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.datasets.annotations import Annotations, clean_name
from detector.datasets.problems import some
from detector.datasets.splits import Splits
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.portable.tiles import Tiling
from detector.runtime import ranks
from detector.runtime.devices import autocast
from detector.runtime.log import log
from detector.training.checkpoints import LAST
from detector.training.resume import Start, run_of
from detector.weights.checkpoint import Checkpoint, load_weights
from detector.weights.pretrained import StartingWeights, with_weights
from detector.weights.torchvision_import import COCO_CLASSES
from detector.weights.transfer import match_classes

_CPU_IMAGES, _MAX_CPU_SIDE = 2, 384  # a CPU is as fast on these as on more, while a GPU needs its real batch
_SHARE_IN_PASSES = 0.75  # of a run's time; the rest is the optimiser, evaluations and the start


def build_model(start: Start, splits: Splits, device: torch.device) -> tuple[Resolved[RunConfig], FasterRCNN]:
    """Return the finished config, with what the weights and autofit decide, and the model that it describes."""
    if start.checkpoint:
        _require_same_classes(start.checkpoint, splits)
        return start.resolved, start.checkpoint.to_model(start.origin / LAST, to_dict(start.resolved.config.model))
    resolved, weights = with_weights(start.resolved)
    resolved = with_points_of(splits.train, resolved)
    resolved, notes = with_band_count(resolved, splits.train)
    for note in notes:
        log.info(note)
    if (config := resolved.config).autofit:
        pixels = _affordable_pixels(config, splits.train.classes, device) if config.train.minutes else None
        fitted = fit_keys(splits, config, settled_keys(resolved), pixels)
        resolved = resolved.with_layers(found={**resolved.layers.found, **fitted})
        log.info(f"Autofit {' '.join(as_overrides(fitted)) or 'changes no anchors, tiles or caps'}")
    torch.default_generator.manual_seed(resolved.config.seed)
    model = FasterRCNN(resolved.config.model, splits.train.classes)
    model.category_ids = [category.id for category in splits.train.categories]
    weights.load_into(model)
    _name_lost_classes(weights, splits, config.data)
    return resolved, model


def _name_lost_classes(weights: StartingWeights, splits: Splits, data: DataConfig) -> None:
    """Say which of a checkpoint's classes have no boxes to train on, and how to keep them."""
    source = weights.content
    if weights.from_torchvision or not isinstance(source, Checkpoint) or source.classes == COCO_CLASSES:
        return
    kept = match_classes(classes_with_boxes(splits.train), source.classes)
    if not (lost := [name for place, name in enumerate(source.classes) if place not in kept]):
        return
    log.info(f"These classes of the weights have no boxes here, so the new model will not find them: {some(lost)}.")
    run = run_of(source, weights.path)
    earlier = run.config.data if run else DataConfig()
    # A set that was read with keys of its own cannot be named by its path alone.
    is_plain = earlier.train and not (earlier.images or earlier.rename)
    new = [path for path in _training_sets(earlier) if is_plain and path not in _training_sets(data)]
    sets = json.dumps([*(new or ["A_SET_OF_THEM"]), *_training_sets(data)], ensure_ascii=False, separators=(",", ":"))
    selection = "Add them to data.classes too." if data.classes else ""
    log.info(f"To keep them, train on their images as well: {shlex.quote(f'data.train={sets}')} {selection}".strip())


def classes_with_boxes(split: Annotations) -> list[str]:
    _, labels, usable = split.all_targets()
    return [split.classes[label - 1] for label in np.unique(labels[usable])]


def _training_sets(data: DataConfig) -> list[str]:
    return [str(path.absolute()) for path in data_paths(DataConfig(train=data.train, root=data.root))]


def in_class_order(splits: Splits, classes: Sequence[str]) -> Splits:
    """Number the data's classes as the caller's model does. Both must have the same names."""
    if sorted(map(clean_name, classes)) != sorted(splits.train.classes):
        raise UserError(
            f"The model's classes are {list(classes)}, but data.train has {list(splits.train.classes)}.\n"
            "Build the model for these, or set data.classes and data.rename."
        )
    train, val = (replace(split, classes=tuple(classes)) for split in (splits.train, splits.val))
    return replace(splits, train=train, val=val)


def prepare_custom_model(model: FasterRCNN, start: Start, splits: Splits) -> None:
    """Give the caller's model the run's config, and the weights of the resumed run or else of rank 0."""
    if start.checkpoint:
        _require_same_classes(start.checkpoint, splits)
        load_weights(model, start.checkpoint.weights, start.origin / LAST)
    elif ranks.count() > 1:
        model.load_state_dict(ranks.on_first(lambda: {name: one.cpu() for name, one in model.state_dict().items()}))
    model.config = start.resolved.config.model
    model.category_ids = [id for id in splits.train.category_ids if id is not None]
    model.zero_grad()


def training_scale(image_sizes: np.ndarray, config: ModelConfig) -> float:
    """Return the median factor by which images of these heights and widths [N, 2], or their tiles, are resized."""
    if tiling := Tiling.of(config):
        return tiling.resized_side / tiling.side
    return float(np.median(np.minimum(config.min_size / image_sizes.min(1), config.max_size / image_sizes.max(1))))


def _require_same_classes(checkpoint: Checkpoint, splits: Splits) -> None:
    if (classes := list(splits.train.classes)) != checkpoint.classes:
        raise UserError(
            f"resume: the run's classes are {checkpoint.classes}, but data.train has {classes}.\n"
            "To fine-tune on other classes, start a new run with weights= set to its last.pt."
        )


def _affordable_pixels(config: RunConfig, classes: tuple[str, ...], device: torch.device) -> float:
    """Return about how many pixels all ranks can train on in `train.minutes`, by timing forward and backward."""
    count = config.train.micro_batch or config.train.batch_size // ranks.count()
    side = round_up(min(config.model.min_size, config.model.max_size))
    if device.type == "cpu":
        count, side = min(count, _CPU_IMAGES), min(side, _MAX_CPU_SIDE)
    model = FasterRCNN(config.model, classes).to(device)
    batch = model.with_example_targets(_noise(count, side, config.model.bands)).to(device)
    for _ in range(2):  # the first pass also loads kernels
        start = monotonic()
        with autocast(device, config.precision):
            loss = torch.stack(list(model.losses(batch).values())).sum()
        loss.backward()
        loss.item()  # waits for the device
    pixels_per_second = ranks.count() * count * side**2 / (monotonic() - start)
    return _SHARE_IN_PASSES * pixels_per_second * 60 * (config.train.minutes or 0)


def _noise(count: int, side: int, channels: int) -> Batch:
    """Return a batch of random images, each with one object."""
    images = torch.randint(256, (count, side, side, channels), dtype=torch.uint8).permute(0, 3, 1, 2)
    boxes, labels = torch.tensor([0.25, 0.25, 0.75, 0.75]).repeat(count, 1, 1) * side, torch.ones(count, 1).long()
    return Batch(images, torch.full((count, 2), side), boxes, labels)
