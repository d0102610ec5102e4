"""Runs in the peer's own environment: predicts on a directory after a warm-up, and prints the throughput as JSON.

python peer_predict.py IMAGE_DIRECTORY ARCH CLASS_COUNT IMAGE_SIZE BATCH_SIZE THREAD_COUNT
"""

import json
import sys
import time

import numpy as np
import torch
import ultralytics
from ultralytics.nn.tasks import DetectionModel


def main() -> None:
    image_directory, arch = sys.argv[1:3]
    class_count, image_size, batch_size, thread_count = map(int, sys.argv[3:])
    model = ultralytics.YOLO(f"{arch}.yaml")
    model.model = DetectionModel(f"{arch}.yaml", nc=class_count, verbose=False)  # untrained, so NMS gets no candidates
    model.predict(np.zeros((480, 640, 3), np.uint8), imgsz=image_size, verbose=False)
    if not torch.cuda.is_available():  # benchmarks.gpu also runs this script
        torch.set_num_threads(thread_count)  # the peer's default leaves one core idle

    start_time = time.perf_counter()
    results = model.predict(image_directory, imgsz=image_size, batch=batch_size, stream=True, verbose=False)
    box_counts = [len(result.boxes) for result in results]
    print("\n" + json.dumps({"images_per_second": len(box_counts) / (time.perf_counter() - start_time)}))


if __name__ == "__main__":
    main()
