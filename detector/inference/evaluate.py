"""`detector eval`: score a checkpoint or a results file."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from detector.autofit.choices import crowding_warning
from detector.config.data import DataConfig
from detector.config.inference import EvalConfig
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations
from detector.datasets.classes import is_background
from detector.datasets.splits import load_val
from detector.errors import UserError, advice_on_memory
from detector.inference.predictor import Predictor
from detector.inference.run_data import with_run_data
from detector.inference.sources.read_ahead import SplitSource
from detector.portable.detections import Detections
from detector.portable.pixels import ReadOptions
from detector.reports.page import write_page
from detector.reports.score_tables import format_scores, write_curves
from detector.runtime import ranks
from detector.runtime.files import write_json
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.scoring.analysis import analyse
from detector.scoring.coco_metrics import score_and_match
from detector.scoring.matching import Matches
from detector.scoring.result_masks import mentions_masks
from detector.scoring.results import Results, read_results
from detector.scoring.scores import Scores
from detector.weights.torchvision_import import numbered_classes


@advice_on_memory("data.val_batch_size")
def evaluate(resolved: Resolved[EvalConfig], custom_model: nn.Module | None = None) -> dict[str, Any]:
    """Score a checkpoint, the caller's model or a results file. A split without boxes has no metrics."""
    given = resolved.config
    if (custom_model is None and given.checkpoint is None) == (given.detections is None):
        raise UserError("Set one of checkpoint=FILE, a trained detector, and detections=FILE, a COCO results file.")
    predictor = None if given.detections else Predictor.open(resolved, custom_model)
    resolved, seed = with_run_data(resolved)
    config = resolved.config
    _report_inherited(given.data, config.data)
    if config.output and Path(config.output, "last.pt").expanduser().exists():
        raise UserError(f"output: {config.output} is a run's folder, whose metrics.json would be lost. Choose another.")
    if predictor is None:
        return _score_results_file(config, seed)
    return _score_model(predictor, config, seed)


def _score_model(predictor: Predictor, config: EvalConfig, seed: int) -> dict[str, Any]:
    model = predictor.model
    val = read_val(config.data, seed, model.classes, model.config, model.config.masks)
    folder = ranks.on_first(lambda: output_folder(config.output))
    with closing(SplitSource(val, model.config, config.data, predictor.device)) as source:
        found = {one.input.id: one.detections for one in predictor.stream(source)}
    val, per_image = gather_detections(val, found)
    results = ranks.on_first(lambda: Results.of(per_image, val))
    ranks.on_first(lambda: write_json(folder / "detections.json", results.rows(val), indent=None))
    if not val.labelled:
        log.info(f"{val.source} has no boxes, so nothing is scored. Wrote {folder / 'detections.json'}")
        return {}
    return ranks.on_first(lambda: _score(val, results, model.config, folder))


def _score_results_file(config: EvalConfig, seed: int) -> dict[str, Any]:
    path = Path(config.detections or "")
    val = read_val(config.data, seed, None, config.model, mentions_masks(path))
    results = read_results(path, val, config.numbering)
    return ranks.on_first(
        lambda: _score(_with_images(val, config), results, config.model, output_folder(config.output))
    )


def _score(val: Annotations, results: Results, model: ModelConfig, folder: Path) -> dict[str, Any]:
    scores, matches = score_and_match(val, results, model.max_detections)
    return write_report(val, scores, matches, folder, ReadOptions(contrast=model.contrast or "stretch"))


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


def read_val(data: DataConfig, seed: int, classes: list[str] | None, model: ModelConfig, masks: bool) -> Annotations:
    """Read the split to score, for a model with these classes, and report its problems."""
    if classes and classes == numbered_classes(len(classes)):
        classes = _names_for_numbers(load_val(data, None, seed)[0], classes)
    val, problems = load_val(data, classes, seed, masks)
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
    val: Annotations, scores: Scores, matches: Matches, folder: Path, options: ReadOptions | None = None
) -> dict[str, Any]:
    """Write all files on the scores, and return the metrics. `options` are for the report's pictures."""
    write_json(folder / "metrics.json", scores.metrics)
    write_curves(scores, folder)
    errors = analyse(val, matches, scores)
    write_json(folder / "errors.json", errors, indent=None)
    write_page(errors, scores, val, folder, options or ReadOptions())
    log.info(f"{format_scores(scores, per_class=True)}\nWrote {folder}. {folder / 'report.html'} shows the errors.")
    return scores.metrics


def _with_images(val: Annotations, config: EvalConfig) -> Annotations:
    """Add the images for the report, if all can be found. A results file is scored without them."""
    with suppress(UserError):
        found = load_val(config.data, val.classes)[0]
        if len(found) == len(val):
            return replace(val, paths=found.paths, sizes=found.sizes, upright=found.upright)
    return val
