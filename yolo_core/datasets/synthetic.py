"""A generated dataset of colored shapes, for a first run, tests and benchmarks."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from yolo_core.images import encode_image, resize_image
from yolo_core.structures import GroundTruth

CLASSES = ("disc", "square", "triangle")


def generate_sample(seed: int, size: int) -> tuple[np.ndarray, GroundTruth]:
    """Generate one to four shapes, each in its own quadrant, on a smooth random background.

    The image is (height, width, 3) uint8, and its longer side is `size`.
    """
    rng = np.random.default_rng(seed)
    shorter_side = round(size * rng.uniform(0.75, 1))
    width, height = rng.permutation([size, shorter_side]).tolist()
    image = resize_image(rng.integers(0, 110, (5, 5, 3), np.uint8), width, height)

    quadrant_width, quadrant_height = width // 2, height // 2
    quadrants = rng.permutation(4)
    shape_count = rng.integers(1, 5)
    boxes, labels = [], []
    for quadrant in quadrants[:shape_count]:
        row, column = divmod(quadrant, 2)
        side = round(shorter_side * rng.uniform(0.2, 0.45))
        x = int(column * quadrant_width + rng.integers(quadrant_width - side))
        y = int(row * quadrant_height + rng.integers(quadrant_height - side))
        label = int(rng.integers(len(CLASSES)))
        color = rng.integers(130, 256, 3).tolist()
        _draw_shape(image, CLASSES[label], x, y, side, color)
        boxes.append((x, y, x + side, y + side))
        labels.append(label)
    return image, GroundTruth.from_boxes(boxes, labels)


def _draw_shape(image: np.ndarray, class_name: str, x: int, y: int, side: int, color: list[int]) -> None:
    extent = side - 1  # OpenCV's coordinates are inclusive
    if class_name == "disc":
        center = (x + extent / 2, y + extent / 2)
        cv2.ellipse(image, (center, (extent, extent), 0), color, cv2.FILLED)
    elif class_name == "square":
        cv2.rectangle(image, (x, y), (x + extent, y + extent), color, cv2.FILLED)
    else:
        vertices = np.array([(x + extent // 2, y), (x, y + extent), (x + extent, y + extent)])
        cv2.fillPoly(image, [vertices], color)


def write_voc_dataset(
    output_directory: Path,
    train_count: int = 320,
    val_count: int = 64,
    image_size: int = 160,
    sample_generator: Callable[[int, int], tuple[np.ndarray, GroundTruth]] = generate_sample,
    classes: Sequence[str] = CLASSES,
) -> Path:
    """Write a deterministic Pascal VOC dataset, and return `output_directory`."""
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (output_directory / name).mkdir(parents=True, exist_ok=True)

    def write_sample(seed: int) -> None:
        image, ground_truth = sample_generator(seed, image_size)
        (output_directory / f"JPEGImages/{seed:06}.jpg").write_bytes(encode_image(image))
        (output_directory / f"Annotations/{seed:06}.xml").write_text(_format_voc_xml(ground_truth, classes))

    seeds = range(train_count + val_count)
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_sample, seeds))
    for split, split_seeds in {"train": seeds[:train_count], "val": seeds[train_count:]}.items():
        image_ids = "".join(f"{seed:06}\n" for seed in split_seeds)
        (output_directory / f"ImageSets/Main/{split}.txt").write_text(image_ids)
    return output_directory


def _format_voc_xml(ground_truth: GroundTruth, classes: Sequence[str]) -> str:
    objects = "".join(
        f"  <object><name>{classes[label]}</name><bndbox><xmin>{x1:g}</xmin><ymin>{y1:g}</ymin>"
        f"<xmax>{x2:g}</xmax><ymax>{y2:g}</ymax></bndbox></object>\n"
        for (x1, y1, x2, y2), label in zip(ground_truth.boxes, ground_truth.labels, strict=True)
    )
    return f"<annotation>\n{objects}</annotation>\n"


if __name__ == "__main__":
    write_voc_dataset(Path(sys.argv[1]))
