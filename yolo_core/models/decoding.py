"""Decoders, which convert network outputs to boxes and scores for both the losses and inference.

A *prediction* is the output for one anchor in one grid cell. The N predictions of an image are ordered by level
(finest first), row, column and anchor. Boxes are xyxy in input pixels.
"""

import pkgutil
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yolo_core.box_ops import cxcywh_to_xyxy
from yolo_core.spec import ModelSpec

_MAX_LOG_SIZE = 10.0  # keeps exp() finite after a large optimizer step


@dataclass(frozen=True)
class FeatureLevel:
    stride: int
    row_count: int
    column_count: int
    anchors: Tensor
    """(num_anchors, 2) width and height in pixels."""
    prediction_offset: int
    """The index of the level's first prediction."""


@dataclass(frozen=True)
class AnchorGrid:
    """The cell, stride and anchor of each prediction, for one input size."""

    levels: list[FeatureLevel]
    cells: Tensor
    """(N, 2) column and row."""
    strides: Tensor
    """(N, 1)."""
    anchors: Tensor
    """(N, 2) width and height in pixels."""

    @property
    def image_area(self) -> int:
        level = self.levels[0]
        return level.row_count * level.column_count * level.stride**2

    @property
    def anchor_boxes(self) -> Tensor:
        """(N, 4): each anchor, centered in its cell."""
        return cxcywh_to_xyxy((self.cells + 0.5) * self.strides, self.anchors)


def _build_cell_coordinates(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return the (row_count, column_count, 2) float32 column and row of each cell."""
    rows = torch.arange(row_count, device=device, dtype=torch.float32)
    columns = torch.arange(column_count, device=device, dtype=torch.float32)
    shape = row_count, column_count
    return torch.stack([columns.expand(shape), rows[:, None].expand(shape)], dim=-1)


class Decoder(nn.Module):
    """`build_decoder` constructs each subclass with the argument `spec`."""

    def forward(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (B, N, 4) boxes and (B, N, num_classes) scores, in float32."""
        raise NotImplementedError


class AnchorDecoder(Decoder):
    """The decoder of YOLOv2 and v3."""

    anchors: Tensor
    """(num_levels, num_anchors, 2) width and height in pixels."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        anchors = torch.tensor(spec.anchors, dtype=torch.float32).view(-1, spec.architecture.anchors_per_level, 2)
        self.register_buffer("anchors", anchors, persistent=False)
        self.strides = spec.architecture.strides
        self.uses_bounded_decoding = spec.training_recipe.uses_bounded_decoding
        self.uses_softmax = spec.training_recipe.uses_softmax

    def forward(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits, grid = self.flatten_outputs(outputs)
        class_logits = logits[..., 5:]
        class_probabilities = class_logits.softmax(-1) if self.uses_softmax else class_logits.sigmoid()
        return self.decode_boxes(logits, grid), logits[..., 4:5].sigmoid() * class_probabilities

    def flatten_outputs(self, outputs: list[Tensor]) -> tuple[Tensor, AnchorGrid]:
        """Return the (B, N, 5 + num_classes) float32 logits of all levels, and their grid."""
        value_count = outputs[0].shape[1] // self.anchors.shape[1]
        level_logits = [output.permute(0, 2, 3, 1).reshape(output.shape[0], -1, value_count) for output in outputs]
        logits = torch.cat(level_logits, dim=1).float()
        return logits, self.build_grid([(output.shape[2], output.shape[3]) for output in outputs])

    def build_grid(self, level_shapes: list[tuple[int, int]]) -> AnchorGrid:
        """Return the grid for outputs with the given (row_count, column_count), finest level first."""
        levels, cells, strides, anchors = [], [], [], []
        prediction_offset = 0
        for index, (row_count, column_count) in enumerate(level_shapes):
            level = FeatureLevel(self.strides[index], row_count, column_count, self.anchors[index], prediction_offset)
            shape = (row_count, column_count, len(level.anchors), 2)
            cell_coordinates = _build_cell_coordinates(row_count, column_count, self.anchors.device)
            level_cells = cell_coordinates[:, :, None].expand(shape).reshape(-1, 2)
            levels.append(level)
            cells.append(level_cells)
            strides.append(torch.full_like(level_cells[:, :1], level.stride))
            anchors.append(level.anchors.expand(shape).reshape(-1, 2))
            prediction_offset += row_count * column_count * len(level.anchors)
        return AnchorGrid(levels, torch.cat(cells), torch.cat(strides), torch.cat(anchors))

    def decode_boxes(self, logits: Tensor, grid: AnchorGrid) -> Tensor:
        """Return the (B, N, 4) boxes of (B, N, 4 or more) logits."""
        if self.uses_bounded_decoding:
            center_offsets = 2 * logits[..., :2].sigmoid() - 0.5  # up to half a cell outside the cell
            size_ratios = (2 * logits[..., 2:4].sigmoid()).square()  # up to 4 times the anchor
        else:
            center_offsets = logits[..., :2].sigmoid()
            size_ratios = logits[..., 2:4].clamp(max=_MAX_LOG_SIZE).exp()
        return cxcywh_to_xyxy((grid.cells + center_offsets) * grid.strides, size_ratios * grid.anchors)


class CellDecoder(Decoder):
    """The decoder of YOLOv1, which predicts two boxes and one set of class scores in each of S × S cells."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.image_size = spec.image_size

    def forward(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        box_values, class_values, cells = self.split_outputs(outputs)
        scores = box_values[..., 4:].clamp(0, 1) * class_values[:, :, None].clamp(0, 1)
        return self.decode_boxes(box_values, cells).flatten(1, 2), scores.flatten(1, 2)

    def split_outputs(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return (B, S², 2, 5) box values, (B, S², num_classes) class values and (S², 1, 2) cell coordinates."""
        grid_size = outputs[0].shape[1]
        values = outputs[0].float().flatten(1, 2)
        cells = _build_cell_coordinates(grid_size, grid_size, values.device).view(-1, 1, 2)
        return values[..., :10].unflatten(-1, (2, 5)), values[..., 10:], cells

    def decode_boxes(self, box_values: Tensor, cells: Tensor) -> Tensor:
        """Return the (B, S², 2, 4) boxes."""
        grid_size = round(len(cells) ** 0.5)
        centers = (cells + box_values[..., :2]) / grid_size
        sizes = box_values[..., 2:4].square()
        return cxcywh_to_xyxy(centers, sizes) * self.image_size


def build_decoder(spec: ModelSpec) -> Decoder:
    if spec.architecture.decoder is None:
        raise ValueError(f"{spec.arch} does not predict boxes, so it has no decoder")
    decoder_class = pkgutil.resolve_name(spec.architecture.decoder)
    return decoder_class(spec)
