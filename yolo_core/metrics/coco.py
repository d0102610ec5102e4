"""The twelve COCO metrics, and the precision-recall curves behind them."""

from collections.abc import Sequence
from dataclasses import dataclass

import hotcoco
import numpy as np

from yolo_core.structures import Detections, GroundTruth

COCO_METRIC_NAMES = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_ROUND_SCORES = np.concatenate([np.arange(10, 100) / 10**exponent for exponent in (4, 3, 2)])
"""The values from 0.001 to 0.99 that have two significant digits."""
_IGNORED_AREA = -1.0  # COCO ignores a box whose area is outside every area range
_EPSILON = 1e-12


@dataclass(frozen=True)
class CocoMetrics:
    metrics: dict[str, float]
    """Values in 0..1. A metric without ground truth, such as `ap_small` without small boxes, is omitted."""
    precision: np.ndarray
    """(10 IoU thresholds, 101 recall thresholds, classes); −1 for a class without ground truth."""
    scores: np.ndarray
    """(101 recall thresholds, classes): the score at which each recall is reached at IoU 0.5, or 0 if it is not."""
    recall: np.ndarray
    """(10 IoU thresholds, classes), with up to 100 detections per image; −1 for a class without ground truth."""
    score_range: tuple[float, float] | None
    """The lowest and highest score of all detections. None if there is no detection."""

    @property
    def class_ap(self) -> dict[int, float]:
        """AP by label, for each class that has ground truth."""
        return {label: float(ap) for label, ap in enumerate(self.precision.mean((0, 1))) if ap >= 0}

    @property
    def precision_at_iou50(self) -> np.ndarray:
        """(101 recall thresholds, classes)."""
        return self.precision[0]

    def find_best_threshold(self) -> float:
        """Return the score threshold with the highest F1 at IoU 0.5, averaged over classes.

        It lies within `score_range`, so it keeps some detections even if none of them is correct.
        """
        if self.score_range is None:
            return float(_ROUND_SCORES[0])
        lowest_score, highest_score = self.score_range
        is_in_range = (lowest_score <= _ROUND_SCORES) & (highest_score >= _ROUND_SCORES)
        candidates = np.append(lowest_score, _ROUND_SCORES[is_in_range])
        precision = self.precision_at_iou50.clip(min=0)
        recall = RECALL_THRESHOLDS[:, None]
        f1 = 2 * precision * recall / (precision + recall + _EPSILON)
        is_reached = self.scores >= candidates[:, None, None]  # (candidates, recalls, classes)
        recall_indices = (is_reached.sum(1) - 1).clip(min=0)
        mean_f1 = np.take_along_axis(f1, recall_indices, axis=0).mean(1)
        # Break ties upward: the curves omit the false positives that score below the last true positive.
        return float(candidates[mean_f1 == mean_f1.max()][-1])


def evaluate_coco(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Detections], class_count: int
) -> CocoMetrics:
    """Evaluate `detections` against `ground_truths`, with one item of each per image. Difficult boxes are ignored."""
    dataset = _build_coco_dataset(ground_truths, class_count)
    image_indices, boxes, labels = _concatenate_boxes(detections)
    scores = np.concatenate([image_detections.scores for image_detections in detections])
    results = dataset.load_res(np.column_stack([image_indices, boxes, scores, labels]))

    evaluation = hotcoco.COCOeval(dataset, results, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summary_lines()  # fills `stats` without printing
    curves = evaluation.eval
    assert curves is not None
    named_values = zip(COCO_METRIC_NAMES, evaluation.stats, strict=True)
    # The last two axes of the curves are the area range and the detection limit: select all areas and 100.
    return CocoMetrics(
        metrics={name: float(value) for name, value in named_values if value >= 0},
        precision=curves["precision"][..., 0, -1],
        scores=curves["scores"][0, ..., 0, -1],
        recall=curves["recall"][..., 0, -1],
        score_range=(float(scores.min()), float(scores.max())) if len(scores) else None,
    )


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 4) corners to COCO's x, y, width, height, in float64 so that the subtraction is exact."""
    converted = boxes.astype(np.float64)
    converted[:, 2:] -= converted[:, :2]
    return converted


def _build_coco_dataset(ground_truths: Sequence[GroundTruth], class_count: int) -> hotcoco.COCO:
    image_indices, boxes, labels = _concatenate_boxes(ground_truths)
    all_ground_truth = GroundTruth.concatenate(ground_truths)
    return hotcoco.COCO.from_arrays(
        images=[{"id": image_index, "width": 1, "height": 1} for image_index in range(len(ground_truths))],
        categories=[{"id": label, "name": str(label)} for label in range(class_count)],
        image_ids=image_indices,
        category_ids=labels,
        boxes=boxes,
        area=np.where(all_ground_truth.difficult, _IGNORED_AREA, all_ground_truth.areas),
        iscrowd=all_ground_truth.crowd,
    )


def _concatenate_boxes(
    boxes_by_image: Sequence[GroundTruth] | Sequence[Detections],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (n,) image indices, (n, 4) boxes as x, y, width, height, and (n,) labels, over all images."""
    box_counts = [len(item.boxes) for item in boxes_by_image]
    image_indices = np.repeat(np.arange(len(boxes_by_image)), box_counts)
    boxes = np.concatenate([item.boxes for item in boxes_by_image])
    labels = np.concatenate([item.labels for item in boxes_by_image])
    return image_indices, xyxy_to_xywh(boxes), labels.astype(np.int64)
