"""Visualize which anchors the loss assigns to the ground truth of one image, and which it ignores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from yolo_core.losses.assignment import get_assigner
from yolo_core.losses.targets import Targets
from yolo_core.models.decoding import AnchorDecoder
from yolo_core.spec import ModelSpec
from yolo_core.structures import GroundTruth
from yolo_core.visualization.figures import render_png

_COLORS = {"ground truth": "white", "assigned": "#2bff72", "ignored": "#ffab1a"}
_BACKGROUND_COLOR = "#1c1f24"
_PANEL_SIDE_INCHES = 6
_TITLE_AND_LEGEND_INCHES = 0.8


class LevelAssignment(NamedTuple):
    """The anchors of one level, centered on their cells. Boxes are (n, 4) x1, y1, x2, y2 in input pixels."""

    stride: int
    assigned_boxes: np.ndarray
    ignored_boxes: np.ndarray


def compute_anchor_assignment(
    spec: ModelSpec, input_size: tuple[int, int], ground_truth: GroundTruth, ignore_threshold: float
) -> list[LevelAssignment]:
    """Run the recipe's assigner for an untrained network, whose zero logits decode to its anchors.

    `input_size` is the width and height of the network input, and `ground_truth` is in its pixels.
    """
    width, height = input_size
    strides = spec.architecture.strides
    decoder = AnchorDecoder(spec)
    grid = decoder.build_grid([(height // stride, width // stride) for stride in strides])
    anchor_boxes = decoder.decode_boxes(torch.zeros(1, len(grid.cells), 4), grid)
    targets = Targets.from_ground_truths([ground_truth])
    matched_gt_indices, negative_mask = get_assigner(spec)(grid, targets, anchor_boxes, ignore_threshold)
    assigned_mask = matched_gt_indices >= 0
    ignored_mask = ~assigned_mask & ~negative_mask

    levels = []
    for stride in strides:
        level_mask = stride == grid.strides.T  # (1, predictions)
        assigned_boxes = anchor_boxes[assigned_mask & level_mask].numpy()
        ignored_boxes = anchor_boxes[ignored_mask & level_mask].numpy()
        levels.append(LevelAssignment(stride, assigned_boxes, ignored_boxes))
    return levels


def draw_anchor_assignment(padded_image: np.ndarray, gt_boxes: np.ndarray, levels: Sequence[LevelAssignment]) -> bytes:
    """Return a PNG with one panel per level.

    `padded_image` is (height, width, 3) uint8, and `gt_boxes` is (n, 4) x1, y1, x2, y2 in its pixels.
    """
    height, width = padded_image.shape[:2]
    inches_per_pixel = _PANEL_SIDE_INCHES / max(width, height)
    figure_size = (len(levels) * width * inches_per_pixel, height * inches_per_pixel + _TITLE_AND_LEGEND_INCHES)
    figure = Figure(figure_size, facecolor=_BACKGROUND_COLOR, layout="constrained")
    panels = figure.subplots(1, len(levels), squeeze=False)[0]
    for axes, level in zip(panels, levels, strict=True):
        _draw_level(axes, padded_image, gt_boxes, level)
    legend_handles = [Patch(color=color, label=label) for label, color in _COLORS.items()]
    figure.legend(handles=legend_handles, loc="outside lower center", ncols=3, labelcolor="white", frameon=False)
    return render_png(figure)


def _draw_level(axes: Axes, padded_image: np.ndarray, gt_boxes: np.ndarray, level: LevelAssignment) -> None:
    height, width = padded_image.shape[:2]
    axes.imshow(padded_image // 2, extent=(0, width, height, 0))  # darkened, so that thin lines are visible
    axes.vlines(range(0, width, level.stride), 0, height, "white", alpha=0.15, linewidth=0.5)
    axes.hlines(range(0, height, level.stride), 0, width, "white", alpha=0.15, linewidth=0.5)
    for label, boxes in (("ignored", level.ignored_boxes), ("assigned", level.assigned_boxes)):
        _draw_rectangles(axes, boxes, _COLORS[label], line_width=0.7)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        axes.scatter(centers[:, 0], centers[:, 1], s=12, color=_COLORS[label], zorder=3)
    _draw_rectangles(axes, gt_boxes, _COLORS["ground truth"], line_width=2)
    counts = f"{len(level.assigned_boxes)} assigned, {len(level.ignored_boxes)} ignored"
    axes.set_title(f"Stride {level.stride}: {counts}", color="white")
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()


def _draw_rectangles(axes: Axes, boxes: np.ndarray, color: str, line_width: float) -> None:
    for x1, y1, x2, y2 in boxes.tolist():
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=color, linewidth=line_width))
