"""The ground truth and the detections of one image, as NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from yolo_core.numpy_box_ops import box_area


@dataclass(frozen=True)
class GroundTruth:
    """The annotated boxes of one image. The field names are column names in a prepared dataset's index."""

    boxes: np.ndarray
    """(n, 4) float32: x1, y1, x2, y2, in pixels of the oriented original image unless a caller has transformed them."""
    labels: np.ndarray
    """(n,) integer class indices."""
    crowd: np.ndarray
    """(n,) bool: a region of many objects, in which predictions are neither positives nor negatives."""
    difficult: np.ndarray
    """(n,) bool: ignored in evaluation."""
    areas: np.ndarray
    """(n,) float32: the area that determines the COCO size class. The mask's area if known, else the box's."""

    @classmethod
    def from_boxes(cls, boxes: ArrayLike, labels: ArrayLike) -> Self:
        """Create ground truth in which no box is a crowd or difficult."""
        box_array = np.asarray(boxes, np.float32).reshape(-1, 4)
        false_mask = np.zeros(len(box_array), bool)
        return cls(box_array, np.asarray(labels, np.int64), false_mask, false_mask, box_area(box_array))

    @classmethod
    def concatenate(cls, ground_truths: Sequence["GroundTruth"]) -> Self:
        columns = zip(*(vars(ground_truth).values() for ground_truth in ground_truths), strict=True)
        return cls(*(np.concatenate(column) for column in columns))

    def select_rows(self, rows: np.ndarray | slice) -> "GroundTruth":
        """Return the boxes that a mask, an index array or a slice selects."""
        return GroundTruth(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class Detections:
    """A model's detections in one image, by descending score."""

    boxes: np.ndarray
    """(n, 4) float32: x1, y1, x2, y2 in pixels of the oriented original image."""
    labels: np.ndarray
    """(n,) integer class indices."""
    scores: np.ndarray
    """(n,) float32, from 0 to 1."""

    def filter_by_score(self, min_score: float) -> "Detections":
        keep_mask = self.scores >= min_score
        return Detections(self.boxes[keep_mask], self.labels[keep_mask], self.scores[keep_mask])
