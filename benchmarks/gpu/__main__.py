"""Time training and prediction on one GPU, with each switch and beside the peer. It needs no network."""

import argparse
import fnmatch
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.datasets import generate_scenes, write_dataset
from benchmarks.gpu.scheduler import Scheduler
from benchmarks.measuring import print_table

_PEER_BEST_SETTINGS = {"compile": True, "cache": "ram", "workers": 16, "deterministic": False}
_RATIOS = [
    ("train 64 fixed", "peer 64 fixed defaults", "images/s"),
    ("train 64 fixed", "peer 64 fixed best", "images/s"),
    ("train 64 fixed", "step 64 fixed bare", "images/s"),
    ("step 64 multi-scale both", "step 64 fixed both", "images/s"),
    ("peer small", "train small", "whole command, s"),
    ("predict", "peer predict", "images/s"),
]


@dataclass(frozen=True)
class Workload:
    arch: str = "yolov3"
    image_size: int = 416
    batch_sizes: tuple[int, int] = (8, 64)
    large_image_count: int = 8000
    small_image_count: int = 500
    small_epochs: int = 100
    peer_steps: tuple[int, int] = (45, 105)
    """The interval to time. The peer's 8 loaders prefetch up to 32 batches."""


_DRY_RUN = Workload("yolov3-tiny", 160, (2, 4), 40, 18, 2, (5, 8))


def build_stages(workload: Workload, scratch: Path, peer_python: str | None) -> list[dict[str, list[str]]]:
    """The commands of all cases by name, the most important stage first."""
    small_batch, large_batch = workload.batch_sizes
    model_path = scratch / "runs/train/large/model/model.safetensors"
    our_flags = ["--arch", workload.arch, "--image-size", workload.image_size, "--storage", scratch / "runs"]
    our_flags += ["--cuda-graphs", "--fused-norm"]

    def build_case(name: str, module: str, *arguments: object, python: str | None = sys.executable) -> dict:
        return {name: [python, "-m", f"benchmarks.gpu.{module}", *map(str, arguments)]} if python else {}

    def build_step_case(name: str, *flags: object) -> dict:
        return build_case(name, "step", "--arch", workload.arch, "--image-size", workload.image_size, *flags)

    def build_command_case(name: str, *arguments: object) -> dict:
        return build_case(name, "commands", name, *arguments)

    def build_peer_case(name: str, dataset: str, *steps: int, **settings: object) -> dict:
        paths = {"data": str(scratch / dataset / "data.yaml"), "project": str(scratch / "peer"), "name": name}
        settings_json = json.dumps({"model": f"{workload.arch}.yaml"} | paths | settings)
        return build_case(name, "peer", name, settings_json, *steps, python=peer_python)

    def build_peer_step_case(batch_size: int, scale: str, level: str) -> dict:
        # Without a warm-up, it accumulates gradients from the first step as it does for the rest of a run.
        settings = {"batch": batch_size, "imgsz": workload.image_size, "warmup_epochs": 0}
        settings |= {"multi_scale": 0.5} if scale == "multi-scale" else {}
        settings |= _PEER_BEST_SETTINGS if level == "best" else {}
        return build_peer_case(f"peer {batch_size} {scale} {level}", "large", *workload.peer_steps, **settings)

    def build_compile_case(batch_size: int, scale: str) -> dict:
        flags = "--variants", "compile", "--batch-sizes", batch_size, "--scales", scale
        return build_step_case(f"step {batch_size} {scale} compile", *flags)

    large_flags = "--data", scratch / "large", "--name", "large", "--batch-size", large_batch, "--no-multi-scale"
    small_flags = "--data", scratch / "small", "--epochs", workload.small_epochs
    predict_flags = model_path, scratch / "large/images/train", "--out", scratch / "detections", "--cuda-graphs"
    peer_predict_arguments = "peer-predict", peer_python, model_path, scratch / "large/images/val"
    return [
        build_step_case(
            "step switches",
            "--batch-sizes",
            *workload.batch_sizes,
            "--variants",
            "both",
            "bare",
            "graphs",
            "fused",
            "eager",
        ),
        build_command_case(f"train {large_batch} fixed", "train", *our_flags, *large_flags, "--epochs", 2),
        build_command_case("train small", "train", *our_flags, *small_flags),
        build_peer_case("peer small", "small", epochs=min(workload.small_epochs, 4)),
        build_command_case("predict", "predict", *predict_flags),
        build_command_case("peer predict", *peer_predict_arguments) if peer_python else {},
        build_peer_step_case(large_batch, "fixed", "defaults")
        | build_peer_step_case(large_batch, "fixed", "best")
        | build_compile_case(large_batch, "fixed")
        | build_peer_step_case(small_batch, "fixed", "defaults")
        | build_peer_step_case(small_batch, "fixed", "best")
        | build_compile_case(small_batch, "fixed"),
        build_peer_step_case(small_batch, "multi-scale", "defaults")
        | build_peer_step_case(large_batch, "multi-scale", "defaults"),
        # These compile for each image size, and need a larger --minutes.
        *(
            build_peer_step_case(size, "multi-scale", "best") | build_compile_case(size, "multi-scale")
            for size in workload.batch_sizes
        ),
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a directory for the datasets, the runs and each case's log")
    parser.add_argument("--peer", help="the Python of an environment that has ultralytics")
    parser.add_argument("--minutes", type=float, default=7, help="cases that have not ended by then are left out")
    parser.add_argument("--only", nargs="+", default=["*"], help="names of cases, with wildcards")
    parser.add_argument("--dry-run", action="store_true", help="a tiny workload, which also runs without a GPU")
    return parser.parse_args()


def describe_device(*, is_dry_run: bool) -> str:
    import torch

    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}"
    if not is_dry_run:
        sys.exit("torch sees no CUDA device; use --dry-run to check the benchmark on a CPU")
    return "a dry run without a GPU"


def main() -> None:
    arguments = parse_arguments()
    scheduler = Scheduler(arguments.scratch / "logs", 60 * arguments.minutes)
    workload, device_description = (
        _DRY_RUN if arguments.dry_run else Workload(),
        describe_device(is_dry_run=arguments.dry_run),
    )
    peer_python = arguments.peer and os.path.abspath(arguments.peer)  # noqa: PTH100 (resolve() would leave the venv)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as temporary_directory:
        scratch = Path(temporary_directory).absolute()
        scenes = generate_scenes(workload.small_image_count)
        small_val_count = workload.small_image_count // 10
        write_dataset(scratch / "small", scenes, workload.small_image_count - small_val_count, small_val_count)
        write_dataset(scratch / "large", scenes, workload.large_image_count, workload.large_image_count // 8)
        for stage in build_stages(workload, scratch, peer_python):
            selected = {name: stage[name] for name in stage if any(fnmatch.fnmatch(name, p) for p in arguments.only)}
            scheduler.run_stage(selected, timeout_seconds=60 * arguments.minutes / 2)

    rows = dict(sorted(scheduler.rows.items()))
    for numerator, denominator, metric in _RATIOS:
        if numerator in rows and denominator in rows:
            rows[f"{numerator} / {denominator}"] = {metric: rows[numerator][metric] / rows[denominator][metric]}
    print(f"\n{device_description}")
    print_table([rows])
    for name, problem in scheduler.problems.items():
        print(f"{name:30} {problem}")
    sys.exit(any(problem.startswith("failed") for problem in scheduler.problems.values()))


if __name__ == "__main__":
    main()
