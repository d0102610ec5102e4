"""The one entry point from detections to COCO and VOC metrics, for validation and for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolo_core.metrics.coco import CocoMetrics, evaluate_coco
from yolo_core.metrics.voc import VocAp, evaluate_voc
from yolo_core.structures import Detections, GroundTruth


@dataclass(frozen=True)
class EvaluationMetrics:
    coco: CocoMetrics
    voc: dict[int, VocAp]
    """AP by label, for each class that has ground truth."""

    @property
    def by_name(self) -> dict[str, float]:
        """The COCO metrics, and the means of `voc07_ap50` and `voc12_ap50` over classes."""
        if not self.voc:
            return dict(self.coco.metrics)
        mean_voc_ap = VocAp(*np.mean(list(self.voc.values()), axis=0).tolist())
        return self.coco.metrics | mean_voc_ap._asdict()

    def get_class_metrics(self, label: int) -> dict[str, float]:
        """Return, for one class that has ground truth, the metrics of `by_name` that cover all box sizes."""
        ap_by_iou = self.coco.precision[..., label].mean(1)  # IoU 0.5, 0.55, ..., 0.95
        coco_values = {
            "ap": ap_by_iou.mean(),
            "ap50": ap_by_iou[0],
            "ap75": ap_by_iou[5],
            "ar100": self.coco.recall[:, label].mean(),
        }
        return {name: float(value) for name, value in coco_values.items()} | self.voc[label]._asdict()


def evaluate_detections(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Detections], class_count: int
) -> EvaluationMetrics:
    """Evaluate `detections` against `ground_truths`, with one item of each per image, in the same coordinates."""
    return EvaluationMetrics(
        coco=evaluate_coco(ground_truths, detections, class_count),
        voc=evaluate_voc(ground_truths, detections),
    )
