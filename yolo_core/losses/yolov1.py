"""The target assignment and loss of YOLOv1. Shapes use B images and a grid of S × S cells."""

import torch
from torch import Tensor

from yolo_core.box_ops import box_center, box_iou, box_size
from yolo_core.losses.assignment import CROWDS_ONLY_THRESHOLD, compute_ignore_mask, resolve_assignments
from yolo_core.losses.base import DetectionLoss, half_squared_error, one_hot
from yolo_core.losses.targets import Targets
from yolo_core.models.decoding import CellDecoder
from yolo_core.settings import LossSettings
from yolo_core.spec import ModelSpec


class YoloV1Loss(DetectionLoss):
    def __init__(self, spec: ModelSpec, settings: LossSettings) -> None:
        super().__init__(settings)
        self.decoder = CellDecoder(spec)

    def forward(self, outputs: list[Tensor], targets: Targets, images_seen: Tensor) -> Tensor:
        grid_size, image_size = outputs[0].shape[1], self.decoder.image_size
        box_values, class_values, cells = self.decoder.split_outputs(outputs)
        predicted_boxes = self.decoder.decode_boxes(box_values, cells).detach()  # (B, S², 2, 4)
        gt_boxes, gt_labels, occupied_mask = _assign_to_cells(targets, grid_size, image_size)

        ious = box_iou(predicted_boxes, gt_boxes)
        positive_mask = _mask_best_box(predicted_boxes, gt_boxes, ious) & occupied_mask[..., None]
        crowd_mask = compute_ignore_mask(predicted_boxes.flatten(1, 2), targets, CROWDS_ONLY_THRESHOLD)
        negative_mask = ~positive_mask & ~crowd_mask.view_as(positive_mask)

        center_targets = box_center(gt_boxes) * grid_size / image_size - cells
        size_targets = (box_size(gt_boxes) / image_size).sqrt()
        box_targets = torch.cat([center_targets, size_targets], dim=-1)
        class_targets = one_hot(gt_labels, class_values.shape[-1])
        return self.weight_terms(
            box_loss=half_squared_error(box_values[..., :4] - box_targets).sum(-1) * positive_mask,
            object_loss=half_squared_error(box_values[..., 4] - ious) * positive_mask,
            no_object_loss=half_squared_error(box_values[..., 4]) * negative_mask,
            class_loss=half_squared_error(class_values - class_targets).sum(-1) * occupied_mask,
        )


def _assign_to_cells(targets: Targets, grid_size: int, image_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give each cell the first box whose center it contains.

    Returns the (B, S², 1, 4) boxes, the (B, S²) labels and the (B, S²) mask of cells that have a box.
    """
    reversed_targets = Targets(*(tensor.flip(1) for tensor in targets))  # resolve_assignments prefers the last box
    centers = box_center(reversed_targets.boxes) * grid_size / image_size
    columns, rows = centers.long().clamp(0, grid_size - 1).unbind(-1)
    candidates = [(rows * grid_size + columns, reversed_targets.valid_mask)]
    matched_gt_indices = resolve_assignments(candidates, grid_size * grid_size)
    gt_boxes, gt_labels = reversed_targets.gather_matched(matched_gt_indices)
    return gt_boxes[:, :, None], gt_labels, matched_gt_indices >= 0


def _mask_best_box(predicted_boxes: Tensor, gt_boxes: Tensor, ious: Tensor) -> Tensor:
    """Return the (B, S², 2) mask of each cell's box with the higher IoU, or the nearer box if both IoUs are 0."""
    differences = predicted_boxes - gt_boxes
    squared_distances = (box_center(differences).square() + box_size(differences).square()).sum(-1)
    similarities = torch.where(ious.amax(-1, keepdim=True) > 0, ious, -squared_distances)
    is_second_better = similarities[..., 1] > similarities[..., 0]
    return torch.stack([~is_second_better, is_second_better], dim=-1)
