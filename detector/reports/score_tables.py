"""Scores as text for the terminal, and as precision-recall curves."""

import io
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from detector.datasets.problems import some
from detector.reports.pictures import printable
from detector.scoring.scores import Scores

_SUMMARY = ("AP", "AP50", "AP75", "APs", "APm", "APl"), ("AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_MAX_ROWS, _WORST_ROWS = 100, 20  # of more classes than that, only the worst are printed
_RECALLS = np.linspace(0, 1, 101)
_NAMED_CURVES = 10  # as many as the default palette has colours
_VERDICTS = {
    "better": "model {} is better than model 1, by more than noise",
    "worse": "model {} is worse than model 1, by more than noise",
    "within noise": "the difference between model {} and model 1 may be only noise",
    "too few images": "model {} cannot be told from model 1",
}


def format_scores(scores: Scores, per_class: bool) -> str:
    metrics, lines = scores.metrics, []
    prefixes = {"box": "", **{name: f"{name}_" for name in scores.geometries}}
    for name, prefix in prefixes.items():
        titles = {"AR100": f"AR{scores.geometries.get(name, scores.max_detections)}"}
        heading = name.ljust(max(map(len, prefixes)) + 2) if scores.geometries else ""
        for row in _SUMMARY:
            cells = (f"{titles.get(key, key):<5} {_fraction(metrics[prefix + key])}" for key in row)
            lines.append(heading + "  ".join(cells))
    if (error := metrics.get("keypoint_median_error")) is not None:
        lines.append(f"Median keypoint error: {error:.1f} px, on the objects whose box is found")
    if per_class:
        lines += ["", *_class_table(scores)]
    if per_class and (threshold := scores.best_threshold) is not None:
        lines.append(f"\nBest F1 at IoU 0.5: {_describe(scores, threshold)} with model.score_threshold={threshold}")
        if warning := lost_classes_warning(scores):
            lines.append(warning)
    return "\n".join(lines)


def _class_table(scores: Scores) -> list[str]:
    """Names come last, since their width on screen depends on the script."""
    titles = [
        *(f"{name} AP" for name in scores.geometries),
        "   AP",
        " AP50",
        "  boxes",
        "  found",
        "precision",
        "recall",
    ]

    def line(cells: list[str], name: str) -> str:
        return "  ".join([*(cell.rjust(len(title)) for cell, title in zip(cells, titles)), name])

    lines, shown = [line(titles, "class")], list(scores.classes.items())
    if len(shown) > _MAX_ROWS:
        lines.insert(0, f"The worst {_WORST_ROWS} of {len(shown):,} classes. metrics.json has the AP of all.")
        shown = sorted(shown, key=lambda row: row[1].AP)[:_WORST_ROWS]
    for name, one in shown:
        aps = [*(scores.metrics[f"{geometry}_per_class"][name] for geometry in scores.geometries), one.AP, one.AP50]
        counts, rates = [f"{one.boxes:,}", f"{one.found:,}"], [one.common_precision, one.common_recall]
        lines.append(line([*map(_fraction, aps), *counts, *map(_fraction, rates)], name))
    if absent := [name for name, value in scores.metrics["per_class"].items() if value is None]:
        lines.append(line([*["n/a"] * (len(titles) - 4), "0", "", "", ""], some(absent)))
    return [*lines, "The columns found, precision and recall are at the threshold with the best F1."]


def lost_classes_warning(scores: Scores) -> str | None:
    if not (lost := scores.lost_classes):
        return None
    threshold = scores.threshold_keeping(min(scores.classes[name].threshold or 0 for name in lost))
    return (
        f"Warning: The common classes decide the best threshold. It removes all or most of what is found of "
        f"{len(lost):,} of the {len(scores.classes):,} classes: {some(lost)}. To keep them, train on more examples of "
        f"them, or set model.score_threshold={threshold}, which gives F1 {_describe(scores, threshold)} over all."
    )


def stored_threshold_note(scores: Scores, lowest_counted: float | None) -> str | None:
    """Say what the checkpoint's own best threshold, which may come from another split, gives on this one."""
    if lowest_counted is None or lowest_counted < scores.score_threshold or scores.best_threshold is None:
        return None
    return (
        f"Without model.score_threshold, predict counts from the checkpoint's own best threshold, "
        f"{lowest_counted:.4f}, which gives F1 {_describe(scores, np.nextafter(lowest_counted, 0))} here."
    )


def _describe(scores: Scores, threshold: float) -> str:
    return "{2:.3f} (precision {0:.3f}, recall {1:.3f})".format(*scores.above(threshold))


def format_comparison(comparison: dict[str, Any]) -> str:
    """Write what comparison.json holds as a table for each metric, and the verdicts in words."""
    models, lines = comparison["models"], []
    for number, model in enumerate(models, 1):
        lacks = f", which lacks {some(model['lacks'])} and so scores 0 there" if model["lacks"] else ""
        lines.append(f"Model {number}: {model['checkpoint']}{lacks}")
    lines += [f"All are scored on the same {comparison['images']:,} images.", *comparison["notes"]]
    for key, table in comparison["tables"].items():
        metric, rows, totals = key.replace("_", " "), list(table["per_class"].items()), {"all classes": table["all"]}
        if table["shared"] and any(model["lacks"] for model in models):
            totals["the classes that every model has"] = table["shared"]
        titles = [f"{metric} {number}".rjust(5) for number in range(1, len(models) + 1)]
        titles += [f"{number} - 1".rjust(6) + "  95% interval    " for number in range(2, len(models) + 1)]
        lines += ["", "  ".join([*titles, "class"])]
        if len(rows) > _MAX_ROWS:
            lines.insert(-1, f"The {_WORST_ROWS} of {len(rows):,} classes that differ most. comparison.json has all.")
            rows = sorted(rows, key=lambda row: -np.ptp(row[1]["values"]))[:_WORST_ROWS]
        for name, row in [*rows, *totals.items()]:
            cells = [_fraction(value).rjust(len(title)) for value, title in zip(row["values"], titles)]
            cells += [f"{one['gain']:+.3f}  {_interval(one):<16}" for one in row["differences"]]
            lines.append("  ".join([*cells, name]))
        lines.append("")
        for name, row in totals.items():
            for number, one in enumerate(row["differences"], 2):
                verdict = _VERDICTS[one["verdict"]].format(number)
                lines.append(f"Over {name}, {verdict}: {metric} {one['gain']:+.3f} ({_interval(one)}).")
    return "\n".join([*lines, "The noise is that of the choice of images. Training with another seed adds its own."])


def _interval(difference: dict[str, Any]) -> str:
    return "{:+.3f} to {:+.3f}".format(*difference["interval"]) if difference["interval"] else "too few images"


def curve_numbers(scores: Scores) -> dict[str, Any]:
    """Return what pr_curves.json holds."""
    precision = {
        name: {"iou_50": curves[0].tolist(), "iou_75": curves[5].tolist(), "iou_mean": curves.mean(0).tolist()}
        for name, curves in scores.curves.items()
    }
    by_threshold = dict(zip(("threshold", "precision", "recall", "f1"), _some_thresholds(scores).T.tolist()))
    return {"recall": _RECALLS.round(2).tolist(), "precision": precision, "by_threshold": by_threshold}


def plot_curves(scores: Scores) -> bytes:
    """Return pr_curves.png."""
    table = _some_thresholds(scores)
    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    worst = sorted(scores.classes, key=lambda name: scores.classes[name].AP50)
    largest = sorted(scores.classes, key=lambda name: -scores.classes[name].boxes)
    named = list(dict.fromkeys([*worst[: _NAMED_CURVES // 2], *largest]))[:_NAMED_CURVES]
    others = [np.stack([_RECALLS, curves[0]], 1) for name, curves in scores.curves.items() if name not in named]
    left.add_collection(LineCollection(others, colors="0.85", linewidths=0.7, zorder=1))
    handles, titles = [], []
    for label, name in enumerate(scores.metrics["per_class"], 1):
        if name in named:
            handles += left.plot(_RECALLS, scores.curves[name][0], linewidth=1.3)
            titles.append(f"{printable(name, label)}  {scores.curves[name][0].mean():.3f}")
    if scores.curves:
        handles += left.plot(_RECALLS, np.mean([curves[0] for curves in scores.curves.values()], 0), "k", linewidth=2.5)
        titles.append(f"all classes  {scores.metrics['AP50']:.3f}")
        heading = "AP50 of the worst\nand the largest" if others else "AP50"
        legend = left.legend(handles, ["."] * len(handles), title=heading, loc="upper left", bbox_to_anchor=(1, 1))
        for text, title in zip(legend.get_texts(), titles):  # set afterwards: matplotlib reads "_" and "$" as markup
            text.set(text=title, parse_math=False)
    left.set(title="Precision and recall at IoU 0.5", xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))

    for column, title in enumerate(("precision", "recall", "F1"), 1):
        right.plot(table[:, 0], table[:, column], label=title, marker="." if len(table) < 30 else None)
    if (best := scores.metrics["best_f1_threshold"]) is not None:
        right.axvline(best, color="k", linestyle=":", label=f"best F1 {scores.metrics['best_f1']:.3f} at {best:.3f}")
    right.set(title="All classes, by score threshold", xlabel="score threshold", ylim=(0, 1.02))
    right.legend()
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()


def _some_thresholds(scores: Scores) -> np.ndarray:
    count = len(scores.thresholds)
    return scores.thresholds[np.linspace(0, count - 1, min(200, count)).round().astype(int)]


def _fraction(value: float | None) -> str:
    return "  n/a" if value is None else f"{value:.3f}"
