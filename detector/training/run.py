"""A training run: check everything that can be checked, then claim a folder and run the loop."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detector.config.keys import as_typed
from detector.config.training import RunConfig
from detector.data.autofit import anchor_warning, fit_keys
from detector.data.loader import TrainingBatches
from detector.data.shapes import generate_shapes
from detector.data.splits import Splits, load_splits
from detector.data.tiles import Tiling
from detector.data.verify import crowding_warning
from detector.errors import UserError, advice_on_memory
from detector.model.faster_rcnn import FasterRCNN
from detector.ops.doctor import ensure_kernels_checked
from detector.runtime import ranks
from detector.runtime.devices import deterministic_algorithms, require_precision, select_device
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.runtime.stop import Stop
from detector.training.folder import BEST, LAST, copy_run, locked, require_free, write_config
from detector.training.graphed_step import make_stepper
from detector.training.loop import run_to_the_end
from detector.training.resume import Start, find_start
from detector.training.state import History, RunState, restore
from detector.training.step import Stepper
from detector.training.timing import Stopwatch
from detector.training.validation import adopt_val
from detector.weights.checkpoint import Checkpoint
from detector.weights.pretrained import best_weights_for, initial_model


@dataclass(frozen=True)
class Run:
    folder: Path
    best: Path  # the checkpoint with the best AP
    metrics: dict[str, Any]  # of the last evaluation, as in metrics.json


@advice_on_memory("train.micro_batch (the batch stays the same), data.val_batch_size", "model.recompute=true")
def train(chosen: Mapping[str, Any], stop: Stop | None = None, recipe: Mapping[str, Any] | None = None) -> Run:
    """Train a detector. `chosen` holds the keys that the user set, nested as in RunConfig.

    `recipe` holds keys that go under these in a new run, and that a resumed one ignores.
    """
    with ranks.joined(), torch.inference_mode(False), torch.enable_grad(), ExitStack() as until_the_end:
        run = _set_up(chosen, recipe or {}, until_the_end)
        run_to_the_end(run, stop or Stop())
    return Run(run.folder, run.folder / BEST, run.history.metrics)


def _set_up(chosen: Mapping[str, Any], recipe: Mapping[str, Any], until_the_end: ExitStack) -> RunState:
    stopwatch = Stopwatch()
    start = ranks.on_first(lambda: find_start(chosen, recipe))
    config = start.config
    if config.train.batch_size % ranks.count():
        raise UserError(f"train.batch_size={config.train.batch_size} is not a multiple of the {ranks.count()} ranks.")
    if config.weights == "auto":
        config = replace(config, weights=best_weights_for(config.model))
    device = _borrow_device(config, until_the_end)

    def claim_folder() -> Path:
        folder = output_folder(config.output)
        until_the_end.enter_context(locked(folder))
        if not start.in_place:
            require_free(folder)
        return folder

    # Generated data lives in the folder. Otherwise it is claimed last, so that a mistake leaves nothing behind.
    generate_in = ranks.on_first(claim_folder) if config.data.generate and not config.data.train else None
    splits = _read_data(config, generate_in)
    model = ranks.on_first(lambda: _starting_model(start, config, splits))
    config = replace(config, model=model.config)
    splits = splits.with_contrast(model.config.contrast)
    unmatched = None if config.autofit else anchor_warning(splits.train, model.config)
    for warning in (unmatched, crowding_warning(splits.val, model.config)):
        if warning:
            log.info(warning)
    ensure_kernels_checked(device)

    stepper, history = make_stepper(model, config, device), History()
    until_the_end.callback(stepper.close)
    if start.checkpoint and start.checkpoint.training:
        history = restore(stepper, start.checkpoint.training, start.origin / LAST)
    batches = _batches(splits, config)
    total = config.train.steps or max(config.train.min_steps, config.train.epochs * batches.steps_per_epoch)
    batches.total_steps = total
    if stepper.steps > total:
        raise UserError(f"resume: the run is at step {stepper.steps}, past the {total} asked for. Raise train.steps.")

    folder = generate_in or ranks.on_first(claim_folder)
    if (last := start.checkpoint) and not start.in_place:
        ranks.on_first(lambda: copy_run(last, start.origin, folder, config))
    ranks.on_first(lambda: write_config(folder, config))
    log.info(_describe(stepper, splits, folder, total))
    if recipe and device.type == "cpu" and not stepper.steps:
        log.info("This default recipe is meant for a GPU. On a CPU, stop it and add experiment=quick.")
    run = RunState(stepper, history, batches, splits.val, total, folder, stopwatch)
    adopt_val(run, start.names_other_val)
    return run


def _borrow_device(config: RunConfig, until_the_end: ExitStack) -> torch.device:
    """Select the device. The caller gets back its current GPU, its random state and its warning filters."""
    if torch.cuda.is_initialized():
        until_the_end.callback(torch.cuda.set_device, torch.cuda.current_device())
    device = select_device(config.device)
    require_precision(device, config.precision)
    until_the_end.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"))
    if config.deterministic:
        until_the_end.enter_context(deterministic_algorithms(True))
    if torch.distributed.is_initialized():
        until_the_end.enter_context(warnings.catch_warnings())
        # They differ only along the unit axes of 1x1 kernels, where a stride means nothing.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    return device


def _read_data(config: RunConfig, generate_in: Path | None) -> Splits:
    data = config.data
    if generate_in:
        train, val = ranks.on_first(lambda: generate_shapes(generate_in / "data"))
        data = replace(data, train=str(train), val=data.val or str(val))
    splits = ranks.on_first(lambda: load_splits(data, config.seed))
    for problem in splits.problems:
        log.info(problem)
    return splits


def _starting_model(start: Start, config: RunConfig, splits: Splits) -> FasterRCNN:
    classes = list(splits.train.classes)
    if start.checkpoint is None:
        torch.default_generator.manual_seed(config.seed)
        model = initial_model(start.chosen_model, classes, config.weights)
        model.category_ids = [category.id for category in splits.train.categories]
        return _fitted(model, splits, start) if config.autofit else model
    if classes != start.checkpoint.classes:
        raise UserError(
            f"resume: the run's classes are {start.checkpoint.classes}, but data.train has {classes}.\n"
            "To fine-tune on other classes, start a new run with weights= set to its last.pt."
        )
    return start.checkpoint.to_model(start.origin / LAST, start.chosen_model)


def _fitted(model: FasterRCNN, splits: Splits, start: Start) -> FasterRCNN:
    keys = fit_keys(splits.train, model.config, fixed=start.chosen_model)
    choice = " ".join(f"model.{key}={as_typed(value)}" for key, value in keys.items())
    log.info(f"Autofit {choice or 'changes no anchors, tiles or caps'}")
    return Checkpoint.of(model).to_model("the starting weights", keys) if keys else model


def _batches(splits: Splits, config: RunConfig) -> TrainingBatches:
    return TrainingBatches(
        splits.train,
        config.augment,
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
    )


def _describe(stepper: Stepper, splits: Splits, folder: Path, total: int) -> str:
    config, model = stepper.config, stepper.model
    parameters = sum(parameter.numel() for parameter in model.parameters())
    name = model.config.backbone + (f" with DCNv{model.config.dcn_version}" if model.config.dcn_stages else "")
    origin = f"resumed at step {stepper.steps}" if stepper.steps else f"from {config.weights or 'scratch'}"
    where = f"{ranks.count()} x {stepper.device.type}" if ranks.count() > 1 else str(stepper.device)
    return (
        f"Model   {name}, {parameters / 1e6:.1f}M parameters, {origin}, {config.precision} on {where}\n"
        f"Data    {len(splits.train):,} train and {len(splits.val):,} val images, {len(model.classes)} classes; "
        f"{total:,} steps of {config.train.batch_size} images\n"
        f"Folder  {folder}"
    )
