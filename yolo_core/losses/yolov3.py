"""The losses of YOLOv3, one for each recipe."""

import torch
from torch import Tensor
from torch.nn import functional as F

from yolo_core import box_ops
from yolo_core.losses.base import binary_cross_entropy, half_squared_error
from yolo_core.losses.matching import AnchorBasedLoss, MatchResult
from yolo_core.losses.targets import Targets

MODERN_BOX_WEIGHT = 10.0
"""Balances the CIoU loss, which is at most about 1, with the cross-entropies."""
MODERN_LOSS_SCALE = 1 / 64
"""Scales the gradient so that SGD works with a learning rate of 0.01."""


class YoloV3Loss(AnchorBasedLoss):
    """Cross-entropy for objectness and classes. Subclasses define the box loss."""

    def forward(self, outputs: list[Tensor], targets: Targets, images_seen: Tensor) -> Tensor:
        match = self.match_predictions(outputs, targets)
        objectness_logits = match.logits[..., 4]
        objectness_targets = self.compute_objectness_targets(match)
        return self.weight_terms(
            box_loss=self.compute_box_loss(match) * match.positive_mask,
            object_loss=binary_cross_entropy(objectness_logits, objectness_targets) * match.positive_mask,
            no_object_loss=F.softplus(objectness_logits) * match.negative_mask,  # cross-entropy with a target of 0
            class_loss=self.compute_class_loss(match) * match.positive_mask,
        )

    def compute_box_loss(self, match: MatchResult) -> Tensor:
        """Return the (B, N) box loss, before masking."""
        raise NotImplementedError

    def compute_objectness_targets(self, match: MatchResult) -> Tensor:
        """Return the (B, N) objectness targets of positive predictions."""
        return match.iou


class ModernLoss(YoloV3Loss):
    """CIoU box loss."""

    def forward(self, outputs: list[Tensor], targets: Targets, images_seen: Tensor) -> Tensor:
        return super().forward(outputs, targets, images_seen) * MODERN_LOSS_SCALE

    def compute_box_loss(self, match: MatchResult) -> Tensor:
        return MODERN_BOX_WEIGHT * (1 - box_ops.complete_iou(match.predicted_boxes, match.gt_boxes))


class DarknetLoss(YoloV3Loss):
    """Has the gradient of darknet's `[yolo]` layer."""

    def compute_box_loss(self, match: MatchResult) -> Tensor:
        center_loss = binary_cross_entropy(match.logits[..., :2], match.gt_center_offsets)
        size_loss = half_squared_error(match.log_size_error)
        return (center_loss + size_loss).sum(-1) * match.small_box_weight

    def compute_objectness_targets(self, match: MatchResult) -> Tensor:
        return torch.ones_like(match.logits[..., 4])


class PerScaleLoss(YoloV3Loss):
    """Measures the size error in cells of each level."""

    def compute_box_loss(self, match: MatchResult) -> Tensor:
        center_loss = binary_cross_entropy(match.logits[..., :2], match.gt_center_offsets)
        size_error = box_ops.box_size(match.predicted_boxes) - box_ops.box_size(match.gt_boxes)
        size_loss = half_squared_error(size_error / match.grid.strides)
        return (center_loss + size_loss).sum(-1)
