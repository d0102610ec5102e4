"""Generate a dataset whose difficulties differ from BCCD's, so that the defaults do not overfit one dataset.

It has 20 classes with skewed frequencies; rotated, stretched and occluded objects from 3% to 60% of the image size;
unlabeled clutter; and aspect ratios from 1:2 to 2:1. A class is an outline with a pattern. Color is uninformative.

python -m benchmarks.clutter OUTPUT_DIRECTORY
"""

import itertools
import sys
from pathlib import Path

import cv2
import numpy as np

from yolo_core.datasets.synthetic import write_voc_dataset
from yolo_core.images import resize_image
from yolo_core.structures import GroundTruth

_VERTEX_RADII = {
    "disc": [1] * 24,
    "triangle": [1] * 3,
    "square": [1] * 4,
    "star": [1, 0.45] * 5,
    "cross": [1, 0.3] * 4,
}
"""For each outline, the relative distance from the center to each of its equally spaced vertices."""
_PATTERNS_AND_OUTLINES = list(itertools.product(("plain", "striped", "dotted", "cored"), _VERTEX_RADII))
CLASSES = [f"{pattern}-{outline}" for pattern, outline in _PATTERNS_AND_OUTLINES]
_CLASS_WEIGHTS = 1 / np.arange(2, len(CLASSES) + 2)
_MIN_VISIBLE_FRACTION = 0.4


def generate_sample(seed: int, size: int) -> tuple[np.ndarray, GroundTruth]:
    """Return an (H, W, 3) uint8 image whose longer side is `size`, and the boxes of its visible objects."""
    rng = np.random.default_rng(seed)
    image = _generate_background(size, rng)

    labels = rng.choice(len(CLASSES), 1 + rng.poisson(5), p=_CLASS_WEIGHTS / _CLASS_WEIGHTS.sum())
    log_radii = rng.uniform(np.log(0.015), np.log(0.3), len(labels))
    radii = np.sort(size * np.exp(log_radii))[::-1]  # small objects are drawn over large ones
    instance_map = np.full(image.shape[:2], -1)
    boxes, areas = [], []
    for object_index, (label, radius) in enumerate(zip(labels, radii, strict=True)):
        mask = _draw_object(image, *_PATTERNS_AND_OUTLINES[label], radius, rng)
        instance_map[mask] = object_index
        x, y, box_width, box_height = cv2.boundingRect(mask.astype(np.uint8))
        boxes.append((x, y, x + box_width, y + box_height))
        areas.append(mask.sum())

    visible_areas = np.bincount(instance_map[instance_map >= 0], minlength=len(labels))
    is_visible = visible_areas > _MIN_VISIBLE_FRACTION * np.array(areas)
    noisy_image = image * rng.uniform(0.6, 1.1) + rng.normal(0, 5, image.shape)
    return noisy_image.clip(0, 255).astype(np.uint8), GroundTruth.from_boxes(boxes, labels).select_rows(is_visible)


def _generate_background(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return upsampled color noise, crossed by random polylines."""
    width, height = rng.permutation([size, round(size * rng.uniform(0.5, 1))]).tolist()
    noise_height, noise_width = rng.integers(2, 12, 2)
    image = resize_image(rng.integers(0, 256, (noise_height, noise_width, 3), np.uint8), width, height)
    for _ in range(rng.integers(5, 25)):
        points = rng.integers(size, size=2) + rng.normal(0, size / 12, (4, 2)).cumsum(0)
        color, thickness = rng.integers(256, size=3).tolist(), rng.integers(1, 6)
        cv2.polylines(image, [points.astype(int)], False, color, thickness)
    return image


def _draw_object(image: np.ndarray, pattern: str, outline: str, radius: float, rng: np.random.Generator) -> np.ndarray:
    """Draw one object on `image` in place, and return its (H, W) bool mask."""
    height, width = image.shape[:2]
    center = rng.uniform(0.05, 0.95, 2) * (width, height)
    rotation = rng.uniform(0, 2 * np.pi)
    semi_axes = radius * np.exp(rng.uniform(-0.4, 0.4) * np.array([1, -1]))
    vertex_radii = _VERTEX_RADII[outline]
    angles = rotation + np.linspace(0, 2 * np.pi, len(vertex_radii), endpoint=False)
    vertices = center + semi_axes * np.c_[np.cos(angles), np.sin(angles)] * np.c_[vertex_radii]
    mask = cv2.fillPoly(np.zeros((height, width), np.uint8), [vertices.round().astype(int)], 1) > 0

    x, y = ((np.argwhere(mask)[:, ::-1] - center) / semi_axes).T  # of each pixel, in the object's unit circle
    is_pattern_pixel = {
        "plain": np.zeros(len(x), bool),
        "striped": np.sin(10 * (x * np.cos(rotation) + y * np.sin(rotation))) > 0,
        "dotted": np.cos(10 * x) + np.cos(10 * y) > 1,
        "cored": np.hypot(x, y) < 0.3,
    }[pattern]
    color = rng.integers(256, size=3)
    image[mask] = np.where(is_pattern_pixel[:, None], (color + 128) % 256, color)
    return mask


if __name__ == "__main__":
    write_voc_dataset(
        Path(sys.argv[1]),
        train_count=400,
        val_count=200,
        image_size=480,
        sample_generator=generate_sample,
        classes=CLASSES,
    )
