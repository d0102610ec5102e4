"""Assign ground-truth boxes to predictions, and mark each prediction positive, negative or ignored.

Shapes use B images, M ground-truth boxes, L levels, A anchors per level and N predictions.
"""

import pkgutil
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from yolo_core.box_ops import box_area, box_center, box_intersection, box_size, shape_iou
from yolo_core.losses.targets import Targets
from yolo_core.models.decoding import AnchorGrid
from yolo_core.spec import ModelSpec

MAX_SIZE_RATIO = 4.0
"""The largest ratio of box size to anchor size that bounded decoding can produce."""
CROWDS_ONLY_THRESHOLD = 1.0
"""No IoU exceeds this threshold, so `compute_ignore_mask` marks only predictions inside crowds."""
_MIN_CROWD_COVERAGE = 0.5  # fraction of a prediction's area
_BOX_CHUNK_SIZE = 64  # limits the size of the (B, M, N) intermediates


class Assignment(NamedTuple):
    """A prediction that is neither matched nor negative is ignored by the loss."""

    matched_gt_indices: Tensor
    """(B, N) int64: the index of each prediction's ground-truth box, or −1."""
    negative_mask: Tensor
    """(B, N) bool."""


type Assigner = Callable[[AnchorGrid, Targets, Tensor, float], Assignment]
"""Takes the grid, the targets, the (B, N, 4) predicted boxes and `ignore_threshold`."""


def get_assigner(spec: ModelSpec) -> Assigner:
    if spec.training_recipe.assigner is None:
        raise ValueError(f"{spec.arch} has no anchors, so it has no anchor assigner")
    return pkgutil.resolve_name(spec.training_recipe.assigner)


@torch.no_grad()
def assign_best_anchor(
    grid: AnchorGrid, targets: Targets, predicted_boxes: Tensor, ignore_threshold: float
) -> Assignment:
    """darknet's rule: match each box to the best anchor of all levels, in the cell that contains its center."""
    gt_sizes, anchors, valid_mask = _broadcast_to_anchors(grid, targets)
    candidate_mask = valid_mask & _mask_best_anchor(shape_iou(gt_sizes, anchors))
    candidates = [(_get_prediction_indices(grid, targets), candidate_mask)]
    matched_gt_indices = resolve_assignments(candidates, len(grid.cells))
    ignore_mask = compute_ignore_mask(predicted_boxes, targets, ignore_threshold)
    return Assignment(matched_gt_indices, (matched_gt_indices < 0) & ~ignore_mask)


@torch.no_grad()
def assign_best_anchor_per_level(
    grid: AnchorGrid, targets: Targets, predicted_boxes: Tensor, ignore_threshold: float
) -> Assignment:
    """Match each box to the best anchor of each level, in the cell that contains its center.

    The cell's other anchors are ignored if their shape IoU with the box is above `ignore_threshold`.
    """
    gt_sizes, anchors, valid_mask = _broadcast_to_anchors(grid, targets)
    anchor_ious = shape_iou(gt_sizes, anchors)
    prediction_indices = _get_prediction_indices(grid, targets)
    best_candidates = [(prediction_indices, valid_mask & _mask_argmax(anchor_ious))]
    similar_candidates = [(prediction_indices, valid_mask & (anchor_ious > ignore_threshold))]
    matched_gt_indices = resolve_assignments(best_candidates, len(grid.cells))
    similar_mask = resolve_assignments(similar_candidates, len(grid.cells)) >= 0
    crowd_mask = compute_ignore_mask(predicted_boxes, targets, CROWDS_ONLY_THRESHOLD)
    return Assignment(matched_gt_indices, (matched_gt_indices < 0) & ~similar_mask & ~crowd_mask)


@torch.no_grad()
def assign_by_size_ratio(
    grid: AnchorGrid, targets: Targets, predicted_boxes: Tensor, ignore_threshold: float
) -> Assignment:
    """Match each box to its best anchor and all anchors within `MAX_SIZE_RATIO` of its size, in three cells.

    The cells are the one that contains the box's center, which has priority, and its nearest neighbor on each axis.
    """
    gt_sizes, anchors, valid_mask = _broadcast_to_anchors(grid, targets)
    best_mask = _mask_best_anchor(shape_iou(gt_sizes, anchors))
    size_ratios = torch.maximum(gt_sizes / anchors, anchors / gt_sizes).amax(-1)
    candidate_mask = valid_mask & (best_mask | (size_ratios < MAX_SIZE_RATIO))
    candidates = [
        (_get_prediction_indices(grid, targets, "x"), candidate_mask),
        (_get_prediction_indices(grid, targets, "y"), candidate_mask),
        (_get_prediction_indices(grid, targets), candidate_mask),
    ]
    matched_gt_indices = resolve_assignments(candidates, len(grid.cells))
    ignore_mask = compute_ignore_mask(predicted_boxes, targets, ignore_threshold)
    return Assignment(matched_gt_indices, (matched_gt_indices < 0) & ~ignore_mask)


def resolve_assignments(candidates: list[tuple[Tensor, Tensor]], prediction_count: int) -> Tensor:
    """Return the (B, N) index of each prediction's ground-truth box, or −1.

    `candidates` has pairs of (B, M, ...) prediction indices and a mask of the ones that each box requests. On a
    conflict the later pair has priority, and then the later box. A max reduction makes this deterministic on GPUs.
    """
    first_indices = candidates[0][0]
    batch_size, box_count = first_indices.shape[:2]
    max_priorities = first_indices.new_full((batch_size, prediction_count), -1)
    for pair_index, (prediction_indices, candidate_mask) in enumerate(candidates):
        box_priorities = torch.arange(pair_index * box_count, (pair_index + 1) * box_count, device=first_indices.device)
        priorities = torch.where(candidate_mask.reshape(batch_size, box_count, -1), box_priorities[:, None], -1)
        max_priorities = max_priorities.scatter_reduce(1, prediction_indices.flatten(1), priorities.flatten(1), "amax")
    return torch.where(max_priorities < 0, -1, max_priorities % box_count)


def compute_ignore_mask(predicted_boxes: Tensor, targets: Targets, iou_threshold: float) -> Tensor:
    """Return the (B, N) mask of predictions that exceed `iou_threshold` with a box, or are mostly inside a crowd."""
    # Store each coordinate contiguously, so that the (B, M, N) operations vectorize.
    predicted_boxes = predicted_boxes.transpose(1, 2).contiguous().transpose(1, 2)[:, None]
    predicted_areas = box_area(predicted_boxes)
    ignore_mask = torch.zeros_like(predicted_areas[:, 0], dtype=torch.bool)
    for gt_boxes, crowd_mask in zip(_split_boxes(targets.boxes), _split_boxes(targets.crowd_mask), strict=True):
        gt_boxes, crowd_mask = gt_boxes[:, :, None], crowd_mask[:, :, None]
        # IoU > t is equivalent to intersection > t / (1 + t) × (area1 + area2). Padding boxes intersect nothing.
        min_intersection = iou_threshold / (1 + iou_threshold) * (predicted_areas + box_area(gt_boxes))
        min_intersection = torch.where(crowd_mask, _MIN_CROWD_COVERAGE * predicted_areas, min_intersection)
        ignore_mask |= (box_intersection(predicted_boxes, gt_boxes) > min_intersection).any(1)
    return ignore_mask


def _split_boxes(tensor: Tensor) -> tuple[Tensor, ...]:
    """Split (B, M, ...) into chunks along M, except in compiled code, which fuses the large intermediates away."""
    return (tensor,) if torch.compiler.is_compiling() else tensor.split(_BOX_CHUNK_SIZE, dim=1)


def _broadcast_to_anchors(grid: AnchorGrid, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """Return (B, M, 1, 1, 2) box sizes, (L, A, 2) anchors and the (B, M, 1, 1) mask of valid boxes."""
    anchors = torch.stack([level.anchors for level in grid.levels])
    return box_size(targets.boxes)[:, :, None, None], anchors, targets.valid_mask[:, :, None, None]


def _mask_argmax(values: Tensor) -> Tensor:
    """Return a mask of the first maximum along the last dimension."""
    return torch.arange(values.shape[-1], device=values.device) == values.argmax(-1, keepdim=True)


def _mask_best_anchor(anchor_ious: Tensor) -> Tensor:
    """Return a (B, M, L, A) mask of each box's best anchor over all levels."""
    return _mask_argmax(anchor_ious.flatten(2)).view_as(anchor_ious)


def _get_prediction_indices(
    grid: AnchorGrid, targets: Targets, neighbor_axis: Literal["x", "y"] | None = None
) -> Tensor:
    """Return the (B, M, L, A) predictions of each box's center cell, or of its nearest neighbor on `neighbor_axis`."""
    centers = box_center(targets.boxes)
    level_indices = []
    for level in grid.levels:
        x, y = (centers / level.stride).unbind(-1)
        if neighbor_axis == "x":
            x = _shift_to_nearest_neighbor(x)
        elif neighbor_axis == "y":
            y = _shift_to_nearest_neighbor(y)
        columns = x.long().clamp(0, level.column_count - 1)
        rows = y.long().clamp(0, level.row_count - 1)
        cell_indices = rows * level.column_count + columns
        num_anchors = len(level.anchors)
        anchor_indices = torch.arange(num_anchors, device=centers.device)
        level_indices.append(level.prediction_offset + cell_indices[..., None] * num_anchors + anchor_indices)
    return torch.stack(level_indices, dim=2)


def _shift_to_nearest_neighbor(coordinates: Tensor) -> Tensor:
    """Move coordinates, in units of cells, by one cell across the nearest cell boundary."""
    return coordinates + torch.where(coordinates % 1 < 0.5, -1, 1)
