"""Runs in the peer's own environment: trains on the CPU, and prints the throughput as JSON.

python peer_train.py DATA_YAML ARCH IMAGE_SIZE BATCH_SIZE EPOCHS THREAD_COUNT SETTINGS_JSON

SETTINGS_JSON overrides the peer's defaults.
"""

import json
import sys
import time

import torch
import ultralytics
import ultralytics.data.utils
import ultralytics.engine.trainer
from ultralytics.utils.torch_utils import get_flops


class EpochTimer:
    """Callbacks that time each epoch. As in our own measurement, the first epoch starts after its first step."""

    def __init__(self) -> None:
        self.first_step_time: float | None = None
        self.epoch_seconds: list[float] = []
        self._start_time = 0.0

    def start_epoch(self, trainer: object) -> None:
        self._start_time = time.time()

    def end_step(self, trainer: object) -> None:
        if self.first_step_time is None:
            self.first_step_time = self._start_time = time.time()

    def end_epoch(self, trainer: object) -> None:
        self.epoch_seconds.append(time.time() - self._start_time)


def main() -> None:
    data_path, arch = sys.argv[1:3]
    image_size, batch_size, epochs, thread_count = map(int, sys.argv[3:7])
    settings = json.loads(sys.argv[7])

    # The font check and the AMP check download files.
    ultralytics.data.utils.check_font = lambda *_: None
    ultralytics.engine.trainer.check_amp = lambda _: False

    model, timer = ultralytics.YOLO(f"{arch}.yaml"), EpochTimer()
    # The peer's default thread count leaves one core idle.
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(thread_count))
    model.add_callback("on_train_epoch_start", timer.start_epoch)
    model.add_callback("on_train_batch_end", timer.end_step)
    model.add_callback("on_train_epoch_end", timer.end_epoch)
    model.train(
        data=data_path,
        imgsz=image_size,
        batch=batch_size,
        epochs=epochs,
        pretrained=False,
        close_mosaic=0,
        val=False,
        plots=False,
        **settings,
    )

    image_count = len(model.trainer.train_loader.dataset)
    overall_rate = (epochs * image_count - batch_size) / sum(timer.epoch_seconds)
    result = {
        "steady": image_count / timer.epoch_seconds[-1] if epochs > 1 else overall_rate,
        "overall": overall_rate,
        "first_step_at": timer.first_step_time,
        "gflops": get_flops(model.trainer.model, image_size),
    }
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
