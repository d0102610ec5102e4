"""The confusion matrix of a detector at one score threshold."""

from collections.abc import Sequence

import numpy as np

from yolo_core.numpy_box_ops import box_area, pairwise_intersection, pairwise_iou
from yolo_core.structures import Detections, GroundTruth

BACKGROUND_LABEL = -1
"""As an index, this selects the last row or column of a confusion matrix."""
_UNMATCHED = -1


def match_detections(ground_truth: GroundTruth, detections: Detections, min_iou: float = 0.5) -> np.ndarray:
    """Return (n, 2) true and predicted labels: one row per match, false positive and false negative in an image.

    Matching is greedy by descending score, first within each class and then across classes. Difficult and crowd
    boxes are never false negatives, and an unmatched detection that overlaps one is not a false positive.
    """
    is_gt_ignored = ground_truth.crowd | ground_truth.difficult
    evaluated_gt, ignored_gt = ground_truth.select_rows(~is_gt_ignored), ground_truth.select_rows(is_gt_ignored)
    iou = pairwise_iou(detections.boxes, evaluated_gt.boxes)
    same_class_iou = iou * (detections.labels[:, None] == evaluated_gt.labels)

    matched_gt_indices = np.full(len(detections.boxes), _UNMATCHED)
    is_gt_unmatched = np.ones(len(evaluated_gt.boxes), bool)
    for overlaps in (same_class_iou, iou):
        is_candidate = (matched_gt_indices == _UNMATCHED) & (overlaps >= min_iou).any(1)
        for detection_index in np.flatnonzero(is_candidate):
            gt_index = (overlaps[detection_index] * is_gt_unmatched).argmax()
            if is_gt_unmatched[gt_index] and overlaps[detection_index, gt_index] >= min_iou:
                matched_gt_indices[detection_index] = gt_index
                is_gt_unmatched[gt_index] = False

    true_labels = np.r_[evaluated_gt.labels, BACKGROUND_LABEL][matched_gt_indices]  # `_UNMATCHED` indexes the last
    is_counted = (matched_gt_indices != _UNMATCHED) | ~_overlaps_ignored_boxes(ignored_gt, detections, min_iou)
    detection_pairs = np.column_stack([true_labels, detections.labels])[is_counted]
    missed_labels = evaluated_gt.labels[is_gt_unmatched]
    false_negative_pairs = np.column_stack([missed_labels, np.full(len(missed_labels), BACKGROUND_LABEL)])
    return np.vstack([detection_pairs, false_negative_pairs])


def build_confusion_matrix(label_pairs: Sequence[np.ndarray], class_count: int) -> np.ndarray:
    """Return (class_count + 1, class_count + 1) counts, with true labels by row and predicted labels by column.

    `label_pairs` holds the result of `match_detections` for each image.
    """
    true_labels, predicted_labels = np.vstack(label_pairs).T
    matrix = np.zeros((class_count + 1, class_count + 1), np.int64)
    np.add.at(matrix, (true_labels, predicted_labels), 1)
    return matrix


def _overlaps_ignored_boxes(ignored_gt: GroundTruth, detections: Detections, min_iou: float) -> np.ndarray:
    """Return (n,) bool, by detection. As in COCO, overlap with a crowd is intersection over the detection's area."""
    iou = pairwise_iou(detections.boxes, ignored_gt.boxes)
    intersection = pairwise_intersection(detections.boxes, ignored_gt.boxes)
    overlaps = np.where(ignored_gt.crowd, intersection / box_area(detections.boxes)[:, None], iou)
    is_same_class = detections.labels[:, None] == ignored_gt.labels
    return np.asarray(((overlaps >= min_iou) & is_same_class).any(1))
