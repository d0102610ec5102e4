from dataclasses import replace

import numpy as np
import pytest

from yolo_core.metrics.confusion import build_confusion_matrix, match_detections
from yolo_core.structures import Detections, GroundTruth

LEFT_BOX, RIGHT_BOX, DISTANT_BOX = [0, 0, 100, 100], [200, 0, 300, 100], [500, 500, 510, 510]


def compute_matrix(ground_truth, *predictions):
    """Return the matrix of two classes and the background. `predictions` are (box, label), by descending score."""
    boxes = np.reshape([box for box, _ in predictions], (-1, 4))
    labels = np.array([label for _, label in predictions], int)
    label_pairs = match_detections(ground_truth, Detections(boxes, labels, np.ones(len(predictions))))
    return build_confusion_matrix([label_pairs], class_count=2).tolist()


def test_confusion_matrix_with_each_kind_of_error_counts_each_once():
    ground_truth = GroundTruth.from_boxes([LEFT_BOX, RIGHT_BOX], [0, 1])
    correct, duplicate, misclassified, false_positive = (LEFT_BOX, 0), (LEFT_BOX, 0), (RIGHT_BOX, 0), (DISTANT_BOX, 1)
    actual = compute_matrix(ground_truth, correct, duplicate, misclassified, false_positive)
    assert actual == [[1, 0, 0], [1, 0, 0], [1, 1, 0]]


def test_confusion_matrix_with_higher_scoring_wrong_class_matches_the_same_class():
    actual = compute_matrix(GroundTruth.from_boxes([LEFT_BOX], [0]), (LEFT_BOX, 1), (LEFT_BOX, 0))
    assert actual == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


def test_confusion_matrix_without_detections_counts_false_negative():
    assert compute_matrix(GroundTruth.from_boxes([LEFT_BOX], [1])) == [[0, 0, 0], [0, 0, 1], [0, 0, 0]]


def test_confusion_matrix_without_ground_truth_counts_false_positive():
    assert compute_matrix(GroundTruth.from_boxes([], []), (LEFT_BOX, 1)) == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(("flag", "expected_false_positive_count"), [("crowd", 0), ("difficult", 1)])
def test_confusion_matrix_with_flagged_box_ignores_contained_detection_only_for_crowd(
    flag, expected_false_positive_count
):
    ground_truth = replace(GroundTruth.from_boxes([LEFT_BOX, RIGHT_BOX], [0, 0]), **{flag: np.array([True, True])})
    actual = compute_matrix(ground_truth, (LEFT_BOX, 0), ([10, 10, 20, 20], 0))
    assert actual == [[0, 0, 0], [0, 0, 0], [expected_false_positive_count, 0, 0]]
