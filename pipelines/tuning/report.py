"""The files that report a sweep's results."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

import yaml
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from optuna.distributions import CategoricalDistribution

from pipelines.config.training import BaseTrainingConfig
from pipelines.tuning.records import BASELINE_TRIAL_NUMBER, TrialRecord
from pipelines.tuning.space import SearchSpace, compute_importances
from yolo_core.visualization.figures import render_png

BEST_CONFIG_FILE_NAME = "best.yaml"

_SWEEP_ONLY_SETTINGS = {"name", "register", "gpus_per_worker"}
_MAX_PLOT_COLUMNS = 3
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "finished": {"color": "tab:blue"},
    "pruned": {"color": "tab:gray", "marker": "x"},
    "defaults": {"s": 160, "facecolors": "none", "edgecolors": "tab:red"},
}


def build_report_files(
    ranked_trials: Sequence[TrialRecord], space: SearchSpace, best_config: BaseTrainingConfig
) -> dict[str, bytes]:
    """Return the contents of each report file by its name."""
    return {
        BEST_CONFIG_FILE_NAME: _format_config_yaml(best_config),
        "trials.csv": _format_trials_csv(ranked_trials, space),
        "ap_by_setting.png": _plot_ap_by_setting(ranked_trials, space),
        "importance.png": _plot_importances(ranked_trials, space),
    }


def _format_config_yaml(config: BaseTrainingConfig) -> bytes:
    settings = {name: value for name, value in config.to_redacted_dict().items() if name not in _SWEEP_ONLY_SETTINGS}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode()


def _format_trials_csv(ranked_trials: Sequence[TrialRecord], space: SearchSpace) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["rank", "trial", "status", "coco_ap", "epochs", *space])
    for rank, record in enumerate(ranked_trials, start=1):
        writer.writerow([rank, record.number, record.status, record.ap, record.epochs, *record.params.values()])
    return buffer.getvalue().encode()


def _plot_ap_by_setting(records: Sequence[TrialRecord], space: SearchSpace) -> bytes:
    records_by_label = {
        "finished": [record for record in records if record.status == "finished"],
        "pruned": [record for record in records if record.status == "pruned"],
        "defaults": [record for record in records if record.number == BASELINE_TRIAL_NUMBER],
    }
    column_count = min(len(space), _MAX_PLOT_COLUMNS)
    row_count = math.ceil(len(space) / column_count)
    figure = Figure(figsize=(4 * column_count, 3.2 * row_count), layout="constrained")
    for subplot_number, (name, distribution) in enumerate(space.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, subplot_number, xlabel=name, ylabel="validation COCO AP")
        for label, group in records_by_label.items():
            values = [record.params[name] for record in group]
            if isinstance(distribution, CategoricalDistribution):
                values = [str(value) for value in values]
            axes.scatter(values, [record.ap or 0 for record in group], label=label, **_MARKER_STYLES[label])
        if getattr(distribution, "log", False):
            _set_logarithmic_x_axis(axes)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_MARKER_STYLES))
    return render_png(figure)


def _set_logarithmic_x_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.minorticks_off()


def _plot_importances(records: Sequence[TrialRecord], space: SearchSpace) -> bytes:
    epoch, importances = compute_importances(space, records)
    figure = Figure(figsize=(7, 1.5 + 0.4 * len(importances)), layout="constrained")
    axes = figure.add_subplot(title=f"Importance for AP at epoch {epoch}, the last that all trials reached")
    axes.barh(list(importances), list(importances.values()))
    axes.invert_yaxis()  # the most important setting at the top
    axes.set(xlim=(0, 1), xlabel="fraction of the variance (fANOVA)")
    return render_png(figure)
