"""Box geometry on NumPy arrays, for code that must not import torch. `box_ops` is the counterpart for tensors.

Boxes are x1, y1, x2, y2 along the last axis. Results have the dtype of the inputs.
"""

import numpy as np

_EPSILON = 1e-12


def box_size(boxes: np.ndarray) -> np.ndarray:
    """Return the (..., 2) widths and heights of (..., 4) boxes."""
    return boxes[..., 2:] - boxes[..., :2]


def box_area(boxes: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) boxes."""
    return box_size(boxes).prod(-1)


def pairwise_intersection(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection areas of (n, 4) and (m, 4) boxes."""
    top_left = np.maximum(boxes1[:, None, :2], boxes2[:, :2])
    bottom_right = np.minimum(boxes1[:, None, 2:], boxes2[:, 2:])
    return (bottom_right - top_left).clip(min=0).prod(-1)


def pairwise_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the (n, m) IoUs of (n, 4) and (m, 4) boxes."""
    intersection = pairwise_intersection(boxes1, boxes2)
    union = box_area(boxes1)[:, None] + box_area(boxes2) - intersection
    return intersection / (union + _EPSILON)


def shape_iou(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the (..., m) IoUs of (..., 2) sizes and (m, 2) anchor sizes, as boxes with the same center."""
    intersection = np.minimum(sizes[..., None, :], anchors).prod(-1)
    union = sizes.prod(-1)[..., None] + anchors.prod(-1) - intersection
    return intersection / union
