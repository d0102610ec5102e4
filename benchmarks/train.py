"""Time `yolo-ray train` on the CPU against the peer, our bare step and our data loader, on the same images.

python -m benchmarks.train SCRATCH_DIRECTORY [--peer PEER_PYTHON] [--data DATA] [--rounds 3]
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import (
    THROUGHPUT,
    WALL_TIME,
    Measurements,
    Ratio,
    compare_cases,
    hide_gpus,
    measure_resources,
    run_cli,
    run_peer_script,
)
from pipelines.config.training import TrainConfig
from pipelines.data.loader import BatchRequest
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.data.ray_loader import load_batches_with_ray
from pipelines.runtime import cluster
from pipelines.runtime.environment import override_environment
from pipelines.runtime.memory import GLIBC_MALLOC_ENV
from pipelines.storage import filesystem
from pipelines.training.job import TrainingJob, build_detector_job, build_plan
from pipelines.training.state import MetricsRecord, read_outcome
from yolo_core import devices
from yolo_core.datasets.synthetic import write_voc_dataset
from yolo_core.images import Letterbox
from yolo_core.models import build_network
from yolo_core.training.plan import TrainingPlan

_FASTEST_PEER_SETTINGS = {"compile": True, "cache": "ram", "workers": 16}
_WARMUP_STEP_COUNT = 3
_TIMED_STEP_COUNT = 8
_WARMUP_BATCH_COUNT = 41
_TIMED_BATCH_COUNT = 159
_RATIOS = [
    *(Ratio("fixed", baseline, THROUGHPUT) for baseline in ("peer", "peer-compiled", "bare-step", "bare-compiled")),
    Ratio("multi-scale", "fixed", THROUGHPUT),
    Ratio("compiled", "fixed", THROUGHPUT),
]


def measure_training(job: TrainingJob, **changes: object) -> Measurements:
    """Run the command line with new storage, so that the time includes preparation and creating MLflow's database."""
    config = job.config.with_changes(storage=f"{job.run_directory}/{time.time_ns()}", **changes)
    config_path = f"{config.storage}/config.yaml"
    filesystem.write_bytes(config_path, yaml.safe_dump(config.to_redacted_dict()).encode())
    with measure_resources() as resources:
        result, timed_lines = run_cli("train", "--config", config_path)

    history = read_outcome(result["folder"]).progress.history
    first_step_seconds = next(seconds for line, seconds in timed_lines if line.startswith("step "))
    throughput = _compute_throughput(history, build_plan(config, job.dataset), config.image_size)
    return resources | throughput | {"first step, s": first_step_seconds}


def _compute_throughput(history: list[MetricsRecord], plan: TrainingPlan, base_image_size: int) -> Measurements:
    """Count each image by its area relative to `base_image_size`, so that multi-scale runs are comparable."""
    records = [record for record in history if "loss/total" in record.metrics]
    intervals = []
    for previous, record in itertools.pairwise(records):
        steps = range(previous.step, record.step)
        seconds = len(steps) * plan.global_batch_size / record.metrics["speed/images_per_second"]
        wait_seconds = seconds * record.metrics["speed/data_wait_share"]
        pixel_count = plan.global_batch_size * sum(plan.get_image_size(step) ** 2 for step in steps)
        intervals.append((record.step, seconds, wait_seconds, pixel_count / base_image_size**2))

    end_steps, seconds, wait_seconds, image_counts = np.array(intervals).T
    in_last_epoch = end_steps > plan.epochs_to_steps(plan.epochs - 1)
    return {
        THROUGHPUT: image_counts[in_last_epoch].sum() / seconds[in_last_epoch].sum(),
        "from step 2": image_counts.sum() / seconds.sum(),
        "waiting, %": 100 * wait_seconds.sum() / seconds.sum(),
    }


def measure_peer_training(job: TrainingJob, python: str, data_path: Path, **peer_settings: object) -> Measurements:
    config = job.config
    arguments = data_path, config.arch, config.image_size, config.batch_size, config.epochs, joblib.cpu_count()
    start_time = time.time()
    result = run_peer_script(python, "peer_train.py", *arguments, json.dumps(peer_settings), cwd=data_path.parent)
    return {
        THROUGHPUT: result["steady"],
        "from step 2": result["overall"],
        "first step, s": result["first_step_at"] - start_time,
        WALL_TIME: time.time() - start_time,
        "GFLOPs": result["gflops"],
    }


def write_peer_dataset(job: TrainingJob) -> Path:
    """Write the job's images and boxes in the YOLO text format, and return the path of `data.yaml`."""
    dataset_directory = Path(job.run_directory, "peer")
    for split_name in ("train", "val"):
        split = job.dataset.load_split(split_name)
        for image_index in range(len(split)):
            ground_truth = split.get_ground_truth(image_index)
            relative_boxes = ground_truth.boxes / np.tile(split.image_sizes[image_index], 2)
            top_left, bottom_right = np.split(relative_boxes, 2, axis=1)
            cxcywh_boxes = np.c_[(top_left + bottom_right) / 2, bottom_right - top_left]
            rows = [[label, *box] for label, box in zip(ground_truth.labels, cxcywh_boxes, strict=True)]
            label_text = "\n".join(" ".join(map(str, row)) for row in rows)
            stem = f"{split_name}/{image_index}"
            filesystem.write_bytes(f"{dataset_directory}/images/{stem}.jpg", split.read_image(image_index))
            filesystem.write_bytes(f"{dataset_directory}/labels/{stem}.txt", label_text.encode())

    data_path = dataset_directory / "data.yaml"
    document = {"path": str(dataset_directory), "train": "images/train", "val": "images/val", "names": job.spec.classes}
    data_path.write_text(yaml.safe_dump(document))
    return data_path


def measure_bare_step(job: TrainingJob, *, is_compiled: bool = False) -> Measurements:
    """Run `_time_bare_step` in a new process, with the malloc settings of a training worker."""
    with override_environment(GLIBC_MALLOC_ENV), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_bare_step, job, is_compiled).result()


def _time_bare_step(job: TrainingJob, is_compiled: bool) -> Measurements:
    """Time forward, backward and fused SGD on one fixed batch with a dummy loss: the upper bound of our throughput."""
    torch.set_num_threads(joblib.cpu_count())
    device, image_size, batch_size = torch.device("cpu"), job.spec.image_size, job.plan.global_batch_size
    with torch.device("meta"), FlopCounterMode(display=False) as flop_counter:
        build_network(job.spec).eval()(torch.empty(1, 3, image_size, image_size))
    network = build_network(job.spec).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), momentum=0.9, fused=True)
    if is_compiled:
        network = devices.compile_static(network)
    images = torch.rand(batch_size, image_size, image_size, 3).permute(0, 3, 1, 2)

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(step_count):
            optimizer.zero_grad()
            with devices.autocast(device, devices.select_dtype(device)):
                loss = sum(output.float().square().mean() for output in network(images))
            loss.backward()
            optimizer.step()
        return time.perf_counter() - start_time

    warmup_seconds = time_steps(_WARMUP_STEP_COUNT)
    return {
        THROUGHPUT: _TIMED_STEP_COUNT * batch_size / time_steps(_TIMED_STEP_COUNT),
        f"first {_WARMUP_STEP_COUNT} steps, s": warmup_seconds,
        "GFLOPs": flop_counter.get_total_flops() / 1e9,
    }


def measure_data_loader(job: TrainingJob) -> Measurements:
    split = job.dataset.load_split("train")
    make_letterbox = functools.partial(Letterbox.fit, size=job.spec.image_size, square=True)
    requests = [
        BatchRequest.from_split(step, split, job.plan.get_batch_indices(step), make_letterbox)
        for step in range(_WARMUP_BATCH_COUNT + _TIMED_BATCH_COUNT)
    ]
    with cluster.connect():
        batches = load_batches_with_ray(requests, concurrency=joblib.cpu_count(), buffer_bytes=2 << 30)
        arrival_times = [time.perf_counter() for _ in batches]
    seconds = arrival_times[-1] - arrival_times[_WARMUP_BATCH_COUNT - 1]
    return {THROUGHPUT: _TIMED_BATCH_COUNT * job.plan.global_batch_size / seconds}


def build_job(arguments: argparse.Namespace) -> TrainingJob:
    """Return a one-worker job at a fixed image size that validates only at the end."""
    scratch_directory = arguments.scratch_directory.absolute()
    data = arguments.data or write_voc_dataset(
        scratch_directory / f"scenes-{arguments.images}", train_count=arguments.images, val_count=32, image_size=640
    )
    config = TrainConfig(
        data=data,
        storage=scratch_directory,
        arch=arguments.arch,
        batch_size=arguments.batch_size,
        epochs=arguments.epochs,
        workers=1,
        multi_scale=False,
        final_epochs=0,
        validate_every=1000,
    )
    dataset = prepare_dataset(config)
    return build_detector_job(config, dataset, f"{scratch_directory}/train-{dataset.manifest.fingerprint[:8]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch_directory", type=Path)
    parser.add_argument("--peer", help="the Python interpreter of an environment that has ultralytics")
    parser.add_argument("--data", help="a dataset; default: generated images")
    parser.add_argument("--images", type=int, default=208, help="the number of training images to generate")
    parser.add_argument("--arch", default="yolov3-tiny")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only",
        nargs="+",
        help="any of: fixed peer multi-scale bare-step stream, and the slow compiled peer-compiled bare-compiled",
    )
    arguments = parser.parse_args()

    hide_gpus()
    job = build_job(arguments)
    cases = {"fixed": lambda: measure_training(job)}
    if arguments.peer:
        measure_peer = functools.partial(measure_peer_training, job, arguments.peer, write_peer_dataset(job))
        cases["peer"] = measure_peer
        cases["peer-compiled"] = lambda: measure_peer(**_FASTEST_PEER_SETTINGS)
    cases |= {
        "multi-scale": lambda: measure_training(job, multi_scale=True),
        "bare-step": lambda: measure_bare_step(job),
        "bare-compiled": lambda: measure_bare_step(job, is_compiled=True),
        "stream": lambda: measure_data_loader(job),
        "compiled": lambda: measure_training(job, compile=True),
    }
    selected_names = arguments.only or [name for name in cases if "compiled" not in name]  # compiling takes minutes
    compare_cases(cases, selected_names, arguments.rounds, _RATIOS)


if __name__ == "__main__":
    main()
