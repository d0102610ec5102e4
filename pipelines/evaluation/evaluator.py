"""Evaluation of any model on any dataset, for `eval`, `compare` and `promote`. Classes are matched by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipelines.config.inference import ScoringConfig
from pipelines.data.dataset import Split
from pipelines.data.loader import BatchRequest, load_batches_locally
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.evaluation.training_overlap import find_training_images
from pipelines.evaluation.validation import detect_split, list_ground_truths
from pipelines.inference.model_loading import build_detector
from pipelines.runtime import console
from pipelines.runtime.memory import format_out_of_memory_message
from yolo_core.errors import UserError
from yolo_core.metrics.summary import EvaluationMetrics, evaluate_detections
from yolo_core.metrics.voc import count_evaluated_boxes
from yolo_core.model_file import ModelFile
from yolo_core.spec import ModelSpec
from yolo_core.structures import Detections

_NO_LABEL = -1
_MAX_LISTED_CLASSES = 10


@dataclass(frozen=True)
class ModelEvaluation:
    """The result of one model. Labels index the dataset's classes, not the model's."""

    spec: ModelSpec
    detections: list[Detections]
    """One item per image, in pixels of the oriented original."""
    metrics: EvaluationMetrics
    unknown_classes: list[str]
    """The classes that have ground truth and that the model lacks. Each has an AP of 0."""


class Evaluator:
    """Prepares one dataset split, and evaluates each of several models on the same images of it."""

    def __init__(self, config: ScoringConfig, model_files: Mapping[str, ModelFile]) -> None:
        """`model_files` has the models by URI."""
        dataset = prepare_dataset(config, split_name=config.split)
        self._config = config
        self._model_files = model_files
        self.manifest = dataset.manifest
        self.classes = dataset.manifest.classes
        self.split = dataset.load_split(config.split)
        self.excluded_image_count = 0
        """The number of images that were removed from `split` because one of the models trained on them."""
        if config.excludes_training_images:
            self._exclude_training_images()
        self.ground_truths = list_ground_truths(self.split)
        self.box_counts = count_evaluated_boxes(self.split.all_ground_truth, len(self.classes))
        """(classes,): the number of boxes that are neither crowd nor difficult."""
        if not self.box_counts.any():
            images = format_image_count(len(self.split), config.split, self.excluded_image_count)
            raise UserError(f"the {images} have no box to evaluate; crowd and difficult boxes do not count")

    def evaluate_model(self, model_uri: str) -> ModelEvaluation:
        model_file = self._model_files[model_uri]
        detector = build_detector(model_file, self._config)
        model_classes = model_file.spec.classes
        unknown_classes = self._find_unknown_classes(model_classes, model_uri)
        try:
            detections = detect_split(detector, self.split, self._load_batches, self._config.batch_size)
        except torch.OutOfMemoryError:
            raise UserError(format_out_of_memory_message("--batch-size")) from None

        dataset_labels = {name: label for label, name in enumerate(self.classes)}
        label_map = np.array([dataset_labels.get(name, _NO_LABEL) for name in model_classes])
        detections = [_remap_labels(image_detections, label_map) for image_detections in detections]
        metrics = evaluate_detections(self.ground_truths, detections, len(self.classes))
        return ModelEvaluation(model_file.spec, detections, metrics, unknown_classes)

    def _exclude_training_images(self) -> None:
        is_training_image = find_training_images(self.split, self._model_files, self._config)
        if is_training_image.all():
            raise UserError(
                f"all {len(self.split):,} {self._config.split} images were used to train "
                f"{' or '.join(self._model_files)}; give other images in --data, or --split all to evaluate them anyway"
            )
        self.excluded_image_count = int(is_training_image.sum())
        if self.excluded_image_count:
            self.split = Split(self.split.dataset_directory, self.split.index.filter(~is_training_image))

    def _find_unknown_classes(self, model_classes: Sequence[str], model_uri: str) -> list[str]:
        """Return the classes with ground truth that are not in `model_classes`. Raise if that is all of them."""
        evaluated_classes = [self.classes[label] for label in np.flatnonzero(self.box_counts)]
        unknown_classes = [name for name in evaluated_classes if name not in model_classes]
        if unknown_classes == evaluated_classes:
            raise UserError(
                f"{model_uri} has none of the dataset's classes; they are matched by name.\n"
                f"  The model has: {format_classes(model_classes)}\n"
                f"  The dataset has: {format_classes(evaluated_classes)}"
            )
        if unknown_classes:
            console.print_status(f"{model_uri} lacks {format_classes(unknown_classes)}; each gets an AP of 0")
        return unknown_classes

    def _load_batches(self, requests: Iterable[BatchRequest]) -> Iterator[tuple[BatchRequest, np.ndarray]]:
        """A `BatchLoader` that reports progress."""
        completed_count = 0
        with console.track_progress("image", len(self.split)) as update_progress:
            for request, padded_images in load_batches_locally(requests):
                yield request, padded_images
                completed_count += len(padded_images)
                update_progress(completed_count)


def format_image_count(image_count: int, split_name: str, excluded_count: int) -> str:
    """Describe the evaluated images, as in "11 val images (152 training images left out)"."""
    description = (
        f"{image_count:,} images of all splits" if split_name == "all" else f"{image_count:,} {split_name} images"
    )
    if not excluded_count:
        return description
    return f"{description} ({excluded_count:,} training {'image' if excluded_count == 1 else 'images'} left out)"


def _remap_labels(detections: Detections, label_map: np.ndarray) -> Detections:
    """Map model labels to dataset labels, and drop the boxes of classes that the dataset lacks."""
    labels = label_map[detections.labels]
    is_kept = labels != _NO_LABEL
    return Detections(detections.boxes[is_kept], labels[is_kept], detections.scores[is_kept])


def format_classes(names: Sequence[str]) -> str:
    listed_names = ", ".join(names[:_MAX_LISTED_CLASSES])
    omitted_count = len(names) - _MAX_LISTED_CLASSES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
