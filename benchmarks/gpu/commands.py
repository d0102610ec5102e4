"""Times one `yolo-ray train` or `yolo-ray predict` command, or the peer's prediction.

python -m benchmarks.gpu.commands ROW_NAME train|predict FLAG...
python -m benchmarks.gpu.commands ROW_NAME peer-predict PEER_PYTHON MODEL IMAGE_DIRECTORY
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

from benchmarks.gpu.protocol import report_row, wait_for_turn
from benchmarks.measuring import Measurements, run_cli, run_peer_prediction


def time_training(flags: list[str]) -> Measurements:
    started = time.perf_counter()
    result, lines = run_cli("train", *flags)
    command_seconds = time.perf_counter() - started
    print(*(f"{seconds:6.1f} {line}" for line, seconds in lines), sep="")

    from pipelines.training.state import read_outcome  # imported after the timed command

    history = read_outcome(result["folder"]).progress.history
    training_records = [record for record in history if "loss/total" in record.metrics]
    validations = [record for record in history if "epoch" in record.metrics]
    # The last epoch, in which no shape is new, so that it shows the steady rate.
    intervals = [
        (
            record.step - previous.step,
            record.metrics["speed/images_per_second"],
            record.metrics["speed/data_wait_share"],
        )
        for previous, record in itertools.pairwise(training_records)
        if record.step > validations[-2].step
    ]
    duration = sum(steps / rate for steps, rate, _ in intervals)
    return {
        "images/s": sum(steps for steps, _, _ in intervals) / duration,
        "data wait, %": 100 * sum(steps / rate * wait for steps, rate, wait in intervals) / duration,
        "first step, s": next(seconds for line, seconds in lines if line.startswith("step ")),
        "first validation, s": validations[0].metrics["speed/validation_seconds"],
        "later validations, s": statistics.median(v.metrics["speed/validation_seconds"] for v in validations[1:]),
        "whole command, s": command_seconds,
        "AP": result["metrics"]["ap"],
    }


def time_prediction(flags: list[str]) -> Measurements:
    started = time.perf_counter()
    result, _ = run_cli("predict", *flags)
    rates = {"images/s": result["images_per_second"], "in the model": result["model_images_per_second"]}
    return rates | {"whole command, s": time.perf_counter() - started}


def main() -> None:
    row_name, command, *arguments = sys.argv[1:]
    wait_for_turn()
    if command == "peer-predict":
        from yolo_core.spec import read_spec

        python, model_path, image_directory = arguments
        spec = read_spec(Path(model_path).read_bytes(), model_path)
        report_row(row_name, **run_peer_prediction(python, spec, Path(image_directory), batch_size=16))
    else:
        report_row(row_name, **{"train": time_training, "predict": time_prediction}[command](arguments))


if __name__ == "__main__":
    main()
