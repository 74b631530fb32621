"""A training run: claim a folder, check everything that can be checked, and make the Trainer."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detector.autofit.band_count import with_fitting_images
from detector.autofit.check_data import data_paths
from detector.autofit.choices import anchor_warning, crowding_warning
from detector.autofit.keypoint_fit import fitted_splits, safely_flipped
from detector.config.keys import flatten
from detector.config.layers import Layers
from detector.config.training import RunConfig
from detector.datasets.annotations import Wanted
from detector.datasets.shapes import SHAPES_NAMES, shapes_in
from detector.datasets.splits import Splits, load_splits
from detector.errors import UserError, advice_on_memory
from detector.inference.sources.read_ahead import SplitSource
from detector.loading.loader import TrainingBatches
from detector.model.faster_rcnn import FasterRCNN
from detector.ops.check.doctor import ensure_kernels_checked
from detector.portable.images import read_options
from detector.portable.tiles import Tiling, input_count
from detector.reports.board import Board
from detector.reports.loggers import require_loggers
from detector.runtime import ranks
from detector.runtime.devices import deterministic_algorithms, fastest_precision, require_precision, select_device
from detector.runtime.log import log
from detector.runtime.outputs import Outputs
from detector.runtime.stop import Stop
from detector.training.checkpoints import BEST, LAST, Checkpointer, restore, run_outputs
from detector.training.graphed_step import make_stepper
from detector.training.resume import CUSTOM_WEIGHTS, Start, find_start, with_absolute_paths, with_custom_model
from detector.training.schedule import Plan, Schedule
from detector.training.starting_model import (
    build_model,
    classes_with_boxes,
    in_class_order,
    prepare_custom_model,
    training_scale,
)
from detector.training.step import Stepper
from detector.training.timing import Stopwatch
from detector.training.trainer import Trainer
from detector.training.validation import History, Validator
from detector.weights.pretrained import starting_classes


@dataclass(frozen=True)
class Run:
    folder: Path
    best: Path  # the checkpoint with the best AP
    metrics: dict[str, Any]  # of the last evaluation, as in metrics.json


@advice_on_memory("train.micro_batch (the batch stays the same), data.val_batch_size", "model.recompute=true")
def train(
    keys: Layers | Mapping[str, Any],
    stop: Stop | None = None,
    custom_model: FasterRCNN | None = None,
    stopwatch: Stopwatch | None = None,
    on_evaluation: Callable[[dict[str, Any]], object] | None = None,
) -> Run:
    """Train a detector: `custom_model`, or the one that the keys describe. A mapping holds only the user's keys."""
    layers = keys if isinstance(keys, Layers) else Layers(user=flatten(keys), recipe_name="none")
    if custom_model is not None:
        layers = with_custom_model(layers, custom_model.config)
    with ranks.joined(), torch.inference_mode(False), torch.enable_grad(), ExitStack() as cleanup:
        trainer = _set_up(layers, custom_model, stopwatch or Stopwatch(), stop or Stop(), cleanup)
        trainer.train(on_evaluation)
    return Run(trainer.checkpointer.folder, trainer.checkpointer.folder / BEST, trainer.checkpointer.metrics)


def _set_up(
    layers: Layers, custom_model: FasterRCNN | None, stopwatch: Stopwatch, stop: Stop, cleanup: ExitStack
) -> Trainer:
    """Check the keys, the folder, the data and the weights. `cleanup` ends with the run."""
    start = ranks.on_first(lambda: find_start(layers))
    config = with_absolute_paths(start.resolved.config)
    ranks.on_first(lambda: require_loggers(config.train.loggers))
    outputs = _claim_folder(config, start, cleanup)
    _refuse_early(config, custom_model)
    device = _set_up_device(config, cleanup)
    if config.precision == "auto":
        precision = ranks.on_first(lambda: fastest_precision(device, config.model.from_timm))
        start = replace(start, resolved=start.resolved.inheriting({"precision": precision}))

    splits = ranks.on_first(lambda: _read_data(config, outputs, start))
    if custom_model is None:
        resolved, model = ranks.on_first(lambda: build_model(start, splits, device))
    else:
        resolved, model, splits = start.resolved, custom_model, in_class_order(splits, custom_model.classes)
        prepare_custom_model(custom_model, start, splits)
    config = with_absolute_paths(resolved.config)
    splits, notes = ranks.on_first(lambda: with_fitting_images(splits, config))
    for note in notes:
        log.info(note)
    model.training_scale = training_scale(splits.train.sizes, config.model)
    splits, notes = fitted_splits(splits, config)
    _warn_about_the_data(splits, config, notes)
    ensure_kernels_checked(device)

    stepper = cleanup.enter_context(closing(make_stepper(model, config, device)))
    history, planned = History(), Plan()
    if start.checkpoint:
        history, planned = restore(start.checkpoint, start.origin / LAST, stepper, stopwatch)
    batches = _batches(splits, config)
    plan = config.train, batches.steps_per_epoch, input_count(splits.val.sizes, batches.tiling), stepper.steps
    schedule = ranks.on_first(lambda: Schedule.of(*plan, stopwatch.total(), planned))
    checkpointer = Checkpointer(outputs, stepper, schedule, stopwatch, resolved.layers.recipe_name or "")
    board = Board(outputs, config)
    checkpointer.begin(history, start.checkpoint, start.origin)
    val = cleanup.enter_context(closing(SplitSource(splits.val, config.model, config.data, device)))

    log.info(f"Recipe  {resolved.layers.recipe_note}")
    log.info(_describe(stepper, splits, outputs.folder, schedule.total))
    validator = Validator(stepper, val, board, history)
    return Trainer(stepper, batches, schedule, validator, checkpointer, board, stopwatch, stop)


def _claim_folder(config: RunConfig, start: Start, cleanup: ExitStack) -> Outputs:
    """Only rank 0 holds the folder. The others learn its name."""
    generates = config.data.generate and not config.data.train and not start.in_place
    output, inputs = start.origin if start.in_place else config.output, data_paths(config.data)
    outputs = ranks.on_first(lambda: run_outputs(output, start.in_place, SHAPES_NAMES if generates else (), inputs))
    outputs.folder = ranks.on_first(lambda: cleanup.enter_context(outputs).folder)
    return outputs


def _refuse_early(config: RunConfig, custom_model: FasterRCNN | None) -> None:
    """Raise for the mistakes that show before any data is read."""
    if config.train.batch_size % ranks.count():
        raise UserError(f"train.batch_size={config.train.batch_size} is not a multiple of the {ranks.count()} ranks.")
    if config.weights == CUSTOM_WEIGHTS and custom_model is None:
        raise UserError(
            "This run trains a model that was built in Python, and its files hold no code.\n"
            "Build the model again, and pass it as in detector.train(model=model, resume=RUN)."
        )


def _set_up_device(config: RunConfig, cleanup: ExitStack) -> torch.device:
    """Select the device. `cleanup` restores the caller's current GPU, its random state and its warning filters."""
    if torch.cuda.is_initialized():
        cleanup.callback(torch.cuda.set_device, torch.cuda.current_device())
    device = select_device(config.device)
    require_precision(device, config.precision)
    cleanup.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"))
    if config.deterministic:
        cleanup.enter_context(deterministic_algorithms(True))
    if torch.distributed.is_initialized():
        cleanup.enter_context(warnings.catch_warnings())
        # They differ only along the unit axes of 1x1 kernels, where a stride means nothing.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    return device


def _read_data(config: RunConfig, outputs: Outputs, start: Start) -> Splits:
    data = config.data
    if data.generate and not data.train:
        train, val = shapes_in(outputs, config.model.masks, reuse=start.in_place)
        data = replace(data, train=str(train), val=data.val or str(val))
    known = start.checkpoint.classes if start.checkpoint else starting_classes(config)
    splits = load_splits(data, config.seed, wanted=Wanted.by(config.model), starting_classes=known)
    if start.checkpoint and set(splits.train.classes) == set(known):
        splits = in_class_order(splits, known)
    elif start.checkpoint and set(classes_with_boxes(splits.train)) <= set(known):
        with suppress(UserError):  # the set's list has changed, but it may still have all that the run learns
            splits = load_splits(replace(data, classes=tuple(known)), config.seed, wanted=Wanted.by(config.model))
    for problem in splits.problems:
        log.info(problem)
    return splits


def _warn_about_the_data(splits: Splits, config: RunConfig, notes: list[str]) -> None:
    unmatched = None if config.autofit else anchor_warning(splits.train, config.model)
    for warning in filter(None, [*notes, unmatched, crowding_warning([splits.train, splits.val], config.model)]):
        log.info(warning)


def _batches(splits: Splits, config: RunConfig) -> TrainingBatches:
    return TrainingBatches(
        splits.train,
        safely_flipped(config.augment, splits.train),
        config.model.min_size,
        config.model.max_size,
        config.seed,
        config.train.batch_size,
        config.train.micro_batch,
        rank=ranks.index(),
        ranks=ranks.count(),
        skip_unreadable=config.data.skip_unreadable,
        balance=config.train.balance,
        tiling=Tiling.of(config.model),
        read_options=read_options(config.model),
    )


def _describe(stepper: Stepper, splits: Splits, folder: Path, total: int) -> str:
    config, model = stepper.config, stepper.model
    parameters = sum(parameter.numel() for parameter in model.parameters())
    name = model.config.backbone + (f" with DCNv{model.config.dcn_version}" if model.config.dcn_stages else "")
    weights = "its own weights" if config.weights == CUSTOM_WEIGHTS else config.weights or "scratch"
    if weights == "imagenet" and model.config.backbone.startswith("timm/"):
        weights = "its pretrained weights"  # not all of timm's are from ImageNet
    origin = f"resumed at step {stepper.steps}" if stepper.steps else f"from {weights}"
    where = f"{ranks.count()} x {stepper.device.type}" if ranks.count() > 1 else str(stepper.device)
    length = f"{config.train.minutes:g} minutes in steps" if config.train.minutes else f"{total:,} steps"
    return (
        f"Model   {name}, {parameters / 1e6:.1f}M parameters, {origin}, {config.precision} on {where}\n"
        f"Data    {len(splits.train):,} train and {len(splits.val):,} val images, {len(model.classes)} classes; "
        f"{length} of {config.train.batch_size} images\n"
        f"Folder  {folder}"
    )
