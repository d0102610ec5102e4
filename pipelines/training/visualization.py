"""The images that a run logs: its first augmented batch, and the detections of its best model."""

import numpy as np

from pipelines.data.dataset import Split
from pipelines.evaluation.validation import ValidationResult
from pipelines.training.batches import TrainingBatch
from pipelines.training.events import ImageArtifact
from yolo_core.images import decode, encode_image
from yolo_core.spec import ModelSpec
from yolo_core.structures import GroundTruth
from yolo_core.training import augmentation
from yolo_core.visualization.boxes import draw_boxes, make_image_grid

_MAX_IMAGE_COUNT = 8
_COLUMN_COUNT = 4


def visualize_batch(batch: TrainingBatch, classes: list[str]) -> ImageArtifact:
    """Draw the targets on the first images of `batch`, augmented as the network receives them."""
    network_input = augmentation.apply_augmentation(batch.padded_images, batch.augmentation)[:_MAX_IMAGE_COUNT]
    images = (network_input * 255).permute(0, 2, 3, 1).byte().cpu().numpy()
    boxes, labels, valid_mask, _ = (tensor.cpu().numpy() for tensor in batch.targets)
    tiles = []
    for index, image in enumerate(images):
        ground_truth = GroundTruth.from_boxes(boxes[index], labels[index]).select_rows(valid_mask[index])
        tiles.append(draw_boxes(image, ground_truth, classes))
    return ImageArtifact("augmented_batch.jpg", encode_image(make_image_grid(tiles, _COLUMN_COUNT)))


def visualize_detections(result: ValidationResult, split: Split, spec: ModelSpec) -> ImageArtifact:
    """Draw evenly spaced images of `split` in pairs: the ground truth on the left, the detections on the right."""
    image_indices = np.unique(np.linspace(0, len(split) - 1, _MAX_IMAGE_COUNT).astype(int))
    tiles = []
    for image_index in image_indices.tolist():
        image = decode(split.read_image(image_index), sixteen_bit_rule=spec.sixteen_bit_rule)
        detections = result.detections[image_index].filter_by_score(result.score_threshold)
        tiles.append(draw_boxes(image, split.get_ground_truth(image_index), spec.classes))
        tiles.append(draw_boxes(image, detections, spec.classes))
    return ImageArtifact("truth_and_predictions.jpg", encode_image(make_image_grid(tiles, _COLUMN_COUNT)))
