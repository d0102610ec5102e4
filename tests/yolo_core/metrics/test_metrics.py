import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolo_core.metrics.coco import COCO_METRIC_NAMES, evaluate_coco
from yolo_core.metrics.summary import evaluate_detections
from yolo_core.metrics.voc import evaluate_voc
from yolo_core.structures import Detections, GroundTruth

BOXES = [[0, 0, 50, 50], [100, 100, 150, 150]]
DISTANT_BOX = [300, 0, 350, 50]


def xywh_to_xyxy(boxes):
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    return np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]


def make_detections(boxes, labels, scores):
    order = np.argsort(-np.array(scores), kind="stable")
    return Detections(np.reshape(boxes, (-1, 4))[order], np.array(labels, int)[order], np.array(scores)[order])


def convert_annotations(rows, label_by_category_id):
    return GroundTruth(
        boxes=xywh_to_xyxy([row["bbox"] for row in rows]),
        labels=np.array([label_by_category_id[row["category_id"]] for row in rows]),
        crowd=np.array([row["iscrowd"] == 1 for row in rows]),
        difficult=np.zeros(len(rows), bool),
        areas=np.array([row["area"] for row in rows]),
    )


def convert_results(rows, label_by_category_id):
    labels = [label_by_category_id[row["category_id"]] for row in rows]
    return make_detections(xywh_to_xyxy([row["bbox"] for row in rows]), labels, [row["score"] for row in rows])


def test_evaluate_coco_on_cocoapi_sample_matches_pycocotools(public_data_directory):
    directory = public_data_directory / "metrics/cocoapi"
    dataset = COCO(directory / "gt/instances_val2014_100.json")
    results = json.loads((directory / "results/instances_val2014_fakebbox100_results.json").read_text())
    label_by_category_id = {category_id: label for label, category_id in enumerate(sorted(dataset.cats))}
    ground_truths, detections = [], []
    for image_id in sorted(dataset.imgs):
        ground_truths.append(convert_annotations(dataset.imgToAnns[image_id], label_by_category_id))
        image_results = [row for row in results if row["image_id"] == image_id]
        detections.append(convert_results(image_results, label_by_category_id))
    reference = COCOeval(dataset, dataset.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    metrics = evaluate_coco(ground_truths, detections, len(label_by_category_id)).metrics

    actual = [metrics[name] for name in COCO_METRIC_NAMES]
    assert actual == pytest.approx(reference.stats, abs=1e-6)
    assert actual[:3] == pytest.approx([0.504581, 0.696973, 0.572982], abs=1e-6)


def test_evaluate_voc_on_padilla_sample_matches_published_ap(public_data_directory):
    directory = public_data_directory / "metrics/padilla"
    ground_truths, detections = [], []
    for path in sorted((directory / "groundtruths").iterdir()):
        boxes = np.loadtxt(path, usecols=range(1, 5), ndmin=2)
        ground_truths.append(GroundTruth.from_boxes(xywh_to_xyxy(boxes), [0] * len(boxes)))
        rows = np.loadtxt(directory / "detections" / path.name, usecols=range(1, 6), ndmin=2)
        detections.append(make_detections(xywh_to_xyxy(rows[:, 1:]), [0] * len(rows), rows[:, 0]))
    assert evaluate_voc(ground_truths, detections, min_iou=0.3) == {0: pytest.approx((0.268398, 0.245687), abs=1e-6)}


def test_evaluate_detections_with_half_recall_gives_the_ap_of_each_protocol():
    """Precision is 1 up to a recall of 0.5: 51 of 101 points, 6 of 11 points, and half of the area."""
    ground_truth, detections = GroundTruth.from_boxes(BOXES, [0, 0]), make_detections(BOXES[:1], [0], [0.5])
    metrics = evaluate_detections([ground_truth], [detections], class_count=1).by_name
    actual = metrics["ap50"], metrics["voc07_ap50"], metrics["voc12_ap50"]
    assert actual == pytest.approx((51 / 101, 6 / 11, 1 / 2))


@pytest.mark.parametrize("flag", ["difficult", "crowd"])
@pytest.mark.parametrize(
    "detections",
    [make_detections(BOXES[:1], [0], [0.5]), make_detections(BOXES, [0, 0], [0.5, 0.9])],
    ids=["missed", "detected"],
)
def test_evaluate_detections_with_flagged_box_ignores_it(flag, detections):
    ground_truth = replace(GroundTruth.from_boxes(BOXES, [0, 0]), **{flag: np.array([False, True])})
    metrics = evaluate_detections([ground_truth], [detections], class_count=1).by_name
    assert metrics["ap"] == pytest.approx(1)
    assert (metrics["voc07_ap50"], metrics["voc12_ap50"]) == (1, 1)


def test_evaluate_detections_without_detections_gives_zero_and_omits_empty_classes():
    metrics = evaluate_detections([GroundTruth.from_boxes(BOXES, [2, 2])], [make_detections([], [], [])], class_count=3)
    assert metrics.by_name["ap"] == 0
    assert "ap_small" not in metrics.by_name
    assert metrics.coco.class_ap == {2: 0}
    assert metrics.voc == {2: (0, 0)}


def test_find_best_threshold_separates_true_and_false_positives():
    detections = make_detections([*BOXES, DISTANT_BOX], [0, 0, 0], [0.9, 0.6, 0.5])
    metrics = evaluate_coco([GroundTruth.from_boxes(BOXES, [0, 0])], [detections], class_count=1)
    assert 0.5 < metrics.find_best_threshold() <= 0.6


@pytest.mark.parametrize(
    ("labels", "scores", "expected_threshold"),
    [
        ([0, 0, 0], [0.00234, 0.00212, 0.0015], 0.0021),
        ([0, 0, 0], [0.002009, 0.002005, 0.002001], 0.002001),  # no round value lies among the scores
        ([1, 1, 1], [0.00234, 0.00212, 0.0015], 0.0023),  # no detection is correct
        ([1, 1, 1], [0.456, 0.2, 0.1], 0.45),
    ],
)
def test_find_best_threshold_lies_among_scores(labels, scores, expected_threshold):
    detections = make_detections([*BOXES, DISTANT_BOX], labels, scores)
    metrics = evaluate_coco([GroundTruth.from_boxes(BOXES, [0, 0])], [detections], class_count=2)
    assert metrics.find_best_threshold() == pytest.approx(expected_threshold)


def test_find_best_threshold_without_detections_is_lowest_evaluated_score():
    metrics = evaluate_coco([GroundTruth.from_boxes(BOXES, [0, 0])], [make_detections([], [], [])], class_count=1)
    assert metrics.find_best_threshold() == 0.001


def test_get_class_metrics_average_to_overall_metrics():
    boxes = np.array([[0, 0, 100, 100], [200, 0, 300, 100], [400, 0, 500, 100]])
    shifted_boxes = boxes + np.array([[0, 0, 0, -28], [0, 0, 0, -22], [0, 0, 0, 0]])
    detections = make_detections(shifted_boxes, [0, 1, 1], [0.9, 0.8, 0.7])
    metrics = evaluate_detections([GroundTruth.from_boxes(boxes, [0, 1, 1])], [detections], class_count=3)

    first, second = metrics.get_class_metrics(0), metrics.get_class_metrics(1)

    assert (first["ap75"], second["ap75"]) == pytest.approx((0, 1))
    for name in first:
        assert (first[name] + second[name]) / 2 == pytest.approx(metrics.by_name[name])
