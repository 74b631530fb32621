"""Scoring the validation split during training, and following the best score."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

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
from detector.loading.crops import cut_tile
from detector.loading.decoding import DecodedImage
from detector.loading.sample import Sample, collate, completed
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.norms import running_statistics
from detector.model.preprocess import make_batch
from detector.portable.detections import COORDINATES, Detections
from detector.portable.pixels import ReadOptions
from detector.portable.tiles import Tiling
from detector.reports.board import Board
from detector.reports.pictures import draw_detections
from detector.reports.score_tables import format_scores
from detector.runtime import ranks
from detector.runtime.devices import peak_memory_mib, scoring_precision
from detector.scoring.coco_metrics import score
from detector.scoring.results import Results
from detector.scoring.scores import Scores
from detector.training.step import Stepper, seed_device

_PICTURES = 4
_DRAWN_SCORE = 0.5  # where no threshold is best, since nothing was found


@dataclass(frozen=True)
class Validation:
    scores: Scores
    losses: dict[str, float]  # empty without train.val_loss
    pictures: list[Image.Image]  # on rank 0


@dataclass(frozen=True)
class History:
    """What the evaluations so far have found."""

    evaluated_step: int = 0
    best_step: int = 0
    best_ap: float = -1.0
    evaluations_since_best: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last one
    val_digest: str | None = None  # names the split that was scored: by its content, or else by `data.val`
    logger_runs: dict[str, str] = field(default_factory=dict)  # the run's id in each of `train.loggers`

    @property
    def main_metric(self) -> str:
        """The name of the AP that `best_ap` is."""
        return next((name for name in self.metrics if name.endswith("_AP") and f"best_{name}" in self.metrics), "AP")


class Validator:
    """Scores the model on val, and follows the best score. All ranks call its methods together."""

    def __init__(self, stepper: Stepper, source: SplitSource, board: Board, history: History) -> None:
        self._stepper, self._source, self._board = stepper, source, board
        digest = _digest(source.split)
        self.val_has_changed = history.val_digest not in (digest, str(stepper.config.data.val))
        self.history = replace(history, val_digest=digest)
        self._set_threshold()

    def out_of_patience(self) -> bool:
        return self.history.evaluations_since_best >= (self._stepper.config.train.patience or math.inf)

    def forget_best(self) -> None:
        self.history = replace(self.history, best_ap=-1.0, evaluated_step=0, evaluations_since_best=0)

    def evaluate(self, seconds_in_steps: float) -> Scores:
        """Score the model. The history changes last, so that an evaluation that is cut short counts as not done."""
        stepper, history, step = self._stepper, self.history, self._stepper.steps
        validation = validate(stepper, self._source)
        metrics, summary = dict(validation.scores.metrics), stepper.read()
        if validation.losses and math.isfinite(loss := sum(validation.losses.values())):
            metrics["loss"] = loss
        scalars = {f"val/{name}": value for name, value in (metrics | validation.losses).items()}
        for prefix in ("", *(f"{geometry}_" for geometry in validation.scores.geometries)):
            scalars |= {f"val_class_{prefix}AP/{name}": ap for name, ap in metrics[f"{prefix}per_class"].items()}
        ranks.on_first(lambda: self._board.write(step, scalars, validation.pictures))

        if (ap := metrics[validation.scores.main_metric] or 0.0) > history.best_ap:
            history = replace(history, best_ap=ap, best_step=step, evaluations_since_best=0)
        else:
            history = replace(history, evaluations_since_best=history.evaluations_since_best + 1)
        metrics |= {
            "best_threshold": validation.scores.best_threshold,
            "step": step,
            f"best_{validation.scores.main_metric}": history.best_ap,
            "best_step": history.best_step,
            "precision": stepper.config.precision,
            "skipped_steps": summary.skipped,
            "replayed_steps": stepper.replayed_steps,
            "lowest_loss_scale": summary.lowest_loss_scale,
            "images_per_second": step * stepper.config.train.batch_size / seconds_in_steps,
            "peak_memory_mib": peak_memory_mib(stepper.device),
        }
        self.history = replace(history, evaluated_step=step, metrics=metrics)
        self._set_threshold()
        return validation.scores

    def describe(self, scores: Scores, in_full: bool) -> str:
        if in_full:
            return format_scores(scores, per_class=len(self._source.split.classes) <= 20)
        metrics, mark = self.history.metrics, "" if self.history.evaluations_since_best else " (best)"
        names = [name for name in dict.fromkeys(["AP", "AP50", *scores.aps, "loss"]) if metrics.get(name) is not None]
        return f"val at step {metrics['step']}: {', '.join(f'{name} {metrics[name]:.3f}' for name in names)}{mark}"

    def _set_threshold(self) -> None:
        threshold = self.history.metrics.get("best_threshold")
        for model in (self._stepper.model, self._stepper.scored_model()):
            # A user's own head may score beyond the range that a checkpoint can store.
            model.best_threshold = threshold if threshold is not None and 0 <= threshold <= 1 else None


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
    threshold = scores.metrics["best_f1_threshold"]
    shown = [one.at_least(_DRAWN_SCORE if threshold is None else threshold) for one in per_image[:_PICTURES]]
    return Validation(scores, mean_losses, _draw(val, shown, source.options))


def _image_losses(model: FasterRCNN, sample: Sample, device: torch.device) -> dict[str, float]:
    """Return the losses on what the model detects in: the resized image, or the mean over its tiles."""
    batches: Iterable[Batch]
    if tiling := Tiling.of(model.config):
        batches = (collate([cut_tile(sample, tile)]) for level in tiling.levels(*sample.size) for tile in level)
    else:
        target, class_count = sample.as_target(), len(model.classes)
        batch, _ = make_batch([sample.image], [target], model.config, class_count, torch.float32, device)
        x, y = (batch.sizes[0].numpy(force=True) / sample.size[::-1]).tolist()
        batches = [completed(batch, [sample.moved(sample.image, (x, 0, 0), (0, y, 0))])]
    return _mean([{name: float(loss) for name, loss in model.losses(batch.to(device)).items()} for batch in batches])


def _mean(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}


def _draw(val: Annotations, per_image: Sequence[Detections], options: ReadOptions) -> list[Image.Image]:
    """Draw the detections of the split's first images, at the size at which these are decoded."""
    pictures = []
    for index, detections in enumerate(per_image):
        with suppress(UserError):  # the file has just been lost, which is no reason to lose the scores too
            image = DecodedImage.of(*val.decode(index, options))
            pictures.append(draw_detections(image.pixels, detections.scaled(1 / image.reduction), val.classes))
    return pictures


def _digest(val: Annotations) -> str:
    names = [val.path(index).name for index in range(len(val))]  # without their folder, which may move
    columns = [np.array(names), val.starts, val.boxes, val.category_labels[val.box_categories], val.crowds]
    columns += [val.objects[name] for name in COORDINATES if name in val.objects]
    outlines = (
        [val.segmentations.text[begin:end] for begin, end in val.segmentations.spans] if val.segmentations else []
    )
    return hashlib.sha256(b"".join([*(column.tobytes() for column in columns), *outlines])).hexdigest()
