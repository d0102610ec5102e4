"""Runs in the peer's own environment, and times its training.

python -m benchmarks.gpu.peer ROW_NAME SETTINGS_JSON [FIRST_STEP LAST_STEP]

With two steps it times the interval between them and exits. Otherwise it trains to the end, and projects 100 epochs.
"""

import json
import sys
import time

import psutil
import torch
import ultralytics
import ultralytics.data.utils
import ultralytics.engine.trainer
import ultralytics.utils.callbacks

from benchmarks.gpu.protocol import report_row, wait_for_turn

_WARM_UP_STEP_COUNT = 4
_DEFAULT_EPOCHS = 100


def read_clock() -> float:
    """Seconds since this process started."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time() - psutil.Process().create_time()


def time_steps(model: ultralytics.YOLO, row_name: str, settings: dict, first_step: int, last_step: int) -> None:
    """`first_step` must be late enough that the batches prefetched during the wait have been consumed."""
    times, step_count = {}, 0

    def end_step(trainer: object) -> None:
        nonlocal step_count
        step_count += 1
        if step_count in (_WARM_UP_STEP_COUNT, first_step, last_step):
            times[step_count] = read_clock()
        if step_count == _WARM_UP_STEP_COUNT:
            wait_for_turn()
        if step_count == last_step:
            rate = (last_step - first_step) * settings["batch"] / (times[last_step] - times[first_step])
            report_row(row_name, **{"images/s": rate, "warm-up, s": times[_WARM_UP_STEP_COUNT]})
            sys.exit()

    model.add_callback("on_train_batch_end", end_step)
    model.train(**settings)


def time_command(model: ultralytics.YOLO, row_name: str, settings: dict) -> None:
    first_step_times, starts, training_ends, ends = [], [], [], []
    model.add_callback("on_train_batch_end", lambda _: first_step_times or first_step_times.append(read_clock()))
    model.add_callback("on_train_epoch_start", lambda _: starts.append(read_clock()))
    model.add_callback("on_train_epoch_end", lambda _: training_ends.append(read_clock()))
    model.add_callback("on_fit_epoch_end", lambda _: ends.append(read_clock()))
    wait_for_turn()
    model.train(**settings)
    epochs = list(zip(starts, training_ends, ends, strict=False))[1:]  # the first one includes the warm-up
    start, training_end, end = min(epochs, key=lambda times: times[2] - times[0])
    metrics = {
        "images/s": len(model.trainer.train_loader.dataset) / (training_end - start),
        "first step, s": first_step_times[0],
        "validation and checkpoint, s": end - training_end,
        "whole command, s": read_clock() + (_DEFAULT_EPOCHS - settings["epochs"]) * (end - start),
    }
    report_row(row_name, **metrics)


def main() -> None:
    row_name, settings, steps = sys.argv[1], json.loads(sys.argv[2]), [int(step) for step in sys.argv[3:]]
    # The font and the AMP check's model are downloads, and plots and the results' CSV need polars.
    ultralytics.data.utils.check_font = lambda *_: None
    ultralytics.engine.trainer.check_amp = lambda _: torch.cuda.is_available()
    ultralytics.engine.trainer.BaseTrainer.read_results_csv = lambda _: {}
    ultralytics.utils.callbacks.add_integration_callbacks = lambda _: None  # or it logs to any tracker it can import
    settings |= {"pretrained": False, "close_mosaic": 0, "plots": False}
    model = ultralytics.YOLO(settings.pop("model"))
    if steps:
        time_steps(model, row_name, settings, *steps)
    else:
        time_command(model, row_name, settings)


if __name__ == "__main__":
    main()
