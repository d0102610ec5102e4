"""Render the audit of a dataset as one self-contained HTML page."""

import base64
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from pipelines.data.dataset import PreparedDataset, Split
from yolo_core.anchors import cluster_anchors, compute_mean_best_iou
from yolo_core.architectures import ARCHITECTURES
from yolo_core.datasets.issues import DatasetIssue, group_issues_by_code
from yolo_core.datasets.paths import get_stem
from yolo_core.images import Letterbox, decode, encode_image
from yolo_core.visualization.boxes import draw_boxes, get_label_color

_IMAGE_SIZE = 416  # box sizes and anchors are shown at the default input size
_BIN_EDGES = (4, 8, 16, 32, 64, 128, 256)
_MAX_SCATTER_POINTS = 1500
_THUMBNAIL_COUNT = 12
_THUMBNAIL_SIZE = 400


def render_report(dataset: PreparedDataset, issues: Sequence[DatasetIssue]) -> str:
    """Fill in report.html. Box sizes and anchors describe the first split, which is train if there is one."""
    manifest = dataset.manifest
    splits = {name: dataset.load_split(name) for name in manifest.splits}
    box_sizes = next(iter(splits.values())).get_box_sizes(_IMAGE_SIZE)
    scatter_sizes = np.random.default_rng(0).permutation(box_sizes)[:_MAX_SCATTER_POINTS]
    box_counts = np.stack(
        [np.bincount(split.all_ground_truth.labels, minlength=len(manifest.classes)) for split in splits.values()]
    )  # (splits, classes)
    issue_groups = group_issues_by_code(issues)

    template_text = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(template_text, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(
        manifest=manifest,
        issue_groups=issue_groups,
        classes=[
            {"name": name, "color": get_label_color(label), "box_counts": box_counts[:, label].tolist()}
            for label, name in enumerate(manifest.classes)
        ],
        max_box_count=int(box_counts[0].max()),
        image_size=_IMAGE_SIZE,
        size_histogram=_compute_size_histogram(box_sizes),
        box_points=_to_plot_coordinates(scatter_sizes),
        ticks=[(edge, _to_plot_coordinates(np.array(edge))) for edge in _BIN_EDGES],
        anchor_comparisons=_compare_anchors(box_sizes) if len(box_sizes) else [],
        thumbnails=_create_thumbnails(splits, manifest.classes, issue_groups),
    )


def _compute_size_histogram(box_sizes: np.ndarray) -> list[tuple[str, int]]:
    """Return the label of each bin, and the number of boxes whose shorter side is in it."""
    bin_indices = np.digitize(box_sizes.min(axis=1), _BIN_EDGES)
    counts = np.bincount(bin_indices, minlength=len(_BIN_EDGES) + 1)
    bin_labels = [f"{low} to {high}" for low, high in itertools.pairwise((0, *_BIN_EDGES, _IMAGE_SIZE))]
    return list(zip(bin_labels, counts.tolist(), strict=True))


def _to_plot_coordinates(sizes: np.ndarray) -> Any:
    """Map 2 to 512 pixels (8 octaves) logarithmically to 0 to 100, as nested lists of the same shape."""
    octaves = np.log2(sizes.astype(float).clip(2, 512)) - 1
    return (octaves * (100 / 8)).round(1).tolist()


def _compare_anchors(box_sizes: np.ndarray) -> list[dict[str, Any]]:
    def describe_anchors(anchors: np.ndarray) -> dict[str, Any]:
        return {"mean_best_iou": compute_mean_best_iou(box_sizes, anchors), "points": _to_plot_coordinates(anchors)}

    return [
        {
            "arch": arch,
            "default": describe_anchors(np.array(architecture.default_anchors, float)),
            "k_means": describe_anchors(cluster_anchors(box_sizes, len(architecture.default_anchors))),
        }
        for arch, architecture in ARCHITECTURES.items()
        if architecture.is_in_data_report
    ]


def _create_thumbnails(
    splits: Mapping[str, Split], classes: Sequence[str], issue_groups: Sequence[Sequence[DatasetIssue]]
) -> list[dict[str, str]]:
    example_issues = [group[0] for group in issue_groups if group[0].level != "rejected"]
    thumbnails = []
    for split_name, split in splits.items():
        image_names = split.image_names
        code_by_index = _select_images(image_names, example_issues, _THUMBNAIL_COUNT // len(splits))
        for image_index, code in code_by_index.items():
            jpeg = encode_image(_draw_thumbnail(split, image_index, classes), quality=80)
            thumbnail = {"split": split_name, "name": image_names[image_index], "issue_code": code}
            thumbnails.append(thumbnail | {"base64_jpeg": base64.b64encode(jpeg).decode()})
    return thumbnails


def _select_images(image_names: Sequence[str], issues: Sequence[DatasetIssue], target_count: int) -> dict[int, str]:
    """Select the images of `issues`, so that repairs are visible, then evenly spaced ones up to `target_count`.

    Returns the issue code, or an empty string, by image index.
    """
    index_by_stem = {get_stem(name): index for index, name in enumerate(image_names)} if issues else {}
    code_by_index = {
        index_by_stem[stem]: issue.code for issue in issues if (stem := get_stem(issue.file)) in index_by_stem
    }
    for image_index in np.linspace(0, len(image_names) - 1, target_count, dtype=int).tolist():
        if len(code_by_index) < target_count:
            code_by_index.setdefault(image_index, "")
    return code_by_index


def _draw_thumbnail(split: Split, image_index: int, classes: Sequence[str]) -> np.ndarray:
    width, height = split.image_sizes[image_index].tolist()
    letterbox = Letterbox.fit(width, height, _THUMBNAIL_SIZE, square=False)
    letterbox = replace(letterbox, padded_size=letterbox.resized_size)  # no padding
    image = letterbox.paint(decode(split.read_image(image_index), _THUMBNAIL_SIZE))
    ground_truth = split.get_ground_truth(image_index)
    return draw_boxes(image, replace(ground_truth, boxes=letterbox.transform_boxes(ground_truth.boxes)), classes)
