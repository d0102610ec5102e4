"""Train through the command line with several seeds, and evaluate the boxes of `predict` with pycocotools.

python -m benchmarks.accuracy SCRATCH_DIRECTORY --data DATA [--seeds 0 1 2] [--goal AP] [--splits val test] [FLAGS]

FLAGS are passed on to `yolo-ray train`.
"""

import argparse
import math
import re
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.measuring import THROUGHPUT, Measurements, print_table, run_cli
from benchmarks.scoring import run_pycocotools
from pipelines.config.training import TrainConfig
from pipelines.data.dataset import PreparedDataset
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.storage import filesystem
from yolo_core.detector import EVALUATION_MIN_SCORE
from yolo_core.structures import Detections


def evaluate_split(model_uri: str, dataset: PreparedDataset, split_name: str, scratch_directory: Path) -> Measurements:
    """Evaluate against the prepared boxes. Crowd and difficult boxes count as ordinary ones."""
    split, classes = dataset.load_split(split_name), dataset.manifest.classes
    image_directory = scratch_directory / split_name
    for image_index in range(len(split)):
        filesystem.write_bytes(f"{image_directory}/{image_index}.jpg", split.read_image(image_index))
    flags = "--out", scratch_directory / "detections", "--overwrite", "--min-score", EVALUATION_MIN_SCORE
    result, _ = run_cli("predict", model_uri, image_directory, *flags)

    table = pq.read_table(result["detections"]).to_pandas().dropna()
    row_image_indices = table.image.map(lambda image_path: int(Path(image_path).stem))
    ground_truths, detections = [], []
    for image_index in range(len(split)):
        rows = table[row_image_indices == image_index]
        boxes = rows[["x1", "y1", "x2", "y2"]].to_numpy()
        detections.append(Detections(boxes, rows.label.map(classes.index), rows.score.to_numpy()))
        ground_truths.append(split.get_ground_truth(image_index))
    (ap, ap50, *_), _ = run_pycocotools(ground_truths, detections, len(classes))
    return {f"{split_name} AP": ap, f"{split_name} AP50": ap50}


def find_seconds_to_target(timed_lines: list[tuple[str, float]], target_ap: float) -> float:
    """Return the time of the first progress line with a validation AP of at least `target_ap`, or infinity."""
    for line, seconds in timed_lines:
        match = re.search(r"COCO AP (\S+)", line)
        if match and float(match[1]) >= target_ap:
            return seconds
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scratch_directory", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--goal", type=float, default=0.526, help="measure the time until validation reaches this AP")
    parser.add_argument("--splits", nargs="+", default=["val"])
    arguments, train_flags = parser.parse_known_args()

    scratch_directory = arguments.scratch_directory.absolute()
    rounds = []
    for seed in arguments.seeds:
        start_time = time.perf_counter()
        result, timed_lines = run_cli(
            "train", "--data", arguments.data, "--storage", scratch_directory, "--seed", seed, *train_flags
        )
        measurements = {
            "whole run, s": time.perf_counter() - start_time,
            THROUGHPUT: result["images_per_second"],
            "goal, s": find_seconds_to_target(timed_lines, arguments.goal),
            "our own val AP": result["metrics"]["ap"],
        }
        dataset = prepare_dataset(TrainConfig(data=arguments.data, storage=scratch_directory))
        for split_name in arguments.splits:
            measurements |= evaluate_split(f"{result['folder']}/model", dataset, split_name, scratch_directory)
        print_table([{f"seed {seed}": measurements}])
        rounds.append({"all seeds": measurements})
    print_table(rounds)


if __name__ == "__main__":
    main()
