"""Per-class non-maximum suppression (NMS) and box voting, on the device that ran the network."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from yolo_core import devices
from yolo_core.box_ops import box_iou
from yolo_core.spec import ModelSpec

MAX_DETECTIONS = 300
_MAX_CANDIDATES = 3000
_MIN_VOTE_FRACTION = 0.1  # of the kept box's score


class _Candidates(NamedTuple):
    """Pairs of a box and a class, by descending score."""

    boxes: Tensor
    """(B, N, 4)."""
    scores: Tensor
    """(B, N)."""
    labels: Tensor
    """(B, N)."""

    def select_by_index(self, indices: Tensor) -> "_Candidates":
        boxes = self.boxes.take_along_dim(indices[..., None], dim=1)
        return _Candidates(boxes, self.scores.gather(1, indices), self.labels.gather(1, indices))


def run_nms(boxes: Tensor, scores: Tensor, spec: ModelSpec, min_score: float) -> list[Tensor]:
    """From (B, N, 4) corners and (B, N, classes) scores, each image's (n, 6) rows of x1, y1, x2, y2, score and label.

    The rows are on the host, best first. A GPU that runs Triton synchronizes once for the batch.
    """
    if devices.supports_triton(boxes.device):
        rows = _suppress_batch(boxes, scores, spec, min_score).cpu()
        return [image_rows[image_rows[:, 5] >= 0] for image_rows in rows]
    return [
        _suppress_image(*image, spec, min_score).cpu() for image in zip(boxes[:, None], scores[:, None], strict=True)
    ]


def _suppress_batch(boxes: Tensor, scores: Tensor, spec: ModelSpec, min_score: float) -> Tensor:
    """(B, MAX_DETECTIONS, 6), padded with rows whose label is −1. No shape depends on a value on the device."""
    from yolo_core.nms_kernel import select_boxes  # Triton exists only on Linux

    candidates = _select_candidates(boxes, scores, min(scores[0].numel(), _MAX_CANDIDATES))
    kept_indices = select_boxes(*candidates, min_score, spec.nms_iou, MAX_DETECTIONS)
    rows = _build_rows(candidates, kept_indices.clamp(min=0), spec)
    return rows.masked_fill_(kept_indices[..., None] < 0, -1)


def _suppress_image(boxes: Tensor, scores: Tensor, spec: ModelSpec, min_score: float) -> Tensor:
    """(n, 6) for a batch of one image. Only the candidates that can affect the result are processed."""
    min_voter_score = min_score * (_MIN_VOTE_FRACTION if spec.box_voting else 1)  # so no box depends on `min_score`
    candidates = _select_candidates(boxes, scores, min(int((scores >= min_voter_score).sum()), _MAX_CANDIDATES))
    confident_count = int((candidates.scores >= min_score).sum())
    kept_indices = batched_nms(*(tensor[0, :confident_count] for tensor in candidates), spec.nms_iou)
    return _build_rows(candidates, kept_indices[None, :MAX_DETECTIONS], spec)[0]


def _select_candidates(boxes: Tensor, scores: Tensor, count: int) -> _Candidates:
    num_classes = scores.shape[2]
    top_scores, flat_indices = scores.flatten(1).topk(count)
    top_boxes = boxes.take_along_dim(flat_indices[..., None] // num_classes, dim=1)
    return _Candidates(top_boxes, top_scores, flat_indices % num_classes)


def _build_rows(candidates: _Candidates, kept_indices: Tensor, spec: ModelSpec) -> Tensor:
    kept = candidates.select_by_index(kept_indices)
    boxes = _apply_box_voting(kept, candidates, spec.nms_iou) if spec.box_voting else kept.boxes
    return torch.cat([boxes, kept.scores[..., None], kept.labels[..., None].to(boxes.dtype)], dim=2)


def _apply_box_voting(kept: _Candidates, voters: _Candidates, nms_iou: float) -> Tensor:
    """Each kept box as a weighted mean of those that it suppresses, whose errors partly cancel.

    A weight falls to 0 at both of its thresholds, so rounding cannot make a box jump.
    """
    voter_boxes = voters.boxes.mT.contiguous().mT  # each coordinate is contiguous, which vectorizes
    iou_margins = box_iou(kept.boxes[:, :, None], voter_boxes[:, None]).sub_(nms_iou).relu_()
    score_margins = (voters.scores[:, None] - _MIN_VOTE_FRACTION * kept.scores[..., None]).relu_()
    weights = score_margins.mul_(iou_margins).mul_(voters.labels[:, None] == kept.labels[..., None])
    return weights @ voters.boxes / weights.sum(2, keepdim=True)
