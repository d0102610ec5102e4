"""Time `yolo-ray eval` on generated images, and on ten times as many. The first round also prepares them.

python -m benchmarks.evaluate SCRATCH_DIRECTORY [--images 100]
"""

import argparse
from pathlib import Path

from benchmarks.measuring import (
    PEAK_MEMORY,
    THROUGHPUT,
    WALL_TIME,
    Measurements,
    Ratio,
    compare_cases,
    hide_gpus,
    measure_resources,
    run_cli,
)
from benchmarks.predict import write_untrained_model
from yolo_core.datasets.synthetic import write_voc_dataset


def measure_evaluation(model_path: Path, scratch_directory: Path, image_count: int) -> Measurements:
    dataset_directory = scratch_directory / f"eval-{image_count}"
    write_voc_dataset(dataset_directory, train_count=1, val_count=image_count, image_size=640)
    with measure_resources() as resources:
        run_cli("eval", model_path, "--data", dataset_directory, "--storage", scratch_directory)
    return resources | {THROUGHPUT: image_count / resources[WALL_TIME]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch_directory", type=Path)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()

    hide_gpus()
    scratch_directory = arguments.scratch_directory.absolute()
    scratch_directory.mkdir(parents=True, exist_ok=True)
    model_path = write_untrained_model(scratch_directory)
    cases = {
        "eval": lambda: measure_evaluation(model_path, scratch_directory, arguments.images),
        "eval-x10": lambda: measure_evaluation(model_path, scratch_directory, 10 * arguments.images),
    }
    compare_cases(cases, None, arguments.rounds, [Ratio("eval-x10", "eval", PEAK_MEMORY)])


if __name__ == "__main__":
    main()
