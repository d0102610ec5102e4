"""The ground truth of a batch as padded tensors, so that no shape in the loss depends on a device value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolo_core.structures import GroundTruth


class Targets(NamedTuple):
    """The boxes of B images, each zero-padded to M boxes."""

    boxes: Tensor
    """(B, M, 4) float32 xyxy in input pixels."""
    labels: Tensor
    """(B, M) int64."""
    valid_mask: Tensor
    """(B, M) bool: the box is an object to detect, so it is neither padding nor a crowd."""
    crowd_mask: Tensor
    """(B, M) bool."""

    @classmethod
    def from_ground_truths(cls, ground_truths: Sequence[GroundTruth], *, coarse: bool = False) -> "Targets":
        """Pad to the smallest M of 2, 4, 8, ... that holds the boxes of each image.

        With `coarse`, M is one of 32, 128, 512, ..., because each value of M needs its own CUDA graph.
        """
        max_box_count = max(len(ground_truth.boxes) for ground_truth in ground_truths)
        capacity, growth_factor = (32, 4) if coarse else (2, 2)
        while capacity < max_box_count:
            capacity *= growth_factor

        shape = len(ground_truths), capacity
        boxes = np.zeros((*shape, 4), np.float32)
        labels = np.zeros(shape, np.int64)
        valid_mask = np.zeros(shape, bool)
        crowd_mask = np.zeros(shape, bool)
        for image_index, ground_truth in enumerate(ground_truths):
            box_count = len(ground_truth.boxes)
            boxes[image_index, :box_count] = ground_truth.boxes
            labels[image_index, :box_count] = ground_truth.labels
            valid_mask[image_index, :box_count] = ~ground_truth.crowd
            crowd_mask[image_index, :box_count] = ground_truth.crowd
        return cls(*map(torch.from_numpy, (boxes, labels, valid_mask, crowd_mask)))

    def gather_matched(self, matched_gt_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, N, 4) boxes and (B, N) labels at (B, N) indices. An index of −1 selects the first box."""
        indices = matched_gt_indices.clamp(min=0)
        return self.boxes.gather(1, indices[..., None].expand(-1, -1, 4)), self.labels.gather(1, indices)
