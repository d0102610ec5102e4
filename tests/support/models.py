"""Builders of specs, targets, trainers and batches."""

from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map

from yolo_core.architectures import get_architecture
from yolo_core.losses import build_loss
from yolo_core.losses.targets import Targets
from yolo_core.models import build_network
from yolo_core.settings import AugmentSettings, LossSettings, OptimizerSettings
from yolo_core.spec import ModelSpec
from yolo_core.structures import GroundTruth
from yolo_core.training.augmentation import sample_augmentation
from yolo_core.training.schedule import OptimizerSchedule
from yolo_core.training.trainer import Trainer

ORACLE_DIRECTORY = Path(__file__).parents[1] / "oracles"


def make_spec(arch, classes=3, **fields):
    """Return a spec with the default image size and anchors of `arch`. `classes` is a count or a list of names."""
    architecture = get_architecture(arch)
    class_names = [f"class {index}" for index in range(classes)] if isinstance(classes, int) else classes
    defaults = {
        "image_size": architecture.recipes[0].setting_defaults.get("image_size", 416),
        "anchors": architecture.default_anchors,
    }
    return ModelSpec(arch=arch, classes=class_names, **defaults | fields)


def make_targets(*image_boxes):
    """Each argument is one image's list of (x1, y1, x2, y2, label)."""
    image_rows = [np.array(boxes, np.float32).reshape(-1, 5) for boxes in image_boxes]
    return Targets.from_ground_truths([GroundTruth.from_boxes(rows[:, :4], rows[:, 4]) for rows in image_rows])


SPEC = make_spec("yolov3-tiny", recipe="modern", width=1 / 16, image_size=64)
BOXES = [[(4, 4, 30, 40, 0)], [(20, 10, 60, 50, 1), (2, 2, 12, 16, 2)], [(8, 30, 40, 60, 2)], [], []]


def make_trainer(spec=SPEC, steps=10, device="cpu", **settings):
    """Return a seeded trainer whose global batch size is that of `make_batch()`."""
    torch.manual_seed(0)
    optimizer_settings = OptimizerSettings(**{"precision": "fp32", "cuda_graphs": True, "fused_norm": True} | settings)
    loss = build_loss(spec, LossSettings())
    schedule = OptimizerSchedule.from_settings(optimizer_settings, steps)
    return Trainer(build_network(spec), loss, schedule, optimizer_settings, len(BOXES), torch.device(device))


def make_batch(rows=slice(None)):
    """Return the given rows of a fixed batch of (3, 64, 64) float images, and their targets from `BOXES`."""
    images = torch.rand(len(BOXES), 3, 64, 64, generator=torch.manual_seed(1))
    return images[rows], make_targets(*BOXES[rows])


def compute_gradient(trainer, rows=slice(None)):
    """Return the flattened, unscaled gradient for `make_batch(rows)`."""
    trainer.network.eval()  # batch statistics would depend on how the batch is sharded
    arguments = (*make_batch(rows), torch.tensor(0))
    trainer.forward_backward(*tree_map(lambda tensor: tensor.to(trainer.device), arguments))
    gradient = torch.cat([parameter.grad.flatten() for parameter in trainer.network.parameters()])
    return gradient / trainer.loss_scaler.scale


def make_augmented_batch(batch_size, image_size, box_count, seed, device):
    """Return the (uint8 images, targets, augmentation) arguments of a step, with `box_count` boxes in each image."""
    rng = np.random.default_rng(seed)
    top_left = rng.uniform(0.25, 0.5, (batch_size, box_count, 2)) * image_size
    boxes = np.concatenate([top_left, top_left + rng.uniform(4, image_size / 4, top_left.shape)], axis=2)
    ground_truths = [GroundTruth.from_boxes(image_boxes, rng.integers(3, size=box_count)) for image_boxes in boxes]
    content_boxes = np.tile([0, 0, image_size, image_size], (batch_size, 1))
    settings = AugmentSettings(mosaic=0, mixup=0.5)
    augmentation, ground_truths = sample_augmentation(ground_truths, content_boxes, image_size, settings, rng)
    images = torch.from_numpy(rng.integers(256, size=(batch_size, image_size, image_size, 3), dtype=np.uint8))
    targets = Targets.from_ground_truths(ground_truths, coarse=True)
    return tree_map(lambda tensor: tensor.to(device), (images, targets, augmentation))
