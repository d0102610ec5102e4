"""Greedy NMS for a whole batch in one Triton launch. torchvision's takes one image, and synchronizes for each."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor


def select_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor, min_score: float, iou_threshold: float, max_count: int
) -> Tensor:
    """(B, max_count) indices of the boxes that per-class NMS keeps, best first, padded with −1.

    `boxes` are (B, N, 4) corners, and `scores` and `labels` are (B, N). Each row is sorted by descending score.
    """
    batch_size, candidate_count = scores.shape
    kept_indices = labels.new_full((batch_size, max_count), -1)
    inputs = boxes.contiguous(), scores.contiguous(), labels.contiguous()
    limits = float(min_score), float(iou_threshold), candidate_count, max_count
    with torch.cuda.device(boxes.get_device()):
        _select_boxes[(batch_size,)](
            *inputs, kept_indices, *limits, BLOCK=triton.next_power_of_2(candidate_count), num_warps=16
        )
    return kept_indices


@triton.jit(do_not_specialize=["candidate_count"])
def _select_boxes(
    boxes: tensor, scores: tensor, labels: tensor, kept_indices: tensor, min_score: tensor, iou_threshold: tensor,
    candidate_count: tensor, max_count: tensor, BLOCK: constexpr,
) -> None:  # fmt: skip
    """One program for each image. It keeps the best remaining box, removes those that overlap it, and repeats."""
    first_row = tl.program_id(0) * candidate_count
    indices = tl.arange(0, BLOCK)
    rows, mask = first_row + indices, indices < candidate_count
    x1, y1 = tl.load(boxes + 4 * rows, mask, 0.0), tl.load(boxes + 4 * rows + 1, mask, 0.0)
    x2, y2 = tl.load(boxes + 4 * rows + 2, mask, 0.0), tl.load(boxes + 4 * rows + 3, mask, 0.0)
    areas, row_labels = (x2 - x1) * (y2 - y1), tl.load(labels + rows, mask, -1).to(tl.int32)
    remaining = tl.where(mask & (tl.load(scores + rows, mask, 0.0) >= min_score), indices, BLOCK)
    best_index, kept_count = tl.min(remaining), 0
    while (best_index < BLOCK) & (kept_count < max_count):
        tl.store(kept_indices + tl.program_id(0) * max_count + kept_count, best_index)
        best_box = boxes + 4 * (first_row + best_index)
        best_x1, best_y1 = tl.load(best_box), tl.load(best_box + 1)
        best_x2, best_y2 = tl.load(best_box + 2), tl.load(best_box + 3)
        width = tl.maximum(tl.minimum(x2, best_x2) - tl.maximum(x1, best_x1), 0.0)
        height = tl.maximum(tl.minimum(y2, best_y2) - tl.maximum(y1, best_y1), 0.0)
        union = areas + (best_x2 - best_x1) * (best_y2 - best_y1) - width * height
        is_same_class = row_labels == tl.load(labels + first_row + best_index).to(tl.int32)
        is_removed = (indices == best_index) | (is_same_class & (width * height > iou_threshold * union))
        remaining = tl.where(is_removed, BLOCK, remaining)
        best_index = tl.min(remaining)
        kept_count += 1
