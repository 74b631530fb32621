"""Scoring the validation split during training, and keeping the best weights."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import distributed

from detector.config.data import DataConfig
from detector.data.annotations import Annotations
from detector.data.images import Reduced
from detector.errors import UserError
from detector.inference.predictor import Predictor, evaluating
from detector.inference.scoring import score
from detector.model.faster_rcnn import FasterRCNN
from detector.model.inputs import make_batch
from detector.model.norms import running_statistics
from detector.reports.pictures import draw_boxes
from detector.reports.scores import Scores, format_scores
from detector.runtime import ranks
from detector.runtime.devices import autocast, peak_memory_mib, scoring_precision
from detector.runtime.files import write_json
from detector.runtime.log import log
from detector.runtime.prefetch import prefetch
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
    step = run.stepper.steps
    interval = run.stepper.config.train.steps_between_evaluations(run.batches.steps_per_epoch, run.total_steps)
    return step > run.history.evaluated_step and (step % interval == 0 or step == run.total_steps)


def out_of_patience(run: RunState) -> bool:
    return run.history.evaluations_since_best >= (run.stepper.config.train.patience or math.inf)


def adopt_val(run: RunState, names_other_val: bool) -> None:
    """Start the best score and the patience afresh if they come from another split, whose AP means something else."""
    history, val = run.history, run.val
    names = [val.path(index).name for index in range(len(val))]  # without their folder, which may move
    columns = np.array(names), val.starts, val.boxes, val.category_labels[val.box_categories], val.crowds
    digest = hashlib.sha256(b"".join(column.tobytes() for column in columns)).hexdigest()
    differs = digest != history.val_digest if history.val_digest else names_other_val
    if differs and history.evaluated_step:
        kept = run.folder / f"best-at-step-{history.best_step}.pt"
        ranks.on_first(lambda: copy_best(run.folder, kept))
        log.info(f"val has changed, so the best AP and the patience start afresh. The earlier best is kept as {kept}")
        history.best_ap, history.evaluated_step, history.evaluations_since_best = -1.0, 0, 0
    history.val_digest = digest


def evaluate(run: RunState) -> None:
    """Score the model, keep it if it is the best, and report the scores. All ranks call it together."""
    stepper, history, step = run.stepper, replace(run.history), run.stepper.steps
    data = stepper.config.data
    val = ranks.on_first(lambda: _still_readable(run.val, data.workers)) if data.skip_unreadable else run.val
    validation = validate(stepper, val)
    metrics, summary = dict(validation.scores.metrics), stepper.read()
    if validation.losses and math.isfinite(loss := sum(validation.losses.values())):
        metrics["loss"] = loss
    ap = metrics["AP"] or 0.0
    if improved := ap > history.best_ap:
        history.best_ap, history.best_step = ap, step
        with run.stopwatch.timing("saving"):
            ranks.on_first(lambda: stepper.checkpoint().save(run.folder / BEST))
    history.evaluated_step = step
    history.evaluations_since_best = 0 if improved else history.evaluations_since_best + 1
    history.metrics = metrics | {
        "step": step,
        "best_AP": history.best_ap,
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
    ranks.on_first(lambda: write_json(run.folder / METRICS, history.metrics))
    ranks.on_first(lambda: run.board.write(step, scalars, validation.pictures))
    run.history = history  # only now, so that an evaluation that is cut short counts as not done

    if step == run.total_steps or out_of_patience(run):
        run.bar.close()
        log.info(format_scores(validation.scores, per_class=len(run.val.classes) <= 20))
    else:
        shown = [f"{name} {metrics[name]:.3f}" for name in ("AP", "AP50", "loss") if metrics.get(name) is not None]
        log.info(f"val at step {step}: {', '.join(shown)}{' (best)' if improved else ''}")


def _still_readable(val: Annotations, workers: int | None) -> Annotations:
    """The split without the images that have vanished or broken since the run began."""
    with prefetch(partial(_fault, val), range(len(val)), workers, pin=False) as loader:
        faults = list(loader)
    if all(faults):
        raise UserError(f"No image of {val.source} can be read any more: {faults[0]}")
    for fault in filter(None, faults):
        log.warning(f"val: left out, since {fault}")
    return val.select(np.array([not fault for fault in faults]))


def _fault(val: Annotations, index: int) -> str:
    try:
        val.read_image(index)
    except UserError as error:
        return str(error)
    return ""


def validate(stepper: Stepper, val: Annotations) -> Validation:
    """All ranks call it together."""
    model, config, device = stepper.scored_model(), stepper.config, stepper.device
    if ranks.count() > 1:
        for tensor in running_statistics(model):  # those that are not synchronised differ, and rank 0's are saved
            distributed.broadcast(tensor, 0)
    predictor = Predictor(model, device, scoring_precision(device, config.precision), stepper.free_memory)
    detections = predictor.detect_split(val, config.data)
    losses = _mean_losses(model, predictor, val, config.data) if config.train.val_loss else {}
    pictures = []
    for index in range(min(_PICTURES, len(val)) if ranks.index() == 0 else 0):
        image = val.read_reduced(index, predictor.limits)
        [found] = predictor([Reduced(image.pixels)])  # drawn at the size at which it was decoded
        boxes, labels, scores = (found[key][found["scores"] >= _DRAWN_SCORE] for key in ("boxes", "labels", "scores"))
        pictures.append(draw_boxes(image.pixels, boxes, labels, model.classes, scores))
    return Validation(ranks.on_first(lambda: score(val, detections, model.config.max_detections)), losses, pictures)


@torch.no_grad()
def _mean_losses(model: FasterRCNN, predictor: Predictor, val: Annotations, data: DataConfig) -> dict[str, float]:
    device, rows = predictor.device, []
    with (
        predictor.read_groups(val, data, "val loss") as groups,
        evaluating(model),
        autocast(device, predictor.precision),
    ):
        for index, image in (pair for indices, images in groups for pair in zip(indices, images)):
            boxes, labels = val.targets(index)
            targets = [{"boxes": boxes / image.factor, "labels": labels}]
            batch, _ = make_batch([image.pixels], targets, model.config, len(model.classes), torch.float32, device)
            seed_device(device, index)  # the same samples at every evaluation
            rows.append({name: float(loss) for name, loss in model.losses(batch).items()})
    rows = [row for part in ranks.gather(rows) for row in part]
    return ranks.on_first(lambda: {name: float(np.mean([row[name] for row in rows])) for name in rows[0]})
