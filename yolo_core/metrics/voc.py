"""PASCAL VOC average precision: the 11-point AP of 2007 and the all-point AP of 2012."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolo_core.numpy_box_ops import pairwise_iou
from yolo_core.structures import Detections, GroundTruth

_TRUE_POSITIVE, _FALSE_POSITIVE, _IGNORED = 1, 0, -1
_INCLUSIVE_OFFSET = np.array([0, 0, 1, 1])  # a VOC box includes its last row and column of pixels


class VocAp(NamedTuple):
    """The AP of one class. The field names are the metric names."""

    voc07_ap50: float
    voc12_ap50: float


def evaluate_voc(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Detections], min_iou: float = 0.5
) -> dict[int, VocAp]:
    """Return AP by label, for each class that has ground truth. Difficult and crowd boxes are ignored."""
    image_pairs = zip(ground_truths, detections, strict=True)
    outcomes = np.concatenate([_classify_detections(*pair, min_iou) for pair in image_pairs])
    scores = np.concatenate([image_detections.scores for image_detections in detections])
    labels = np.concatenate([image_detections.labels for image_detections in detections])

    order = np.argsort(-scores, kind="stable")
    order = order[outcomes[order] != _IGNORED]
    is_true_positive, labels = outcomes[order] == _TRUE_POSITIVE, labels[order]
    gt_counts = count_evaluated_boxes(GroundTruth.concatenate(ground_truths))
    return {
        label: _compute_average_precision(is_true_positive[labels == label], gt_count)
        for label, gt_count in enumerate(gt_counts.tolist())
        if gt_count
    }


def count_evaluated_boxes(ground_truth: GroundTruth, class_count: int = 0) -> np.ndarray:
    """Count the boxes of each label that are neither crowd nor difficult, in at least `class_count` bins."""
    return np.bincount(ground_truth.labels[~ground_truth.crowd & ~ground_truth.difficult], minlength=class_count)


def _classify_detections(ground_truth: GroundTruth, detections: Detections, min_iou: float) -> np.ndarray:
    """Return (n,) outcomes for one image. Only the highest-scoring detection of a box is a true positive."""
    outcomes = np.full(len(detections.boxes), _FALSE_POSITIVE, np.int8)
    if not len(ground_truth.boxes):
        return outcomes
    iou = pairwise_iou(detections.boxes + _INCLUSIVE_OFFSET, ground_truth.boxes + _INCLUSIVE_OFFSET)
    same_class_iou = iou * (detections.labels[:, None] == ground_truth.labels)
    matched_indices = np.flatnonzero(same_class_iou.max(1) >= min_iou)
    matched_gt_indices = same_class_iou.argmax(1)[matched_indices]

    _, first_matches = np.unique(matched_gt_indices, return_index=True)  # detections are sorted by score
    outcomes[matched_indices[first_matches]] = _TRUE_POSITIVE
    is_gt_ignored = ground_truth.difficult | ground_truth.crowd
    outcomes[matched_indices[is_gt_ignored[matched_gt_indices]]] = _IGNORED
    return outcomes


def _compute_average_precision(is_true_positive: np.ndarray, gt_count: int) -> VocAp:
    """`is_true_positive` is (n,) bool, for the detections of one class by descending score."""
    true_positive_counts = is_true_positive.cumsum(dtype=np.int64)
    precision = true_positive_counts / np.arange(1, len(is_true_positive) + 1)
    precision = np.r_[precision, 0]  # for any recall that is never reached
    interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
    # The first detection with recall >= k / 10, compared in integers to avoid rounding.
    recall_indices = np.searchsorted(10 * true_positive_counts, np.arange(11) * gt_count)
    return VocAp(
        voc07_ap50=float(interpolated_precision[recall_indices].mean()),
        voc12_ap50=float(interpolated_precision[:-1][is_true_positive].sum() / gt_count),
    )
