"""The model that a run starts with: a new one, a resumed run's, or the caller's own."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from detector.autofit.choices import with_autofit
from detector.config.keys import as_overrides, to_dict
from detector.config.layers import Resolved
from detector.config.training import RunConfig
from detector.datasets.annotations import clean_name
from detector.datasets.splits import Splits
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime import ranks
from detector.runtime.log import log
from detector.training.folder import LAST
from detector.training.resume import Start
from detector.training.speed_probe import affordable_pixels
from detector.weights.checkpoint import Checkpoint, load_weights
from detector.weights.pretrained import with_weights


def build_model(start: Start, splits: Splits, device: torch.device) -> tuple[Resolved[RunConfig], FasterRCNN]:
    """Return the finished config, with the layers of the weights and of autofit, and the model that it describes."""
    if start.checkpoint:
        _require_same_classes(start.checkpoint, splits)
        return start.resolved, start.checkpoint.to_model(start.origin / LAST, to_dict(start.resolved.config.model))
    resolved, weights = with_weights(start.resolved)
    fits_budget = resolved.config.autofit and resolved.config.train.minutes
    pixels = affordable_pixels(resolved.config, splits.train.classes, device) if fits_budget else None
    resolved = with_autofit(resolved, splits, pixels)
    if resolved.config.autofit:
        log.info(f"Autofit {' '.join(as_overrides(resolved.layers.autofit)) or 'changes no anchors, tiles or caps'}")
    torch.default_generator.manual_seed(resolved.config.seed)
    model = FasterRCNN(resolved.config.model, splits.train.classes)
    model.category_ids = [category.id for category in splits.train.categories]
    weights.load_into(model)
    return resolved, model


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


def _require_same_classes(checkpoint: Checkpoint, splits: Splits) -> None:
    if (classes := list(splits.train.classes)) != checkpoint.classes:
        raise UserError(
            f"resume: the run's classes are {checkpoint.classes}, but data.train has {classes}.\n"
            "To fine-tune on other classes, start a new run with weights= set to its last.pt."
        )
