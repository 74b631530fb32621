"""`detector eval`: score a checkpoint or a results file."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.autofit.check_data import data_paths
from detector.autofit.choices import crowding_warning
from detector.config.data import DataConfig
from detector.config.inference import EvalConfig
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations
from detector.datasets.classes import is_background
from detector.datasets.splits import load_val
from detector.errors import UserError, advice_on_memory
from detector.inference.onnx_detector import Detector, OnnxDetector
from detector.inference.predictor import Predictor
from detector.inference.run_data import run_data, with_run_data
from detector.inference.sources.read_ahead import SplitSource
from detector.portable.detections import Detections
from detector.portable.pixels import ReadOptions
from detector.reports.page import render_page
from detector.reports.score_tables import (
    curve_numbers,
    format_scores,
    lost_classes_warning,
    plot_curves,
    stored_threshold_note,
)
from detector.runtime import ranks
from detector.runtime.files import atomic_write, write_json, write_text
from detector.runtime.log import log
from detector.runtime.outputs import Outputs
from detector.scoring.analysis import analyse
from detector.scoring.coco_metrics import score_and_match
from detector.scoring.matching import Matches
from detector.scoring.results import Results, open_results, read_results
from detector.scoring.scores import Scores
from detector.weights.torchvision_import import numbered_classes

_DETECTIONS = "detections.json"
REPORT_NAMES = ("metrics.json", "errors.json", "pr_curves.json", "pr_curves.png", "report.html")
_USUAL_THRESHOLD = ModelConfig.score_threshold  # at which APs are compared
_LOWEST_THRESHOLD = 0.001
_FULL_RECALL = 0.9  # from here on, a lower threshold has little left to find


@advice_on_memory("data.val_batch_size")
def evaluate(resolved: Resolved[EvalConfig], custom_model: Any = None) -> dict[str, Any]:
    """Score a checkpoint, the caller's model or a results file. A split without boxes has no metrics."""
    given = resolved.config
    if (custom_model is None and given.checkpoint is None) == (given.detections is None):
        raise UserError("Set one of checkpoint=FILE, a trained detector, and detections=FILE, a COCO results file.")
    if given.output and Path(given.output, "last.pt").expanduser().exists():  # its metrics.json may be yet to come
        raise UserError(f"output: {given.output} is a run's folder, whose metrics.json would be lost. Choose another.")
    config = with_run_data(resolved)[0].config
    names = REPORT_NAMES if config.detections else (*REPORT_NAMES, _DETECTIONS)
    outputs = Outputs(config.output, "eval", names, [config.detections, *data_paths(config.data)])
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(outputs).folder)  # only rank 0 writes
        if config.detections:
            return ranks.on_first(lambda: _score_results_file(config, outputs))
        predictor = Predictor.open(resolved, custom_model)
        _report_inherited(given.data, config.data)
        return _score_model(predictor, config, "score_threshold" in resolved.given_model_keys(), outputs)


def _score_model(predictor: Predictor, config: EvalConfig, threshold_given: bool, outputs: Outputs) -> dict[str, Any]:
    model, (trained_on, seed) = predictor.model, run_data(config.checkpoint)
    val = read_val(config.data, seed, model.classes, model.config, model.config.masks, trained_on)
    with closing(SplitSource(val, model.config, config.data, predictor.device)) as source:
        found = {one.input.id: one.detections for one in predictor.stream(source)}
    val, per_image = gather_detections(val, found)

    def score_and_write() -> dict[str, Any]:
        results = Results.of(per_image, val)
        with outputs.writing(_DETECTIONS) as path:
            write_json(path, results.rows(val), indent=None)
        if not val.labelled:
            log.info(f"{val.source} has no boxes, so nothing is scored. Wrote {path}")
            return {}
        scores, matches = score_and_match(val, results, model.config.max_detections)
        scores = replace(scores, score_threshold=model.config.score_threshold)
        notes = [
            stored_threshold_note(scores, model.best_threshold),
            _cut_curve_warning(scores, model, threshold_given),
        ]
        return write_report(val, scores, matches, outputs, model.config, list(filter(None, notes)))

    return ranks.on_first(score_and_write)


def _score_results_file(config: EvalConfig, outputs: Outputs) -> dict[str, Any]:
    records = open_results(Path(config.detections or ""))
    val = read_val(config.data, 0, None, config.model, masks=any(records.column("segmentation")))
    results = read_results(records, val, config.numbering)
    del records  # many times as large as the table
    scores, matches = score_and_match(val, results, config.model.max_detections)
    return write_report(_with_images(val, config), scores, matches, outputs, config.model)


def _cut_curve_warning(scores: Scores, model: Detector, threshold_given: bool) -> str | None:
    """Say so if the model's score threshold lowers AP: it is above the usual one, or F1 still rises where it cuts."""
    threshold = scores.score_threshold
    lowest, _, recall, last_f1 = scores.thresholds[-1] if len(scores.thresholds) else (threshold, 0, 0, 0)
    is_raised = threshold > _USUAL_THRESHOLD and recall < 1
    ends_there = threshold > _LOWEST_THRESHOLD and lowest < 2 * threshold  # and not at a cap
    still_rises = ends_there and recall < _FULL_RECALL and last_f1 == scores.metrics["best_f1"]
    if not (is_raised or still_rises):
        return None
    key = f"model.score_threshold={_USUAL_THRESHOLD if is_raised else _LOWEST_THRESHOLD}"
    if threshold_given:
        origin, advice = "that you set", "leave that key out" if is_raised else f"set {key}"
    elif isinstance(model, OnnxDetector):
        origin, advice = f"that is built into {model.path.name}", f"export it again with {key}"
    else:
        origin, advice = "of this checkpoint", f"set {key}"
    return (
        f"Warning: The score threshold {origin}, {threshold:g}, cuts the curves short at a recall of {recall:.3f}. "
        f"AP counts all beyond that as missed, and so may be too low. For the full AP, {advice}."
    )


def gather_detections(split: Annotations, found: Mapping[int, Detections]) -> tuple[Annotations, list[Detections]]:
    """Collect the ranks' detections, which are by the image's index. All ranks call it together.

    Returns the split without the images that were skipped as unreadable, and on rank 0 the detections in each.
    """
    all_found = {index: detections for part in ranks.gather(found) for index, detections in part.items()}
    was_read = ranks.on_first(lambda: np.isin(np.arange(len(split)), list(all_found)))
    if not was_read.any():
        raise UserError(f"No image of {split.source} can be read any more.")
    return split if was_read.all() else split.select(was_read), [all_found[index] for index in sorted(all_found)]


def _report_inherited(given: DataConfig, used: DataConfig) -> None:
    if inherited := [f"data.{key}={value}" for key, value in vars(used).items() if value != getattr(given, key)]:
        log.info(f"From the run's config.yaml: {' '.join(inherited)}")


def read_val(
    data: DataConfig,
    seed: int,
    classes: list[str] | None,
    model: ModelConfig,
    masks: bool,
    trained_on: DataConfig | None = None,
) -> Annotations:
    """Read the split to score, for a model with these classes, and report its problems."""
    if classes and classes == numbered_classes(len(classes)):
        classes = _names_for_numbers(load_val(data, None, seed)[0], classes)
    val, problems = load_val(data, classes, seed, masks, trained_on)
    for problem in filter(None, [*problems, crowding_warning([val], model)]):
        log.info(problem)
    return val


def _names_for_numbers(val: Annotations, numbers: list[str]) -> list[str]:
    """Name the classes of a torchvision state dict, which has none. Its labels are positions, or else category ids."""
    # A background category without boxes is the model's label 0.
    used = set(val.box_categories.tolist())
    categories = [entry for index, entry in enumerate(val.categories) if index in used or not is_background(entry.name)]
    names = [category.name for category in categories]
    if set(names) & set(numbers):  # the data's classes really are called that
        return numbers
    if len(names) == len(numbers):
        log.info("The checkpoint names no classes, so its labels are taken as the data's classes in order.")
        return names
    log.info("The checkpoint names no classes, so its labels are taken as the data's category ids.")
    by_id = {str(category.id): category.name for category in categories}
    return [by_id.get(number, number) for number in numbers]


def write_report(
    val: Annotations, scores: Scores, matches: Matches, outputs: Outputs, model: ModelConfig, notes: Sequence[str] = ()
) -> dict[str, Any]:
    """Write the files of `REPORT_NAMES`, print the scores with the notes, and return the metrics."""
    errors, curves = analyse(val, matches, scores), plot_curves(scores)
    warnings = [note for note in (lost_classes_warning(scores), *notes) if note and note.startswith("Warning")]
    options = ReadOptions(contrast=model.contrast or "stretch")
    with outputs.writing("metrics.json") as path:
        write_json(path, scores.metrics)
    for name, numbers in (("errors.json", errors), ("pr_curves.json", curve_numbers(scores))):
        with outputs.writing(name) as path:
            write_json(path, numbers, indent=None)
    with outputs.writing("pr_curves.png") as path, atomic_write(path) as partial:
        partial.write_bytes(curves)
    with outputs.writing("report.html") as page:
        write_text(page, render_page(val, scores, matches, errors, curves, warnings, options))
    log.info(
        "\n".join([format_scores(scores, per_class=True), *notes, f"Wrote {outputs.folder}. {page} shows the errors."])
    )
    return scores.metrics


def _with_images(val: Annotations, config: EvalConfig) -> Annotations:
    """Add the images for the report, if all can be found. A results file is scored without them."""
    with suppress(UserError):
        found = load_val(config.data, val.classes)[0]
        if len(found) == len(val):
            return replace(val, paths=found.paths, sizes=found.sizes, upright=found.upright)
    return val
