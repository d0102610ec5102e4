"""Anchor selection for a dataset. Box sizes and anchors are (n, 2) arrays of width and height in input pixels."""

import numpy as np

from yolo_core.numpy_box_ops import shape_iou

MIN_GAIN = 0.1
"""The increase in mean best IoU from which k-means anchors replace the defaults."""
_MAX_BOX_COUNT = 20_000
_RESTART_COUNT = 3
_ITERATION_COUNT = 30


def compute_mean_best_iou(box_sizes: np.ndarray, anchors: np.ndarray) -> float:
    """Return the mean, over boxes, of the shape IoU with the best anchor."""
    return float(shape_iou(box_sizes, anchors).max(1).mean())


def select_anchors(box_sizes: np.ndarray, default_anchors: np.ndarray) -> np.ndarray:
    """Return `default_anchors`, unless k-means improves the mean best IoU by at least `MIN_GAIN`."""
    clustered_anchors = cluster_anchors(box_sizes, len(default_anchors))
    clustered_iou = compute_mean_best_iou(box_sizes, clustered_anchors)
    default_iou = compute_mean_best_iou(box_sizes, default_anchors)
    return clustered_anchors if clustered_iou >= default_iou + MIN_GAIN else default_anchors


def cluster_anchors(box_sizes: np.ndarray, anchor_count: int) -> np.ndarray:
    """Return anchors from k-means with the distance 1 − shape IoU, sorted by area. The result is deterministic."""
    rng = np.random.default_rng(0)
    sampled_sizes = rng.permutation(box_sizes.astype(np.float64).clip(min=1))[:_MAX_BOX_COUNT]
    candidates = [_run_k_means(sampled_sizes, anchor_count, rng) for _ in range(_RESTART_COUNT)]
    best_anchors = max(candidates, key=lambda anchors: compute_mean_best_iou(sampled_sizes, anchors))
    area_order = best_anchors.prod(1).argsort(kind="stable")
    return best_anchors[area_order].round(1)


def _run_k_means(box_sizes: np.ndarray, anchor_count: int, rng: np.random.Generator) -> np.ndarray:
    anchors = _sample_initial_anchors(box_sizes, anchor_count, rng)
    for _ in range(_ITERATION_COUNT):
        nearest_indices = shape_iou(box_sizes, anchors).argmax(1)
        for anchor_index in np.unique(nearest_indices):
            anchors[anchor_index] = box_sizes[nearest_indices == anchor_index].mean(0)
    return anchors


def _sample_initial_anchors(box_sizes: np.ndarray, anchor_count: int, rng: np.random.Generator) -> np.ndarray:
    """k-means++: sample each anchor in proportion to its squared distance from the earlier ones."""
    anchors = rng.choice(box_sizes, 1)
    while len(anchors) < anchor_count:
        distances = 1 - shape_iou(box_sizes, anchors).max(1)
        weights = distances**2 + 1e-12  # all distances are 0 if there are fewer distinct sizes than anchors
        anchors = np.vstack([anchors, rng.choice(box_sizes, p=weights / weights.sum())])
    return anchors
