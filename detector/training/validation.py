"""Scoring the validation split during training, and keeping the best weights."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import distributed

from detector.batch import Batch
from detector.datasets.annotations import Annotations
from detector.errors import UserError
from detector.inference.evaluate import gather_detections
from detector.inference.predictor import Predictor
from detector.inference.sources.read_ahead import SplitSource
from detector.loading.decoding import DecodedImage
from detector.loading.sample import Sample, add_masks, collate
from detector.loading.tile_samples import cut_tile
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.norms import running_statistics
from detector.model.preprocess import make_batch
from detector.portable.detections import Detections
from detector.portable.pixels import ReadOptions
from detector.portable.tiles import Tiling
from detector.reports.pictures import draw_boxes
from detector.reports.score_tables import format_scores
from detector.runtime import ranks
from detector.runtime.devices import peak_memory_mib, scoring_precision
from detector.runtime.files import write_json
from detector.runtime.log import log
from detector.scoring.coco_metrics import score
from detector.scoring.results import Results
from detector.scoring.scores import Scores
from detector.training.folder import BEST, METRICS, copy_best
from detector.training.state import RunState
from detector.training.step import Stepper, seed_device

_PICTURES = 4
_DRAWN_SCORE = 0.5


@dataclass(frozen=True)
class Validation:
    scores: Scores
    losses: dict[str, float]  # empty without train.val_loss
    pictures: list[Image.Image]  # on rank 0


def evaluation_is_due(run: RunState) -> bool:
    return run.schedule.evaluation_is_due(run.stepper.steps, run.history.evaluated_step)


def out_of_patience(run: RunState) -> bool:
    return run.history.evaluations_since_best >= (run.stepper.config.train.patience or math.inf)


def reset_best_if_val_changed(run: RunState, val_path_changed: bool) -> None:
    """Start the best score and the patience afresh if they come from another split, whose AP means something else."""
    history, val = run.history, run.val.split
    names = [val.path(index).name for index in range(len(val))]  # without their folder, which may move
    columns = np.array(names), val.starts, val.boxes, val.category_labels[val.box_categories], val.crowds
    outlines = (
        [val.segmentations.text[begin:end] for begin, end in val.segmentations.spans] if val.segmentations else []
    )
    digest = hashlib.sha256(b"".join([*(column.tobytes() for column in columns), *outlines])).hexdigest()
    differs = digest != history.val_digest if history.val_digest else val_path_changed
    if differs and history.evaluated_step:
        kept = run.folder / f"best-at-step-{history.best_step}.pt"
        ranks.on_first(lambda: copy_best(run.folder, kept))
        log.info(f"val has changed, so the best AP and the patience start afresh. The earlier best is kept as {kept}")
        history.best_ap, history.evaluated_step, history.evaluations_since_best = -1.0, 0, 0
    history.val_digest = digest


def evaluate(run: RunState) -> None:
    """Score the model, keep it if it is the best, and report the scores. All ranks call it together."""
    stepper, history, step = run.stepper, replace(run.history), run.stepper.steps
    validation = validate(stepper, run.val)
    metrics, summary = dict(validation.scores.metrics), stepper.read()
    if validation.losses and math.isfinite(loss := sum(validation.losses.values())):
        metrics["loss"] = loss
    ap = metrics[validation.scores.main_metric] or 0.0
    if improved := ap > history.best_ap:
        history.best_ap, history.best_step = ap, step
        with run.stopwatch.timing("saving"):
            ranks.on_first(lambda: stepper.checkpoint().save(run.folder / BEST))
    history.evaluated_step = step
    history.evaluations_since_best = 0 if improved else history.evaluations_since_best + 1
    history.metrics = metrics | {
        "step": step,
        f"best_{validation.scores.main_metric}": history.best_ap,
        "best_step": history.best_step,
        "precision": stepper.config.precision,
        "skipped_steps": summary.skipped,
        "replayed_steps": stepper.replayed_steps,
        "lowest_loss_scale": summary.lowest_loss_scale,
        "images_per_second": step * stepper.config.train.batch_size / history.seconds,
        "peak_memory_mib": peak_memory_mib(stepper.device),
        "seconds": run.stopwatch.seconds(),
    }
    scalars = {f"val/{name}": value for name, value in (metrics | validation.losses).items()}
    scalars |= {f"val_class_AP/{name}": value for name, value in metrics["per_class"].items()}
    scalars |= {f"val_class_mask_AP/{name}": value for name, value in metrics.get("mask_per_class", {}).items()}
    ranks.on_first(lambda: write_json(run.folder / METRICS, history.metrics))
    ranks.on_first(lambda: run.board.write(step, scalars, validation.pictures))
    run.history = history  # only now, so that an evaluation that is cut short counts as not done

    if step == run.schedule.total or out_of_patience(run):
        run.bar.close()
        log.info(format_scores(validation.scores, per_class=len(run.val.split.classes) <= 20))
    else:
        names = [name for name in ("AP", "AP50", "mask_AP", "loss") if metrics.get(name) is not None]
        shown = [f"{name} {metrics[name]:.3f}" for name in names]
        log.info(f"val at step {step}: {', '.join(shown)}{' (best)' if improved else ''}")


def validate(stepper: Stepper, source: SplitSource) -> Validation:
    """Run the model over the split once, for its scores and its losses. All ranks call it together."""
    model, config, device = stepper.scored_model(), stepper.config, stepper.device
    if ranks.count() > 1:
        for tensor in running_statistics(model):  # those that are not synchronised differ, and rank 0's are saved
            distributed.broadcast(tensor, 0)
    predictor = Predictor(model, device, scoring_precision(device, config.precision), stepper.free_memory)
    found, losses = {}, []
    for one, detections in predictor.stream(source):
        found[one.id] = detections
        if config.train.val_loss:
            seed_device(device, one.id)  # the same anchors and proposals are sampled at every evaluation
            with predictor.running():
                losses.append(_image_losses(model, Sample.of(source.split, one.id, one.image), device))

    val, per_image = gather_detections(source.split, found)
    all_losses = [row for part in ranks.gather(losses) for row in part]
    scores = ranks.on_first(lambda: score(val, Results.of(per_image, val), model.config.max_detections))
    mean_losses = ranks.on_first(lambda: _mean(all_losses))
    return Validation(scores, mean_losses, _draw(val, per_image[:_PICTURES], source.options))


def _image_losses(model: FasterRCNN, sample: Sample, device: torch.device) -> dict[str, float]:
    """Return the losses on what the model detects in: the resized image, or the mean over its tiles."""
    batches: Iterable[Batch]
    if tiling := Tiling.of(model.config):
        batches = (collate([cut_tile(sample, tile)]) for level in tiling.levels(*sample.size) for tile in level)
    else:
        target, class_count = sample.as_target(), len(model.classes)
        batch, _ = make_batch([sample.image], [target], model.config, class_count, torch.float32, device)
        batches = [add_masks(batch, [sample])]
    return _mean([{name: float(loss) for name, loss in model.losses(batch.to(device)).items()} for batch in batches])


def _mean(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}


def _draw(val: Annotations, per_image: Sequence[Detections], options: ReadOptions) -> list[Image.Image]:
    """Draw the detections of the split's first images, at the size at which these are decoded."""
    pictures = []
    for index, detections in enumerate(per_image):
        with suppress(UserError):  # the file has just been lost, which is no reason to lose the scores too
            image = DecodedImage.of(*val.decode(index, options))
            shown = detections.at_least(_DRAWN_SCORE).scaled(1 / image.reduction)
            pictures.append(draw_boxes(image.pixels, classes=val.classes, **shown.columns()))
    return pictures
