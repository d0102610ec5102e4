"""The report of `eval`: per-class metrics, plots, the images with the most errors, and COCO results."""

import json
from pathlib import PurePosixPath

import numpy as np
from pydantic import BaseModel

from pipelines.evaluation.evaluator import Evaluator, ModelEvaluation
from pipelines.storage import filesystem, outputs
from yolo_core.images import decode, encode_image
from yolo_core.metrics.coco import xyxy_to_xywh
from yolo_core.metrics.confusion import build_confusion_matrix, match_detections
from yolo_core.visualization.boxes import draw_comparison
from yolo_core.visualization.plots import plot_confusion_matrix, plot_precision_recall

METRICS_FILE_NAME = "metrics.json"
COCO_RESULTS_FILE_NAME = "coco_results.json"
_PRECISION_RECALL_FILE_NAME = "precision_recall.png"
_CONFUSION_FILE_NAME = "confusion.png"
_WORST_IMAGES_DIRECTORY_NAME = "worst"
OUTPUT_NAMES = (
    COCO_RESULTS_FILE_NAME,
    _PRECISION_RECALL_FILE_NAME,
    _CONFUSION_FILE_NAME,
    _WORST_IMAGES_DIRECTORY_NAME,
    METRICS_FILE_NAME,  # last, because it marks a complete result
)
_MAX_WORST_IMAGES = 12
_MAX_FILE_STEM_LENGTH = 50


class ClassMetrics(BaseModel):
    boxes: int
    ap: float
    ap50: float
    voc07_ap50: float
    voc12_ap50: float
    precision: float
    """At `min_score` and IoU 0.5."""
    recall: float
    """At `min_score` and IoU 0.5."""


class ConfusionMatrix(BaseModel):
    classes: list[str]
    counts: list[list[int]]
    """True classes by row and predicted classes by column. The last row and column are the background."""


class WorstImage(BaseModel):
    image: str
    mistakes: int
    """The number of false negatives, false positives and misclassified boxes."""
    picture: str
    """The path of the visualization."""


class EvaluationReport:
    """The analysis of one evaluation. `min_score` applies to all but AP, its curves and the COCO results."""

    def __init__(self, evaluator: Evaluator, evaluation: ModelEvaluation, min_score: float) -> None:
        self._evaluator = evaluator
        self._evaluation = evaluation
        self._min_score = min_score
        self._confident_detections = [detections.filter_by_score(min_score) for detections in evaluation.detections]
        self._label_pairs = [
            match_detections(ground_truth, detections)
            for ground_truth, detections in zip(evaluator.ground_truths, self._confident_detections, strict=True)
        ]
        self._matrix = build_confusion_matrix(self._label_pairs, len(evaluator.classes))

    @property
    def confusion_matrix(self) -> ConfusionMatrix:
        return ConfusionMatrix(classes=self._evaluator.classes, counts=self._matrix.tolist())

    def compute_class_metrics(self) -> dict[str, ClassMetrics]:
        """Return metrics by class name, for each class that has ground truth."""
        class_metrics = {}
        for label in self._evaluation.metrics.coco.class_ap:
            values = self._evaluation.metrics.get_class_metrics(label)
            true_positive_count = self._matrix[label, label]
            class_metrics[self._evaluator.classes[label]] = ClassMetrics(
                boxes=self._evaluator.box_counts[label],
                ap=values["ap"],
                ap50=values["ap50"],
                voc07_ap50=values["voc07_ap50"],
                voc12_ap50=values["voc12_ap50"],
                precision=true_positive_count / max(1, self._matrix[:, label].sum()),
                recall=true_positive_count / self._matrix[label].sum(),
            )
        return class_metrics

    def write_plots(self, output_directory: str) -> None:
        classes = self._evaluator.classes
        curves_png = plot_precision_recall(self._evaluation.metrics.coco, classes)
        filesystem.write_bytes(f"{output_directory}/{_PRECISION_RECALL_FILE_NAME}", curves_png)
        confusion_png = plot_confusion_matrix(self._matrix, classes, self._min_score)
        filesystem.write_bytes(f"{output_directory}/{_CONFUSION_FILE_NAME}", confusion_png)

    def write_worst_images(self, staging_directory: str, output_directory: str) -> list[WorstImage]:
        """Draw the images with the most errors, in descending order. The returned paths are in `output_directory`."""
        outputs.write_output_marker(f"{staging_directory}/{_WORST_IMAGES_DIRECTORY_NAME}")
        error_counts = np.array([np.count_nonzero(pairs[:, 0] != pairs[:, 1]) for pairs in self._label_pairs])
        image_indices = np.argsort(-error_counts, kind="stable")[:_MAX_WORST_IMAGES]
        image_indices = image_indices[error_counts[image_indices] > 0]
        image_names = self._evaluator.split.image_names
        worst_images = []
        for rank, image_index in enumerate(image_indices.tolist(), start=1):
            name = image_names[image_index]
            stem = PurePosixPath(name).stem[:_MAX_FILE_STEM_LENGTH]
            relative_path = f"{_WORST_IMAGES_DIRECTORY_NAME}/{rank:02}-{stem}.jpg"
            filesystem.write_bytes(f"{staging_directory}/{relative_path}", encode_image(self._draw_image(image_index)))
            path = f"{output_directory}/{relative_path}"
            worst_images.append(WorstImage(image=name, mistakes=error_counts[image_index], picture=path))
        return worst_images

    def write_coco_results(self, output_directory: str) -> None:
        """Write all detections in COCO's results format.

        The ids are those of the dataset's COCO file. Other datasets use image names and labels as ids.
        """
        category_ids = self._evaluator.manifest.category_ids or range(len(self._evaluator.classes))
        index_rows = self._evaluator.split.index.select(["name", "source_id"]).to_pylist()
        json_fragments = []  # serialized image by image, because COCO yields a million results
        for row, detections in zip(index_rows, self._evaluation.detections, strict=True):
            image_id = json.loads(row["source_id"]) if row["source_id"] else row["name"]
            boxes = xyxy_to_xywh(detections.boxes).tolist()  # not rounded, or an IoU could cross a threshold
            results = [
                {"image_id": image_id, "category_id": category_ids[label], "bbox": box, "score": score}
                for box, label, score in zip(boxes, detections.labels.tolist(), detections.scores.tolist(), strict=True)
            ]
            if results:
                json_fragments.append(json.dumps(results)[1:-1])  # without the list's brackets
        path = f"{output_directory}/{COCO_RESULTS_FILE_NAME}"
        filesystem.write_bytes(path, f"[{', '.join(json_fragments)}]".encode())

    def _draw_image(self, image_index: int) -> np.ndarray:
        split = self._evaluator.split
        return draw_comparison(
            decode(split.read_image(image_index), sixteen_bit_rule=self._evaluation.spec.sixteen_bit_rule),
            split.image_sizes[image_index].tolist(),
            self._evaluator.ground_truths[image_index],
            self._confident_detections[image_index],
            self._evaluator.classes,
        )
