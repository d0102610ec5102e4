"""The part that anchor-based losses share: pairing each prediction with its target."""

from dataclasses import dataclass

from torch import Tensor

from yolo_core.box_ops import box_area, box_center, box_iou, box_size
from yolo_core.losses.assignment import get_assigner
from yolo_core.losses.base import DetectionLoss, binary_cross_entropy, one_hot
from yolo_core.losses.targets import Targets
from yolo_core.models.decoding import AnchorDecoder, AnchorGrid
from yolo_core.settings import LossSettings
from yolo_core.spec import ModelSpec


@dataclass(frozen=True)
class MatchResult:
    """The N predictions of each of B images, with their targets. Boxes are xyxy in input pixels."""

    grid: AnchorGrid
    logits: Tensor
    """(B, N, 5 + num_classes): x, y, w, h, objectness and the classes."""
    predicted_boxes: Tensor
    """(B, N, 4)."""
    gt_boxes: Tensor
    """(B, N, 4): the matched box of a positive prediction, and the anchor box of any other."""
    gt_labels: Tensor
    """(B, N) int64, meaningful only for positive predictions."""
    positive_mask: Tensor
    """(B, N) bool."""
    negative_mask: Tensor
    """(B, N) bool."""

    @property
    def gt_center_offsets(self) -> Tensor:
        """(B, N, 2): the target's center relative to the top left corner of the cell, in cells."""
        return box_center(self.gt_boxes) / self.grid.strides - self.grid.cells

    @property
    def log_size_error(self) -> Tensor:
        """(B, N, 2): the predicted minus the target log ratio of size to anchor size."""
        return self.logits[..., 2:4] - (box_size(self.gt_boxes) / self.grid.anchors).log()

    @property
    def small_box_weight(self) -> Tensor:
        """(B, N): from 1 for a target that covers the image to 2 for an empty one."""
        return 2 - box_area(self.gt_boxes) / self.grid.image_area

    @property
    def iou(self) -> Tensor:
        """(B, N): the IoU of each prediction with its target, without gradient."""
        return box_iou(self.predicted_boxes.detach(), self.gt_boxes)


class AnchorBasedLoss(DetectionLoss):
    """Decodes, assigns and computes the class loss as the spec's recipe defines."""

    def __init__(self, spec: ModelSpec, settings: LossSettings) -> None:
        super().__init__(settings)
        self.decoder = AnchorDecoder(spec)
        self.assigner = get_assigner(spec)

    def match_predictions(self, outputs: list[Tensor], targets: Targets) -> MatchResult:
        logits, grid = self.decoder.flatten_outputs(outputs)
        predicted_boxes = self.decoder.decode_boxes(logits, grid)
        ignore_threshold = self.settings.ignore_threshold
        matched_gt_indices, negative_mask = self.assigner(grid, targets, predicted_boxes, ignore_threshold)
        positive_mask = matched_gt_indices >= 0
        gt_boxes, gt_labels = targets.gather_matched(matched_gt_indices)
        gt_boxes = gt_boxes.where(positive_mask[..., None], grid.anchor_boxes)
        return MatchResult(grid, logits, predicted_boxes, gt_boxes, gt_labels, positive_mask, negative_mask)

    def compute_class_loss(self, match: MatchResult) -> Tensor:
        """Return the (B, N) cross-entropy, before masking."""
        class_logits = match.logits[..., 5:]
        if self.decoder.uses_softmax:
            return -class_logits.log_softmax(-1).gather(2, match.gt_labels[..., None])[..., 0]
        return binary_cross_entropy(class_logits, one_hot(match.gt_labels, class_logits.shape[-1])).sum(-1)
