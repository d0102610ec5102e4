"""Precision-recall curves and the confusion matrix, as PNG files."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from yolo_core.metrics.coco import RECALL_THRESHOLDS, CocoMetrics
from yolo_core.visualization.figures import render_png

_DPI = 110
_MAX_LEGEND_CLASSES = 10
_MAX_CONFUSION_CLASSES = 40
_MAX_NAME_LENGTH = 28
_disable_math_text = matplotlib.rc_context({"text.parse_math": False})  # a class may be named `$5 or $10`


@_disable_math_text
def plot_precision_recall(metrics: CocoMetrics, classes: Sequence[str]) -> bytes:
    """Plot each class's curve at IoU 0.5. The classes with the lowest AP are in the legend, and the rest are gray."""
    curves = {label: metrics.precision_at_iou50[:, label] for label in metrics.class_ap}
    labels_by_ap = sorted(curves, key=lambda label: curves[label].mean())
    figure = Figure((9, 5), layout="constrained")
    axes = figure.subplots()
    for label in labels_by_ap[_MAX_LEGEND_CLASSES:]:
        axes.plot(RECALL_THRESHOLDS, curves[label], color="0.85", linewidth=1)
    for label in reversed(labels_by_ap[:_MAX_LEGEND_CLASSES]):
        legend_text = f"{curves[label].mean():.3f}  {_truncate_name(classes[label])}"
        axes.plot(RECALL_THRESHOLDS, curves[label], linewidth=1.5, label=legend_text)
    mean_curve = np.mean(list(curves.values()), axis=0)
    axes.plot(
        RECALL_THRESHOLDS, mean_curve, color="black", linewidth=2.5, label=f"{mean_curve.mean():.3f}  all classes"
    )

    legend_title = "AP50" if len(curves) <= _MAX_LEGEND_CLASSES else f"AP50 of the worst {_MAX_LEGEND_CLASSES}"
    figure.legend(loc="outside right upper", title=legend_title, frameon=False)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title="COCO protocol, IoU 0.5")
    axes.grid(alpha=0.3)
    return render_png(figure, _DPI)


@_disable_math_text
def plot_confusion_matrix(matrix: np.ndarray, classes: Sequence[str], min_score: float) -> bytes:
    """Plot counts, colored by their fraction of the row. With many classes, show those with the most errors.

    `matrix` is the result of `build_confusion_matrix`.
    """
    occurrence_counts = (matrix.sum(0) + matrix.sum(1))[:-1]
    error_counts = occurrence_counts - 2 * matrix.diagonal()[:-1]
    labels_by_errors = [label for label in np.argsort(-error_counts, kind="stable") if occurrence_counts[label]]
    shown_labels = sorted(labels_by_errors[:_MAX_CONFUSION_CLASSES])
    indices = [*shown_labels, len(classes)]  # the last is the background
    counts = matrix[np.ix_(indices, indices)]
    fractions = counts / matrix[indices].sum(1, keepdims=True).clip(min=1)

    side_inches = 4 + 0.3 * len(indices)
    figure = Figure((side_inches, side_inches), layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    font_size = 10 if len(indices) <= 10 else 7
    for row, column in np.argwhere(counts).tolist():
        text_color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=text_color, size=font_size)

    names = [_truncate_name(classes[label]) for label in shown_labels]
    axes.set_xticks(range(len(indices)), [*names, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(indices)), [*names, "(background)"])
    title = f"Score ≥ {min_score:g}, IoU 0.5"
    if len(shown_labels) < len(labels_by_errors):
        title += f"\nthe {len(shown_labels)} classes with the most errors"
    axes.set(xlabel="predicted", ylabel="ground truth", title=title)
    return render_png(figure, _DPI)


def _truncate_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
