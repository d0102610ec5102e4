"""Inference over a dataset split, with each image predicted exactly once, and validation during training."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, distributed

from pipelines.data.dataset import Split
from pipelines.data.loader import BatchLoader, BatchRequest, CachingBatchLoader
from yolo_core import devices
from yolo_core.detector import EVALUATION_MIN_SCORE, Detector, batch_by_padded_size
from yolo_core.images import Letterbox
from yolo_core.metrics.summary import evaluate_detections
from yolo_core.models import Network
from yolo_core.spec import ModelSpec
from yolo_core.structures import Detections, GroundTruth

type _BatchPredictor[T] = Callable[[Tensor, Sequence[Letterbox]], list[T]]
"""Maps (B, H, W, 3) uint8 padded images and their letterboxes to one prediction per image."""


@dataclass(frozen=True)
class ValidationResult:
    """The result of one validation. A classifier has only `image_count` and `metrics`."""

    image_count: int
    metrics: dict[str, float]
    class_ap: dict[int, float] = field(default_factory=dict)
    """COCO AP by label."""
    score_threshold: float = 0.0
    """The threshold with the highest F1."""
    detections: list[Detections] = field(default_factory=list)
    """One item per image, in pixels of the oriented original."""


class Validator:
    """Validates the successive weights of one training run. It reuses its detector, and so its CUDA graphs."""

    def __init__(
        self,
        split: Split,
        load_batches: BatchLoader,
        batch_size: int,
        device: torch.device,
        precision: str,
        *,
        cuda_graphs: bool,
    ) -> None:
        self._split = split
        self._load_batches = CachingBatchLoader(load_batches)
        self._batch_size = batch_size
        self._device = device
        self._precision = precision
        self._cuda_graphs = cuda_graphs
        self._detector: Detector | None = None

    def validate(self, network: Network, spec: ModelSpec) -> ValidationResult | None:
        """A collective: every rank of the process group must call it. Ranks other than 0 get None."""
        with devices.disable_cudnn_search():  # each input shape recurs too rarely to amortize a search
            if spec.is_classifier:
                return self._validate_classifier(network, spec)
            return self._validate_detector(network, spec)

    def _validate_detector(self, network: Network, spec: ModelSpec) -> ValidationResult | None:
        if self._detector is None:
            self._detector = Detector(network, spec, self._device, self._precision, cuda_graphs=self._cuda_graphs)
        else:
            self._detector.load_weights(network)
        detections = detect_split(self._detector, self._split, self._load_batches, self._batch_size)
        if not detections:
            return None
        metrics = evaluate_detections(list_ground_truths(self._split), detections, len(spec.classes))
        return ValidationResult(
            image_count=len(detections),
            metrics=metrics.by_name,
            class_ap=metrics.coco.class_ap,
            score_threshold=metrics.coco.find_best_threshold(),
            detections=detections,
        )

    def _validate_classifier(self, network: Network, spec: ModelSpec) -> ValidationResult | None:
        dtype = devices.select_dtype(self._device, self._precision)

        def predict_top5(padded_images: Tensor, letterboxes: Sequence[Letterbox]) -> list[list[int]]:
            with torch.inference_mode(), devices.autocast(self._device, dtype):
                (logits,) = network(devices.preprocess_batch(padded_images, self._device))
            return logits.topk(min(5, len(spec.classes))).indices.tolist()

        top5_labels = _predict_split(predict_top5, spec, self._split, self._load_batches, self._batch_size)
        if not top5_labels:
            return None
        is_correct = np.array(top5_labels) == self._split.all_ground_truth.labels[:, None]
        metrics = {"top1": float(is_correct[:, 0].mean()), "top5": float(is_correct.any(1).mean())}
        return ValidationResult(len(is_correct), metrics)


def list_ground_truths(split: Split) -> list[GroundTruth]:
    return [split.get_ground_truth(image_index) for image_index in range(len(split))]


def detect_split(detector: Detector, split: Split, load_batches: BatchLoader, batch_size: int) -> list[Detections]:
    """Return the detections of each image, down to `EVALUATION_MIN_SCORE`. Ranks other than 0 get an empty list."""
    detect_batch = functools.partial(detector.detect_batch, min_score=EVALUATION_MIN_SCORE)
    return _predict_split(detect_batch, detector.spec, split, load_batches, batch_size)


def _predict_split[T](
    predict_batch: _BatchPredictor[T], spec: ModelSpec, split: Split, load_batches: BatchLoader, batch_size: int
) -> list[T]:
    """Shard `split` over the process group, if there is one, and gather the predictions on rank 0 in image order."""
    rank, world_size = 0, 1
    if distributed.is_initialized():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    image_indices = np.arange(rank, len(split), world_size)
    letterboxes = [spec.letterbox(width, height) for width, height in split.image_sizes[image_indices].tolist()]
    requests = (
        BatchRequest.from_split(batch_index, split, image_indices[shard_indices], spec.letterbox, spec.sixteen_bit_rule)
        for batch_index, shard_indices in enumerate(batch_by_padded_size(letterboxes, batch_size))
    )
    predictions: dict[int, T] = {}
    for request, padded_images in load_batches(requests):
        # Unlike `from_numpy`, `from_dlpack` does not warn about the read-only arrays of Ray's object store.
        batch_predictions = predict_batch(torch.from_dlpack(padded_images), request.letterboxes)
        predictions.update(zip(request.image_indices.tolist(), batch_predictions, strict=True))

    if world_size > 1:
        shards: list[dict[int, T]] = [{}] * world_size
        distributed.gather_object(predictions, shards if rank == 0 else None)
        for shard in shards:
            predictions.update(shard)
    return [predictions[image_index] for image_index in range(len(split))] if rank == 0 else []
