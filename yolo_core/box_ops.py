"""Box geometry on tensors. Boxes are (..., 4) x1, y1, x2, y2, and leading dimensions broadcast.

`torchvision.ops` is not used because its IoU losses index by mask, which synchronizes with the GPU.
"""

import math

import torch
from torch import Tensor

_EPSILON = 1e-9


def cxcywh_to_xyxy(centers: Tensor, sizes: Tensor) -> Tensor:
    """Return the boxes with the given (..., 2) centers and (..., 2) widths and heights."""
    return torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1)


def box_center(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_size(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def box_area(boxes: Tensor) -> Tensor:
    width, height = box_size(boxes).unbind(-1)
    return width * height


def box_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    # One axis at a time: a last dimension of size 2 prevents vectorization of large broadcasts.
    width = torch.minimum(boxes1[..., 2], boxes2[..., 2]) - torch.maximum(boxes1[..., 0], boxes2[..., 0])
    height = torch.minimum(boxes1[..., 3], boxes2[..., 3]) - torch.maximum(boxes1[..., 1], boxes2[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the elementwise IoU. For a pairwise matrix, insert dimensions that broadcast."""
    intersection = box_intersection(boxes1, boxes2)
    union = box_area(boxes1) + box_area(boxes2) - intersection
    return intersection / (union + _EPSILON)


def shape_iou(sizes1: Tensor, sizes2: Tensor) -> Tensor:
    """Return the IoU of (..., 2) widths and heights, as boxes with the same center."""
    boxes1 = cxcywh_to_xyxy(torch.zeros_like(sizes1), sizes1)
    boxes2 = cxcywh_to_xyxy(torch.zeros_like(sizes2), sizes2)
    return box_iou(boxes1, boxes2)


def complete_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the IoU minus penalties for center distance and aspect-ratio difference (CIoU; Zheng et al., 2020)."""
    iou = box_iou(boxes1, boxes2)
    enclosing_size = torch.maximum(boxes1[..., 2:], boxes2[..., 2:]) - torch.minimum(boxes1[..., :2], boxes2[..., :2])
    squared_distance = (box_center(boxes1) - box_center(boxes2)).square().sum(-1)
    distance_penalty = squared_distance / (enclosing_size.square().sum(-1) + _EPSILON)
    angle_difference = _compute_aspect_angle(boxes1) - _compute_aspect_angle(boxes2)
    aspect_penalty = (2 / math.pi * angle_difference).square()
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + 1e-6)).detach()
    return iou - distance_penalty - aspect_penalty * aspect_weight


def _compute_aspect_angle(boxes: Tensor) -> Tensor:
    width, height = (box_size(boxes) + _EPSILON).unbind(-1)
    return torch.atan2(width, height)
