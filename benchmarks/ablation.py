"""Change one component of the default recipe at a time, and print the resulting validation AP.

Each run is the product's training loop without Ray, in its own process. Completed runs are not repeated.

python -m benchmarks.ablation SCRATCH_DIRECTORY --data DATA [--seeds 0 1 2] [--only NAME...]
"""

import argparse
import contextlib
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from pipelines.config.training import TrainConfig
from pipelines.data.dataset import PreparedDataset
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.training.context import WorkerContext
from pipelines.training.job import build_detector_job
from pipelines.training.loop import TrainingLoop
from pipelines.training.state import read_outcome
from yolo_core.box_ops import box_iou
from yolo_core.images import configure_image_libraries, decode
from yolo_core.losses.assignment import _get_prediction_indices
from yolo_core.losses.targets import Targets
from yolo_core.models.decoding import AnchorGrid
from yolo_core.models.networks import PredictionConv
from yolo_core.spec import ModelSpec
from yolo_core.structures import GroundTruth
from yolo_core.training.augmentation import AugmentationParams, apply_augmentation, sample_augmentation
from yolo_core.training.plan import TrainingPlan

_SHARED_SETTING_NAMES = ("arch", "width", "image_size", "epochs")
_MOSAIC_POOL_FACTOR = 4
"""In `dataset-partners`, a step loads this many times its batch size as sources of mosaic tiles."""

_get_original_batch_indices = TrainingPlan.get_batch_indices
_initialize_original_conv = PredictionConv.__init__


@dataclass(frozen=True)
class Ablation:
    settings: dict[str, object] = field(default_factory=dict)
    patches: dict[str, object] = field(default_factory=dict)
    """Replacements for the product's internals, by `mock.patch` target."""


def _get_indices_with_partners(plan: TrainingPlan, step: int, rank: int = 0, world_size: int = 1) -> np.ndarray:
    batch_indices = _get_original_batch_indices(plan, step, rank, world_size)
    partner_count = (_MOSAIC_POOL_FACTOR - 1) * len(batch_indices)
    partner_indices = plan.create_rng(step, rank=1).integers(plan.image_count, size=partner_count)
    return np.r_[batch_indices, partner_indices]


def _sample_and_drop_partners(*arguments: Any) -> tuple[AugmentationParams, list[GroundTruth]]:
    params, ground_truths = sample_augmentation(*arguments)
    return params, ground_truths[: len(ground_truths) // _MOSAIC_POOL_FACTOR]


def _apply_and_drop_partners(images: Tensor, params: AugmentationParams) -> Tensor:
    return apply_augmentation(images, params)[: len(images) // _MOSAIC_POOL_FACTOR]


def _get_center_cell_indices(grid: AnchorGrid, targets: Targets, neighbor_axis: object = None) -> Tensor:
    return _get_prediction_indices(grid, targets)


def _initialize_with_zero_bias(conv: PredictionConv, *arguments: int, **keywords: int) -> None:
    _initialize_original_conv(conv, *arguments, **keywords)
    torch.nn.init.zeros_(conv.bias)


def _build_spec_without_voting(**fields: Any) -> ModelSpec:
    return ModelSpec(**fields | {"box_voting": False})


ABLATIONS = {
    "defaults": Ablation(),
    "best-anchor-only": Ablation(patches={"yolo_core.losses.assignment.MAX_SIZE_RATIO": 0}),
    "centre-cell-only": Ablation(
        patches={"yolo_core.losses.assignment._get_prediction_indices": _get_center_cell_indices}
    ),
    "plain-iou-loss": Ablation(patches={"yolo_core.box_ops.complete_iou": box_iou}),
    "half-box-weight": Ablation(settings={"lambda_coord": 0.5}),
    "objectness-to-1": Ablation(
        patches={"yolo_core.losses.matching.MatchResult.iou": property(lambda match: match.positive_mask.float())}
    ),
    "adamw": Ablation(settings={"optimizer": "adamw"}),
    "nesterov": Ablation(settings={"optimizer": "nesterov"}),
    "rate-0.01": Ablation(settings={"learning_rate": 0.01}),
    "rate-0.04": Ablation(settings={"learning_rate": 0.04}),
    "no-warm-up": Ablation(settings={"warmup": 0}),
    "no-average": Ablation(patches={"yolo_core.training.schedule.OptimizerSchedule.get_ema_weight": lambda *_: 1.0}),
    "batch-32": Ablation(settings={"batch_size": 32}),
    "no-mosaic": Ablation(settings={"mosaic": 0}),
    "mosaic-to-the-end": Ablation(settings={"plain_epochs": 0}),
    "dataset-partners": Ablation(
        patches={
            "yolo_core.training.plan.TrainingPlan.get_batch_indices": _get_indices_with_partners,
            "yolo_core.training.augmentation.sample_augmentation": _sample_and_drop_partners,
            "yolo_core.training.augmentation.apply_augmentation": _apply_and_drop_partners,
            "yolo_core.training.trainer.apply_augmentation": _apply_and_drop_partners,
        }
    ),
    "zoom-0.5": Ablation(settings={"scale": 0.5}),
    "mixup-0.1": Ablation(settings={"mixup": 0.1}),
    "strong-augmentation": Ablation(settings={"mosaic": 1, "scale": 0.5, "saturation": 0.7, "brightness": 0.4}),
    "one-size": Ablation(settings={"multi_scale": False}),
    "k-means-anchors": Ablation(patches={"yolo_core.anchors.MIN_GAIN": -1}),
    "darknet-anchors": Ablation(patches={"yolo_core.anchors.MIN_GAIN": 1}),
    "zero-biases": Ablation(patches={"yolo_core.models.networks.PredictionConv.__init__": _initialize_with_zero_bias}),
    "no-voting": Ablation(patches={"pipelines.training.job.ModelSpec": _build_spec_without_voting}),
}

SPEEDUP_PATCHES: dict[str, object] = {
    "pipelines.data.loader.decode": functools.lru_cache(1000)(decode),
    "pipelines.training.checkpoints.CheckpointManager.save_checkpoint": lambda *_, **__: None,
}
"""Applied to every run. They do not change its result."""


def _initialize_process() -> None:
    torch.set_num_threads(1)
    configure_image_libraries()


def measure_final_ap(config: TrainConfig, dataset: PreparedDataset, ablation_name: str, seed: int) -> float:
    """Return the last epoch's AP. The maximum over epochs would favor a noisy recipe."""
    ablation = ABLATIONS[ablation_name]
    shared_values = [str(getattr(config, name)) for name in _SHARED_SETTING_NAMES]
    experiment_name = "-".join([dataset.manifest.fingerprint[:8], *shared_values])
    run_directory = f"{config.storage}/ablation/{experiment_name}/{ablation_name}-{seed}"
    outcome = read_outcome(run_directory)
    if outcome is None:
        config = config.with_changes(**ablation.settings, seed=seed, validate_every=config.epochs)
        with contextlib.ExitStack() as stack:
            for target, replacement in (SPEEDUP_PATCHES | ablation.patches).items():
                stack.enter_context(mock.patch(target, replacement))
            outcome = TrainingLoop(build_detector_job(config, dataset, run_directory), WorkerContext()).run()
    return outcome.progress.best.get("ap", 0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch_directory", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--arch", default="yolov3-tiny")
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--image-size", type=int, default=416)
    parser.add_argument("--epochs", type=int, default=33)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()

    settings = {name: getattr(arguments, name) for name in _SHARED_SETTING_NAMES}
    config = TrainConfig(data=arguments.data, storage=arguments.scratch_directory, **settings)
    dataset = prepare_dataset(config)
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn"), _initialize_process) as pool:
        futures_by_name = {
            name: [pool.submit(measure_final_ap, config, dataset, name, seed) for seed in arguments.seeds]
            for name in arguments.only
        }
        for name, futures in futures_by_name.items():
            aps = [future.result() for future in futures]
            print(f"{name:20} AP {np.mean(aps):.3f}, of", *(f"{ap:.3f}" for ap in aps), flush=True)


if __name__ == "__main__":
    main()
