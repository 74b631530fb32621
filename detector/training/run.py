"""A training run: check everything that can be checked, then claim a folder and run the loop."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detector.autofit.choices import anchor_warning, crowding_warning
from detector.config.keys import flatten
from detector.config.layers import Layers
from detector.config.training import RunConfig
from detector.datasets.shapes import generate_shapes
from detector.datasets.splits import Splits, load_splits
from detector.errors import UserError, advice_on_memory
from detector.inference.sources.read_ahead import SplitSource
from detector.loading.loader import TrainingBatches
from detector.model.faster_rcnn import FasterRCNN
from detector.ops.check.doctor import ensure_kernels_checked
from detector.portable.images import read_options
from detector.portable.tiles import Tiling, input_count
from detector.runtime import ranks
from detector.runtime.devices import deterministic_algorithms, fastest_precision, require_precision, select_device
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.runtime.stop import Stop
from detector.training.budget import first_total
from detector.training.folder import BEST, LAST, copy_run, locked, require_free, write_config
from detector.training.graphed_step import make_stepper
from detector.training.loop import run_training
from detector.training.pace import INFERENCE_COST
from detector.training.resume import CUSTOM_WEIGHTS, Start, find_start, with_absolute_paths, with_custom_model
from detector.training.schedule import Schedule
from detector.training.starting_model import build_model, in_class_order, prepare_custom_model
from detector.training.state import History, RunState, restore
from detector.training.step import Stepper
from detector.training.timing import Stopwatch
from detector.training.validation import reset_best_if_val_changed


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
) -> Run:
    """Train a detector: `custom_model`, or the one that the keys describe. A mapping holds only the user's keys."""
    layers = keys if isinstance(keys, Layers) else Layers(user=flatten(keys))
    if custom_model is not None:
        layers = with_custom_model(layers, custom_model.config)
    with ranks.joined(), torch.inference_mode(False), torch.enable_grad(), ExitStack() as cleanup:
        run = _set_up(layers, custom_model, stopwatch or Stopwatch(), cleanup)
        run_training(run, stop or Stop())
    return Run(run.folder, run.folder / BEST, run.history.metrics)


def _set_up(layers: Layers, custom_model: FasterRCNN | None, stopwatch: Stopwatch, cleanup: ExitStack) -> RunState:
    """Check the keys, the data and the weights, and make all that the loop needs. `cleanup` ends with the run."""
    start = ranks.on_first(lambda: find_start(layers))
    config = with_absolute_paths(start.resolved.config)
    ranks.on_first(lambda: _refuse_early(config, start, custom_model))
    device = _set_up_device(config, cleanup)
    precision = ranks.on_first(lambda: fastest_precision(device))
    start = replace(start, resolved=start.resolved.with_layers(device={"precision": precision}))

    def claim_folder() -> Path:
        folder = start.origin if start.in_place else output_folder(config.output)
        cleanup.enter_context(locked(folder))
        if not start.in_place:
            require_free(folder)
        return folder

    # Generated data lives in the folder. Otherwise it is claimed last, so that a mistake leaves nothing behind.
    generate_in = ranks.on_first(claim_folder) if config.data.generate and not config.data.train else None
    splits = _read_data(config, generate_in)
    if custom_model is None:
        resolved, model = ranks.on_first(lambda: build_model(start, splits, device))
    else:
        resolved, model, splits = start.resolved, custom_model, in_class_order(splits, custom_model.classes)
        prepare_custom_model(custom_model, start, splits)
    config = with_absolute_paths(resolved.config)
    _warn_about_anchors_and_limits(splits, config)
    ensure_kernels_checked(device)

    stepper, history = make_stepper(model, config, device), History()
    cleanup.callback(stepper.close)
    if start.checkpoint and start.checkpoint.training:
        history = restore(stepper, start.checkpoint.training, start.checkpoint.weights, start.origin / LAST)
    batches = _batches(splits, config)
    stopwatch.add_earlier(history.wall_seconds or {"steps": history.seconds})
    schedule = ranks.on_first(lambda: _schedule(stepper, batches, splits, stopwatch))

    folder = generate_in or ranks.on_first(claim_folder)
    if (last := start.checkpoint) and not start.in_place:
        ranks.on_first(lambda: copy_run(last, start.origin, folder, config))
    ranks.on_first(lambda: write_config(folder, config))
    log.info(f"Recipe  {resolved.layers.recipe_note}")
    log.info(_describe(stepper, splits, folder, schedule.total))
    if resolved.layers.recipe and device.type == "cpu" and not stepper.steps:
        log.info("This default recipe is meant for a GPU. On a CPU, stop it and add experiment=quick.")
    val = cleanup.enter_context(closing(SplitSource(splits.val, config.model, config.data, device)))
    run = RunState(stepper, history, batches, val, schedule, folder, stopwatch)
    reset_best_if_val_changed(run, start.val_path_changed)
    return run


def _refuse_early(config: RunConfig, start: Start, custom_model: FasterRCNN | None) -> None:
    """Raise for the mistakes that show before any data is read."""
    if config.output and not start.in_place:
        require_free(Path(config.output).expanduser())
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


def _read_data(config: RunConfig, generate_in: Path | None) -> Splits:
    data = config.data
    if generate_in:
        train, val = ranks.on_first(lambda: generate_shapes(generate_in / "data", masks=config.model.masks))
        data = replace(data, train=str(train), val=data.val or str(val))
    splits = ranks.on_first(lambda: load_splits(data, config.seed, masks=config.model.masks))
    for problem in splits.problems:
        log.info(problem)
    return splits


def _warn_about_anchors_and_limits(splits: Splits, config: RunConfig) -> None:
    unmatched = None if config.autofit else anchor_warning(splits.train, config.model)
    for warning in filter(None, [unmatched, crowding_warning([splits.train, splits.val], config.model)]):
        log.info(warning)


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
        read_options=read_options(config.model),
    )


def _schedule(stepper: Stepper, batches: TrainingBatches, splits: Splits, stopwatch: Stopwatch) -> Schedule:
    config, steps = stepper.config.train, stepper.steps
    total = config.steps or max(config.min_steps, config.epochs * batches.steps_per_epoch)
    plans = [(until, planned) for until, planned in config.earlier_plans]
    if config.minutes:
        total = first_total(config.minutes, steps, total, stopwatch.total())
        plans = plans if steps else []
    if steps > total:
        raise UserError(f"resume: the run is at step {steps}, past the {total} asked for. Raise train.steps.")
    inputs = input_count(splits.val.sizes, batches.tiling)
    return Schedule(config, total, batches.steps_per_epoch, inputs * INFERENCE_COST / config.batch_size, plans)


def _describe(stepper: Stepper, splits: Splits, folder: Path, total: int) -> str:
    config, model = stepper.config, stepper.model
    parameters = sum(parameter.numel() for parameter in model.parameters())
    name = model.config.backbone + (f" with DCNv{model.config.dcn_version}" if model.config.dcn_stages else "")
    weights = "its own weights" if config.weights == CUSTOM_WEIGHTS else config.weights or "scratch"
    origin = f"resumed at step {stepper.steps}" if stepper.steps else f"from {weights}"
    where = f"{ranks.count()} x {stepper.device.type}" if ranks.count() > 1 else str(stepper.device)
    length = f"{config.train.minutes:g} minutes in steps" if config.train.minutes else f"{total:,} steps"
    return (
        f"Model   {name}, {parameters / 1e6:.1f}M parameters, {origin}, {config.precision} on {where}\n"
        f"Data    {len(splits.train):,} train and {len(splits.val):,} val images, {len(model.classes)} classes; "
        f"{length} of {config.train.batch_size} images\n"
        f"Folder  {folder}"
    )
