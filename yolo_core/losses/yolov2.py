"""The loss of YOLOv2."""

import torch
from torch import Tensor

from yolo_core.losses.base import half_squared_error
from yolo_core.losses.matching import AnchorBasedLoss
from yolo_core.losses.targets import Targets

ANCHOR_PRIOR_IMAGE_COUNT = 12_800
"""For this many training images, unmatched predictions are regressed to their anchor boxes."""
ANCHOR_PRIOR_WEIGHT = 0.01


class YoloV2Loss(AnchorBasedLoss):
    """Has the gradient of darknet's `[region]` layer."""

    def forward(self, outputs: list[Tensor], targets: Targets, images_seen: Tensor) -> Tensor:
        match = self.match_predictions(outputs, targets)
        center_loss = half_squared_error(match.logits[..., :2].sigmoid() - match.gt_center_offsets)
        size_loss = half_squared_error(match.log_size_error)
        unmatched_weight = ANCHOR_PRIOR_WEIGHT * (images_seen < ANCHOR_PRIOR_IMAGE_COUNT)
        box_weights = torch.where(match.positive_mask, match.small_box_weight, unmatched_weight)
        objectness = match.logits[..., 4].sigmoid()
        return self.weight_terms(
            box_loss=(center_loss + size_loss).sum(-1) * box_weights,
            object_loss=half_squared_error(objectness - match.iou) * match.positive_mask,
            no_object_loss=half_squared_error(objectness) * match.negative_mask,
            class_loss=self.compute_class_loss(match) * match.positive_mask,
        )
