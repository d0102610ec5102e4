"""Augmentation of whole batches.

The host samples the parameters and transforms the boxes (`sample_augmentation`). The device then computes each output
pixel with one bilinear lookup and one color matrix (`apply_augmentation`), however many transforms were sampled.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from yolo_core.images import PADDING_VALUE
from yolo_core.numpy_box_ops import box_area
from yolo_core.settings import AugmentSettings
from yolo_core.structures import GroundTruth

MIN_VISIBLE_FRACTION = 0.2
"""A box is kept if more than this fraction of its area remains inside its tile."""
_TILE_COUNT = 4
_IS_AFTER_CENTER = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)  # for each tile, along x and y
_MIXUP_BETA = 32


class AugmentationParams(NamedTuple):
    """Each output image is four tiles around a mosaic center: top left, top right, bottom left, bottom right.

    An image without a mosaic has that center at its bottom right corner. All tensors are float32.
    """

    mosaic_center: Tensor
    """(B, 2) x and y, in output pixels."""
    source_indices: Tensor
    """(B, 4): the image of the batch that each tile shows."""
    scale: Tensor
    """(B, 4, 2): output = source × scale + offset. A horizontal flip is a negative scale."""
    offset: Tensor
    """(B, 4, 2)."""
    color_matrix: Tensor
    """(B, 3, 3): multiplies RGB row vectors."""
    mixup_weight: Tensor
    """(B,): the weight of the previous output image. It is empty if mixup is disabled."""


class _Tiles(NamedTuple):
    """The geometric part of `AugmentationParams`, with each tile's corners as (B, 4, 2) output pixels."""

    is_mosaic: np.ndarray
    mosaic_center: np.ndarray
    source_indices: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    top_left: np.ndarray
    bottom_right: np.ndarray


def sample_augmentation(
    ground_truths: Sequence[GroundTruth],
    content_boxes: np.ndarray,
    image_size: int,
    settings: AugmentSettings,
    rng: np.random.Generator,
) -> tuple[AugmentationParams, list[GroundTruth]]:
    """A batch's parameters, and the ground truth of its output images.

    `ground_truths` and the (B, 4) `content_boxes`, which bound each image within its padding, are in pixels of the
    square letterboxed images. The order of the draws from `rng` is part of a run's plan.
    """
    batch_size = len(ground_truths)
    tiles = _sample_tiles(content_boxes, image_size, settings, rng)
    has_mixup = rng.random(batch_size) < settings.mixup
    mixup_weight = np.where(has_mixup, rng.beta(_MIXUP_BETA, _MIXUP_BETA, batch_size), 0) * (batch_size > 1)
    color_matrix = _sample_color_matrices(batch_size, settings, rng)

    geometry = tiles.mosaic_center, tiles.source_indices, tiles.scale, tiles.offset
    arrays = *geometry, color_matrix, mixup_weight if settings.mixup else mixup_weight[:0]
    params = AugmentationParams(*(torch.from_numpy(array.astype(np.float32)) for array in arrays))
    return params, _transform_ground_truths(ground_truths, tiles, mixup_weight > 0, settings)


def _sample_tiles(
    content_boxes: np.ndarray, image_size: int, settings: AugmentSettings, rng: np.random.Generator
) -> _Tiles:
    batch_size = len(content_boxes)

    def sample_jitter(limit: float, *shape: int) -> np.ndarray:
        return rng.uniform(-limit, limit, (batch_size, *shape))

    is_mosaic = (rng.random(batch_size) < settings.mosaic)[:, None]
    mosaic_center = np.where(is_mosaic, np.round(image_size * (0.5 + sample_jitter(0.25, 2))), image_size)
    top_left = np.where(_IS_AFTER_CENTER, mosaic_center[:, None], 0)
    bottom_right = np.where(_IS_AFTER_CENTER, image_size, mosaic_center[:, None])
    source_indices = np.c_[np.arange(batch_size), rng.integers(batch_size, size=(batch_size, _TILE_COUNT - 1))]

    scale = np.repeat(1 + sample_jitter(settings.scale, _TILE_COUNT, 1), 2, axis=2)
    scale[..., 0] *= np.where(rng.random((batch_size, _TILE_COUNT)) < settings.flip, -1, 1)

    content_start, content_end = content_boxes[source_indices, :2], content_boxes[source_indices, 2:]
    excess_size = np.abs(scale) * (content_end - content_start) - (bottom_right - top_left)
    mosaic_shift = excess_size * sample_jitter(0.5, _TILE_COUNT, 2)  # a tile shows any part of its image
    single_image_shift = image_size * sample_jitter(settings.shift, 1, 2)
    shift = np.where(is_mosaic[..., None], mosaic_shift, single_image_shift)
    offset = (top_left + bottom_right) / 2 + shift - scale * (content_start + content_end) / 2
    return _Tiles(is_mosaic, mosaic_center, source_indices, scale, offset, top_left, bottom_right)


def _sample_color_matrices(batch_size: int, settings: AugmentSettings, rng: np.random.Generator) -> np.ndarray:
    """HSV jitter as a linear map: rotate colors about the gray axis, scale their distance from it, and scale all."""
    limits = settings.hue, settings.saturation, settings.brightness
    hue, saturation, brightness = (rng.uniform(-limit, limit, (batch_size, 1, 1)) for limit in limits)
    gray_projection = np.full((3, 3), 1 / 3)
    quarter_rotation = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]]) / np.sqrt(3)
    angle = 2 * np.pi * hue
    chroma_rotation = np.cos(angle) * (np.eye(3) - gray_projection) + np.sin(angle) * quarter_rotation
    return (1 + brightness) * (gray_projection + (1 + saturation) * chroma_rotation)


def _transform_ground_truths(
    ground_truths: Sequence[GroundTruth], tiles: _Tiles, has_mixup: np.ndarray, settings: AugmentSettings
) -> list[GroundTruth]:
    """Each output image's boxes. Those of all visible tiles are transformed at once."""
    visible_tile_indices = np.flatnonzero(tiles.is_mosaic | (np.arange(_TILE_COUNT) == 0))
    sources = [ground_truths[index] for index in tiles.source_indices.flat[visible_tile_indices]]
    tile_indices = visible_tile_indices.repeat([len(source.boxes) for source in sources])
    transformed, is_visible = _transform_boxes(GroundTruth.concatenate(sources), tiles, tile_indices)
    if not settings.train_on_difficult:
        transformed = dataclasses.replace(transformed, crowd=transformed.crowd | transformed.difficult)

    # Largest first: the later box wins a contested prediction, and a small box has fewer alternatives.
    box_indices = np.flatnonzero(is_visible)[np.argsort(-transformed.areas[is_visible], kind="stable")]
    box_image_indices = tile_indices[box_indices] // _TILE_COUNT
    image_indices = np.arange(len(ground_truths))[:, None]
    is_mixed_in = has_mixup[:, None] & (box_image_indices == np.roll(image_indices, 1))
    return [transformed.select_rows(box_indices[mask]) for mask in (box_image_indices == image_indices) | is_mixed_in]


def _transform_boxes(
    ground_truth: GroundTruth, tiles: _Tiles, tile_indices: np.ndarray
) -> tuple[GroundTruth, np.ndarray]:
    """Each box transformed and clipped by its tile, and a mask of those that remain visible enough."""
    tile_values = tiles.scale, tiles.offset, tiles.top_left, tiles.bottom_right
    scale, offset, top_left, bottom_right = (values.reshape(-1, 1, 2)[tile_indices] for values in tile_values)
    corners = np.sort(ground_truth.boxes.reshape(-1, 2, 2) * scale + offset, axis=1)
    clipped_boxes = corners.clip(top_left, bottom_right).astype(np.float32).reshape(-1, 4)
    clipped_areas = box_area(clipped_boxes)
    min_areas = np.where(ground_truth.crowd, 0, MIN_VISIBLE_FRACTION * box_area(corners.reshape(-1, 4)))
    return dataclasses.replace(ground_truth, boxes=clipped_boxes, areas=clipped_areas), clipped_areas > min_areas


def apply_augmentation(images: Tensor, params: AugmentationParams) -> Tensor:
    """From (B, S, S, 3) uint8 to (B, 3, S, S) float32 in 0..1, channels last."""
    batch_size, image_size = images.shape[:2]
    # The batch as one tall image, so that any tile can sample any source. grid_sample gives 0 outside it.
    stacked_images = images.float().sub_(PADDING_VALUE).view(1, -1, image_size, 3).permute(0, 3, 1, 2)
    grid = _build_sampling_grid(params, batch_size, image_size)
    warped = F.grid_sample(stacked_images.expand(batch_size, -1, -1, -1), grid, align_corners=False)
    pixel_rows = warped.add_(PADDING_VALUE).flatten(2).transpose(1, 2)
    pixel_rows = pixel_rows.bmm(params.color_matrix / 255).clamp_(0, 1)
    if len(params.mixup_weight):
        pixel_rows = pixel_rows.lerp(pixel_rows.roll(1, 0), params.mixup_weight[:, None, None])
    return pixel_rows.view(batch_size, image_size, image_size, 3).permute(0, 3, 1, 2)


def _build_sampling_grid(params: AugmentationParams, batch_size: int, image_size: int) -> Tensor:
    """(B, S, S, 2): each output pixel's position in the stacked images, in grid_sample's range of −1 to 1."""
    pixel_centers = torch.arange(image_size, device=params.scale.device) + 0.5
    x, y = ((pixel_centers - params.offset[..., None]) / params.scale[..., None]).unbind(2)  # each (B, 4, S)
    # The clamp keeps the interpolation from reaching into the next image.
    stacked_y = y.clamp(0.5, image_size - 0.5) + image_size * params.source_indices[..., None]
    y = torch.where((y >= 0) & (y <= image_size), stacked_y, -image_size)
    x, y = x * (2 / image_size) - 1, y * (2 / (batch_size * image_size)) - 1

    is_right, is_below = (pixel_centers >= params.mosaic_center[..., None]).unbind(1)  # each (B, S)
    x_above, x_below = (torch.where(is_right, x[:, tile + 1], x[:, tile])[:, None] for tile in (0, 2))
    y_left, y_right = (torch.where(is_below, y[:, tile + 2], y[:, tile])[:, :, None] for tile in (0, 1))
    grid_x = torch.where(is_below[:, :, None], x_below, x_above)
    grid_y = torch.where(is_right[:, None], y_right, y_left)
    return torch.stack([grid_x, grid_y], dim=-1)
