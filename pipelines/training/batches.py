"""The training batches of one rank: loaded as the plan prescribes, with their augmentation sampled."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipelines.data.dataset import Split
from pipelines.data.loader import BatchRequest
from pipelines.training.context import WorkerContext
from pipelines.training.job import TrainingJob
from yolo_core.images import Letterbox
from yolo_core.losses.targets import Targets
from yolo_core.structures import GroundTruth
from yolo_core.training import augmentation
from yolo_core.training.augmentation import AugmentationParams


class TrainingBatch(NamedTuple):
    """One rank's shard of a step."""

    image_indices: np.ndarray
    """(B,) indices into the training split."""
    padded_images: Tensor
    """(B, S, S, 3) uint8, letterboxed but not yet augmented: that runs on the training device."""
    augmentation: AugmentationParams
    targets: Targets
    """In the pixel coordinates of the augmented images."""


def generate_training_batches(
    job: TrainingJob, context: WorkerContext, first_step: int, *, coarse_padding: bool
) -> Iterator[TrainingBatch]:
    """Yield this rank's batch for each step from `first_step` on, on the CPU.

    `coarse_padding` pads the targets to fewer distinct box counts, because each needs its own CUDA graph.
    """
    plan = job.plan
    split = job.dataset.load_split("train")
    settings_without_mixing = job.config.model_copy(update={"mosaic": 0, "mixup": 0})
    requests = (_build_request(job, split, step, context) for step in range(first_step, plan.total_steps))

    for request, padded_images in context.load_batches(requests):
        step = request.batch_index
        params, ground_truths = augmentation.sample_augmentation(
            _letterbox_ground_truths(split, request),
            np.array([letterbox.content_box for letterbox in request.letterboxes]),
            plan.get_image_size(step),
            settings_without_mixing if plan.is_mosaic_disabled(step) else job.config,
            plan.create_rng(step, context.rank),
        )
        targets = Targets.from_ground_truths(ground_truths, coarse=coarse_padding)
        # Unlike `from_numpy`, `from_dlpack` does not warn about a read-only array.
        yield TrainingBatch(request.image_indices, torch.from_dlpack(padded_images), params, targets)


def _build_request(job: TrainingJob, split: Split, step: int, context: WorkerContext) -> BatchRequest:
    image_indices = job.plan.get_batch_indices(step, context.rank, context.world_size)
    make_letterbox = functools.partial(Letterbox.fit, size=job.plan.get_image_size(step), square=True)
    return BatchRequest.from_split(step, split, image_indices, make_letterbox, job.spec.sixteen_bit_rule)


def _letterbox_ground_truths(split: Split, request: BatchRequest) -> list[GroundTruth]:
    """Return the ground truth of each image in the pixel coordinates of its padded image."""
    ground_truths = []
    for image_index, letterbox in zip(request.image_indices, request.letterboxes, strict=True):
        original = split.get_ground_truth(image_index)
        ground_truths.append(dataclasses.replace(original, boxes=letterbox.transform_boxes(original.boxes)))
    return ground_truths
