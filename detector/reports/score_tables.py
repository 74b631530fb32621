"""Scores as text for the terminal, and as precision-recall curves."""

from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from detector.datasets.problems import some
from detector.reports.pictures import printable
from detector.runtime.files import atomic_write, write_json
from detector.scoring.scores import Scores

_MAX_ROWS, _WORST_ROWS = 100, 20  # of more classes than that, only the worst are printed
_NAMED_CURVES = 10  # as many as the default palette has colours


def format_scores(scores: Scores, per_class: bool) -> str:
    metrics = scores.metrics
    rows = [("AP", "AP50", "AP75", "APs", "APm", "APl"), ("AR1", "AR10", "AR100", "ARs", "ARm", "ARl")]
    titles = {"AR100": f"AR{scores.max_detections}"}

    def summary(heading: str, prefix: str) -> list[str]:
        cells = [[f"{titles.get(key, key):<5} {_fraction(metrics[prefix + key])}" for key in row] for row in rows]
        return [heading + "  ".join(row) for row in cells]

    mask_aps = metrics.get("mask_per_class")
    lines = [*summary("box   ", ""), *summary("mask  ", "mask_")] if mask_aps else summary("", "")
    if not per_class:
        return "\n".join(lines)
    # Names come last, since their width on screen depends on the script.
    lines += ["", ("mask AP  " if mask_aps else "") + "   AP   AP50    boxes  best threshold  precision  recall  class"]
    shown = list(scores.classes.items())
    if len(shown) > _MAX_ROWS:
        lines.insert(-1, f"The worst {_WORST_ROWS} of {len(shown):,} classes. metrics.json has the AP of all.")
        shown = sorted(shown, key=lambda row: row[1].AP)[:_WORST_ROWS]
    for name, one in shown:
        best = f"{_fraction(one.threshold):>14}  {_fraction(one.precision):>9}  {one.recall:>6.3f}"
        mask_ap = f"{_fraction(mask_aps[name]):>7}  " if mask_aps else ""
        lines.append(f"{mask_ap}{one.AP:.3f}  {one.AP50:.3f}  {one.boxes:>7,}  {best}  {name}")
    if absent := [name for name, value in metrics["per_class"].items() if value is None]:
        lines.append(("    n/a  " if mask_aps else "") + f"  n/a    n/a        0  {'':33}  {some(absent)}")
    if metrics["best_f1_threshold"] is not None:
        threshold, precision, recall, f1 = scores.thresholds[scores.thresholds[:, 3].argmax()]
        key = _threshold_key(threshold)
        lines.append(f"\nBest F1 at IoU 0.5: {f1:.3f} (precision {precision:.3f}, recall {recall:.3f}) with {key}")
    return "\n".join([*lines, *([f"Warning: {advice}"] if (advice := threshold_advice(scores)) else [])])


def threshold_advice(scores: Scores) -> str | None:
    if not (lost := scores.lost_classes):
        return None
    lowest = min(scores.classes[name].threshold or 0 for name in lost)
    return (
        f"The common classes decide that threshold. It removes all or most of what is found of {len(lost):,} of the "
        f"{len(scores.classes):,} classes: {some(lost)}. To keep them, set {_threshold_key(lowest)}, and then apply "
        "each class's own best threshold."
    )


def _threshold_key(threshold: float) -> str:
    """Write the threshold as a key, rounded down so that it keeps the detection that it comes from."""
    return f"model.score_threshold={max(0, np.ceil(threshold * 1e4 - 1) / 1e4):g}"


def write_curves(scores: Scores, folder: Path) -> None:
    """Write pr_curves.json and pr_curves.png."""
    recalls = np.linspace(0, 1, 101)
    steps = np.unique(np.linspace(0, len(scores.thresholds) - 1, min(200, len(scores.thresholds))).round()).astype(int)
    table = scores.thresholds[steps]
    precision = {
        name: {"iou_50": curves[0].tolist(), "iou_75": curves[5].tolist(), "iou_mean": curves.mean(0).tolist()}
        for name, curves in scores.curves.items()
    }
    by_threshold = dict(zip(("threshold", "precision", "recall", "f1"), table.T.tolist()))
    numbers = {"recall": recalls.round(2).tolist(), "precision": precision, "by_threshold": by_threshold}
    write_json(folder / "pr_curves.json", numbers, indent=None)

    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    worst = sorted(scores.classes, key=lambda name: scores.classes[name].AP50)
    largest = sorted(scores.classes, key=lambda name: -scores.classes[name].boxes)
    named = list(dict.fromkeys([*worst[: _NAMED_CURVES // 2], *largest]))[:_NAMED_CURVES]
    others = [np.stack([recalls, curves[0]], 1) for name, curves in scores.curves.items() if name not in named]
    left.add_collection(LineCollection(others, colors="0.85", linewidths=0.7, zorder=1))
    handles, titles = [], []
    for label, name in enumerate(scores.metrics["per_class"], 1):
        if name in named:
            handles += left.plot(recalls, scores.curves[name][0], linewidth=1.3)
            titles.append(f"{printable(name, label)}  {scores.curves[name][0].mean():.3f}")
    if scores.curves:
        handles += left.plot(recalls, np.mean([curves[0] for curves in scores.curves.values()], 0), "k", linewidth=2.5)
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
    with atomic_write(folder / "pr_curves.png") as partial:
        figure.savefig(partial, format="png", dpi=110)


def _fraction(value: float | None) -> str:
    return "  n/a" if value is None else f"{value:.3f}"
