"""Time our COCO evaluation and pycocotools on generated COCO-like boxes, and print their largest difference.

python -m benchmarks.scoring [--images 5000]
"""

import argparse
import contextlib
import io
import time
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolo_core.metrics.coco import COCO_METRIC_NAMES, evaluate_coco
from yolo_core.metrics.voc import evaluate_voc
from yolo_core.structures import Detections, GroundTruth

_CLASS_COUNT = 80
_DETECTIONS_PER_IMAGE = 100
_MISLABELED_FRACTION = 0.2


def generate_boxes(rng: np.random.Generator) -> tuple[GroundTruth, Detections]:
    """Return about seven ground-truth boxes, and detections that are jittered copies of them."""
    box_count = 1 + rng.poisson(6)
    top_left = rng.uniform(0, 400, (box_count, 2))
    sizes = np.exp(rng.uniform(2, 5.5, (box_count, 2)))
    ground_truth = GroundTruth.from_boxes(np.c_[top_left, top_left + sizes], rng.integers(_CLASS_COUNT, size=box_count))

    gt_indices = rng.integers(box_count, size=_DETECTIONS_PER_IMAGE)
    scores = np.sort(rng.random(_DETECTIONS_PER_IMAGE, np.float32))[::-1]
    relative_errors = rng.uniform(-0.45, 0.45, (_DETECTIONS_PER_IMAGE, 4)) * (1.2 - scores[:, None]).clip(max=1)
    boxes = ground_truth.boxes[gt_indices] + relative_errors * np.tile(sizes[gt_indices], 2)
    is_mislabeled = rng.random(_DETECTIONS_PER_IMAGE) < _MISLABELED_FRACTION
    random_labels = rng.integers(_CLASS_COUNT, size=_DETECTIONS_PER_IMAGE)
    labels = np.where(is_mislabeled, random_labels, ground_truth.labels[gt_indices])
    return ground_truth, Detections(boxes.astype(np.float32), labels, scores)


def run_pycocotools(
    ground_truths: list[GroundTruth], detections: list[Detections], class_count: int
) -> tuple[np.ndarray, float]:
    """Return the twelve COCO metrics and the seconds taken. As for ours, converting the input is not timed."""
    annotations, results = [], []
    for image_id, (ground_truth, image_detections) in enumerate(zip(ground_truths, detections, strict=True)):
        for row, area in zip(_to_coco_rows(image_id, ground_truth), ground_truth.areas.tolist(), strict=True):
            annotations.append(row | {"id": len(annotations) + 1, "area": area, "iscrowd": 0})
        for row, score in zip(_to_coco_rows(image_id, image_detections), image_detections.scores.tolist(), strict=True):
            results.append(row | {"score": score})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(ground_truths))],
        "categories": [{"id": label} for label in range(class_count)],
        "annotations": annotations,
    }

    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats, time.perf_counter() - start_time


def _to_coco_rows(image_id: int, objects: GroundTruth | Detections) -> list[dict[str, Any]]:
    return [
        {"image_id": image_id, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for (x1, y1, x2, y2), label in zip(objects.boxes.tolist(), objects.labels.tolist(), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    samples = [generate_boxes(rng) for _ in range(arguments.images)]
    ground_truths, detections = map(list, zip(*samples, strict=True))

    start_time = time.perf_counter()
    metrics = evaluate_coco(ground_truths, detections, _CLASS_COUNT).metrics
    coco_seconds = time.perf_counter() - start_time
    evaluate_voc(ground_truths, detections)
    total_seconds = time.perf_counter() - start_time
    reference_metrics, reference_seconds = run_pycocotools(ground_truths, detections, _CLASS_COUNT)

    print(f"pycocotools    {reference_seconds:.2f} s")
    print(f"ours           {coco_seconds:.2f} s, {reference_seconds / coco_seconds:.1f} times as fast")
    print(f"ours with VOC  {total_seconds:.2f} s, {reference_seconds / total_seconds:.1f} times as fast")
    actual_metrics = [metrics.get(name, -1) for name in COCO_METRIC_NAMES]  # pycocotools gives -1 for an undefined one
    max_difference = np.abs(reference_metrics - actual_metrics).max()
    print(f"AP {metrics['ap']:.4f}; the twelve metrics differ by {max_difference:.1e} at most")


if __name__ == "__main__":
    main()
