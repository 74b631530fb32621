"""`detector eval`: score a checkpoint or a results file, or compare several checkpoints."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from detector.autofit.check_data import data_paths
from detector.config.data import DataConfig
from detector.config.inference import EvalConfig
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations, Wanted, clean_name
from detector.datasets.classes import match_classes
from detector.datasets.splits import load_val
from detector.errors import UserError, advice_on_memory
from detector.inference.onnx_detector import Detector, OnnxDetector
from detector.inference.predictor import Predictor
from detector.inference.run_data import run_data, with_run_data
from detector.inference.scored_split import Candidate, read_shared_val, read_val, unseen_by_all
from detector.inference.sources.read_ahead import SplitSource
from detector.portable.detections import Detections
from detector.portable.images import picture_options
from detector.reports.page import render_page
from detector.reports.score_tables import (
    curve_numbers,
    format_comparison,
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
from detector.scoring.bootstrap import compare
from detector.scoring.coco_metrics import score_and_match
from detector.scoring.geometries import GEOMETRIES
from detector.scoring.matching import Matches
from detector.scoring.results import Results, open_results, read_results
from detector.scoring.scores import Scores

_DETECTIONS, _COMPARISON = "detections.json", "comparison.json"
REPORT_NAMES = ("metrics.json", "errors.json", "pr_curves.json", "pr_curves.png", "report.html")
_USUAL_THRESHOLD = ModelConfig.score_threshold  # at which APs are compared
_LOWEST_THRESHOLD = 0.001
_FULL_RECALL = 0.9  # from here on, a lower threshold has little left to find

Found = dict[Any, Detections]  # by the image's id; only rank 0 has any


@advice_on_memory("data.val_batch_size")
def evaluate(resolved: Resolved[EvalConfig], own: nn.Module | Sequence[Any] | None = None) -> dict[str, Any]:
    """Score a results file or the checkpoints, for which the caller's `own` models and paths may stand.

    Returns the metrics, of which a split without boxes has none, or for several models their comparison.
    """
    given = resolved.config
    sources = _listed(given.checkpoint if own is None else own)
    if bool(sources) == bool(given.detections):
        raise UserError("Set one of checkpoint=FILE, a trained detector, and detections=FILE, a COCO results file.")
    if given.output and Path(given.output, "last.pt").expanduser().exists():  # its metrics.json may be yet to come
        raise UserError(f"output: {given.output} is a run's folder, whose metrics.json would be lost. Choose another.")
    paths = [source if isinstance(source, str) else None for source in sources] or [None]
    each, runs = [replace(resolved, config=replace(given, checkpoint=path)) for path in paths], [*map(run_data, paths)]
    lead = max((place for place, (run, _) in enumerate(runs) if run), default=0)  # the last run knows the newest data
    data = with_run_data(each[lead])[0].config.data
    names = [*REPORT_NAMES, *[_DETECTIONS] * bool(sources)]
    if len(sources) > 1:
        names = [_COMPARISON, *(f"{number}/{name}" for number in range(1, len(sources) + 1) for name in names)]
    outputs = Outputs(given.output, "eval", names, [given.detections, *data_paths(data)])
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(outputs).folder)  # only rank 0 writes
        if given.detections:
            return ranks.on_first(lambda: _score_results_file(given, outputs))
        candidates = []
        for number, (source, path, keys, run) in enumerate(zip(sources, paths, each, runs), 1):
            predictor = Predictor.open(keys, None if path else source)
            candidates.append(Candidate(path or f"<model {number} in memory>", predictor, *run, predictor.classes))
        if inherited := [f"data.{key}={value}" for key, value in vars(data).items() if value != vars(given.data)[key]]:
            log.info(f"From the {'last ' * (len(sources) > 1)}run's config.yaml: {' '.join(inherited)}")
        val = read_shared_val(candidates, candidates[lead], given.data, data)
        val, notes = ranks.on_first(lambda: unseen_by_all(val, candidates)) if len(sources) > 1 else (val, [])
        for one in candidates:
            match_classes(val, one.classes, [])  # raises for a model that has none of the classes
        found = []
        for one in candidates:
            val, own_found = _detect(one.predictor, val, data)
            found.append(own_found)
        threshold_given = "score_threshold" in resolved.given_model_keys()
        return ranks.on_first(lambda: _score_models(candidates, val, found, notes, threshold_given, outputs))


def _listed(checkpoint: Any) -> list[Any]:
    """Return the models and, as text, the paths."""
    sources = checkpoint if isinstance(checkpoint, list | tuple) else [] if checkpoint is None else [checkpoint]
    for source in sources:
        if not isinstance(source, str | os.PathLike | nn.Module) or source == "":
            raise UserError(f"checkpoint must list paths or models, not {source!r}.")
    return [source if isinstance(source, nn.Module) else os.fspath(source) for source in sources]


def _detect(predictor: Predictor, val: Annotations, data: DataConfig) -> tuple[Annotations, Found]:
    with closing(SplitSource(val, predictor.model.config, data, predictor.device)) as source:
        found = {one.input.id: predictor.renumbered(one.detections) for one in predictor.stream(source)}
    val, per_image = gather_detections(val, found)
    return val, dict(zip(val.image_ids.tolist(), per_image))


def _score_models(
    candidates: list[Candidate],
    split: Annotations,
    found: list[Found],
    notes: list[str],
    threshold_given: bool,
    outputs: Outputs,
) -> dict[str, Any]:
    """Write each model's report. Of several, each has a folder of its number, and only the comparison is printed."""
    scored, models = [], []
    for number, (one, by_id) in enumerate(zip(candidates, found), 1):
        model, val = one.predictor.model, replace(split, classes=tuple(one.classes))
        folder = f"{number}/" if len(candidates) > 1 else ""
        results = Results.of([by_id[id] for id in val.image_ids.tolist()], val)
        with outputs.writing(folder + _DETECTIONS) as path:
            write_json(path, results.rows(val), indent=None)
        if not val.labelled:
            log.info(f"{val.source} has no boxes, so nothing is scored. Wrote {path}")
            return {}
        scores, matches = score_and_match(val, results, model.config.max_detections)
        scores = replace(scores, score_threshold=model.config.score_threshold)
        cut = _cut_curve_warning(scores, model, threshold_given)
        own_notes = list(filter(None, [stored_threshold_note(scores, model.best_threshold), cut]))
        metrics = write_report(val, scores, matches, outputs, model.config, own_notes, one.name, folder)
        if not folder:
            return metrics
        notes = notes + [f"Model {number}: {cut}"] * bool(cut)
        own = set(map(clean_name, one.classes))
        lacks = [name for name in scores.classes if name not in own]
        scored.append((own, results, scores))
        models.append({"checkpoint": one.name, "lacks": lacks, "metrics": metrics})
    comparison = {"models": models, "images": len(split), "notes": notes, "tables": compare(split, scored)}
    with outputs.writing(_COMPARISON) as path:
        write_json(path, comparison)
    log.info(f"{format_comparison(comparison)}\nWrote {path}. Each model's report is in the folder of its number.")
    return comparison


def _score_results_file(config: EvalConfig, outputs: Outputs) -> dict[str, Any]:
    records = open_results(Path(config.detections or ""))
    wanted = Wanted(**{one.model_key: any(records.column(one.key)) for one in GEOMETRIES})
    val = read_val(config.data, 0, None, config.model, wanted)
    results = read_results(records, val, config.numbering)
    del records  # many times as large as the table
    scores, matches = score_and_match(val, results, config.model.max_detections)
    return write_report(_with_images(val, config), scores, matches, outputs, config.model, (), config.detections or "")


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


def write_report(
    val: Annotations,
    scores: Scores,
    matches: Matches,
    outputs: Outputs,
    model: ModelConfig,
    notes: Sequence[str] = (),
    checkpoint: str = "",
    folder: str = "",
) -> dict[str, Any]:
    """Write the files of `REPORT_NAMES`, and return the metrics. Without a sub`folder`, print them with the notes."""
    shown = Path(*Path(checkpoint).parts[-2:]).as_posix() if checkpoint else None  # the page gets passed on
    errors, curves = analyse(val, matches, scores), plot_curves(scores)
    warnings = [note for note in (lost_classes_warning(scores), *notes) if note and note.startswith("Warning")]
    options = picture_options(model)
    with outputs.writing(f"{folder}metrics.json") as path:
        write_json(path, scores.metrics)
    for name, numbers in (("errors.json", errors), ("pr_curves.json", curve_numbers(scores))):
        with outputs.writing(folder + name) as path:
            write_json(path, numbers, indent=None)
    with outputs.writing(f"{folder}pr_curves.png") as path, atomic_write(path) as partial:
        partial.write_bytes(curves)
    with outputs.writing(f"{folder}report.html") as page:
        write_text(page, render_page(val, scores, matches, errors, curves, warnings, options, shown))
    if not folder:
        lines = [f"Scores of {checkpoint}", format_scores(scores, per_class=True), *notes]
        log.info("\n".join([*lines, f"Wrote {outputs.folder}. {page} shows the errors."]))
    return scores.metrics


def _with_images(val: Annotations, config: EvalConfig) -> Annotations:
    """Add the images for the report, if all can be found. A results file is scored without them."""
    with suppress(UserError):
        found = load_val(config.data, val.classes)[0]
        if len(found) == len(val):
            return replace(val, paths=found.paths, sizes=found.sizes, upright=found.upright)
    return val
