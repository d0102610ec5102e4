"""Generated datasets in the YOLO layout, which both trainers read."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
import yaml

from benchmarks import clutter
from yolo_core.images import encode_image
from yolo_core.structures import GroundTruth

_SCENE_SIZE = 640

type Scene = tuple[np.ndarray, GroundTruth]


def generate_scenes(count: int) -> list[Scene]:
    """Noisy ones, which cost about as much to decode as photos."""
    with ProcessPoolExecutor() as pool:
        return list(pool.map(clutter.generate_sample, range(count), repeat(_SCENE_SIZE), chunksize=4))


def write_dataset(directory: Path, scenes: Sequence[Scene], train_count: int, val_count: int) -> None:
    """The last tenth of `scenes` is for validation. Scenes repeat as needed, in files that all differ."""

    def write_sample(split_name: str, index: int, scene: Scene) -> None:
        pixels, ground_truth = scene[0].copy(), scene[1]
        pixels[:8, :8] = np.random.default_rng(index).integers(256, size=(8, 8, 3))
        top_left, bottom_right = np.split(ground_truth.boxes / (pixels.shape[1::-1] * 2), 2, axis=1)
        rows = np.c_[ground_truth.labels, (top_left + bottom_right) / 2, bottom_right - top_left]
        (directory / f"images/{split_name}/{index}.jpg").write_bytes(encode_image(pixels, quality=85))
        np.savetxt(directory / f"labels/{split_name}/{index}.txt", rows, "%g")

    boundary = len(scenes) * 9 // 10
    splits = {"train": (scenes[:boundary], train_count), "val": (scenes[boundary:], val_count)}
    with ThreadPoolExecutor() as pool:
        for split_name, (split_scenes, count) in splits.items():
            for kind in ("images", "labels"):
                (directory / kind / split_name).mkdir(parents=True, exist_ok=True)
            repeated_scenes = (split_scenes[index % len(split_scenes)] for index in range(count))
            list(pool.map(write_sample, repeat(split_name), range(count), repeated_scenes))
    description = {"path": str(directory), "train": "images/train", "val": "images/val", "names": clutter.CLASSES}
    (directory / "data.yaml").write_text(yaml.safe_dump(description))
