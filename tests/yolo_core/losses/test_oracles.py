"""Compare each loss's gradient with the one that darknet computed for the same outputs and boxes."""

import numpy as np
import pytest
import torch

from tests.support.models import ORACLE_DIRECTORY, make_spec, make_targets
from yolo_core.losses import build_loss
from yolo_core.settings import LossSettings, NetworkSettings

BATCH_SIZE = 3
CLASS_COUNT = 4


class DetectorSettings(LossSettings, NetworkSettings):
    """Loss settings with the recipe's defaults."""


def compute_gradients(oracle, outputs, input_size, arch, anchors=(), images_seen=0, **settings):
    rows = oracle["boxes"]  # image index, label, and relative center x, center y, width, height
    centers, sizes = rows[:, 2:4] * input_size, rows[:, 4:] * input_size
    labeled_boxes = np.c_[centers - sizes / 2, centers + sizes / 2, rows[:, 1]]
    targets = make_targets(*(labeled_boxes[rows[:, 0] == image_index] for image_index in range(BATCH_SIZE)))
    spec = make_spec(arch, CLASS_COUNT, anchors=np.asarray(anchors).tolist())
    loss = build_loss(spec, DetectorSettings(arch=arch, recipe="darknet", **settings))
    outputs = [torch.tensor(output, requires_grad=True) for output in outputs]
    return torch.autograd.grad(loss(outputs, targets, images_seen).sum(), outputs)


def convert_yolov1_layout(darknet_values):
    """Convert darknet's flat classes, confidences and boxes to our (B, 7, 7, 10 + classes)."""
    classes, confidences, boxes = np.split(darknet_values, [49 * CLASS_COUNT, 49 * (CLASS_COUNT + 2)], axis=1)
    grid_shape = BATCH_SIZE, 7, 7
    box_values = np.concatenate([boxes.reshape(*grid_shape, 2, 4), confidences.reshape(*grid_shape, 2, 1)], axis=-1)
    return np.concatenate([box_values.reshape(*grid_shape, 10), classes.reshape(*grid_shape, CLASS_COUNT)], axis=-1)


@pytest.mark.parametrize("threshold_percent", [50, 70])
def test_yolov3_loss_gradient_matches_darknet(threshold_percent):
    oracle, strides = np.load(ORACLE_DIRECTORY / "loss_yolov3.npz"), (8, 16, 32)
    outputs = [oracle[f"logits_s{stride}"] for stride in strides]
    gradients = compute_gradients(
        oracle, outputs, oracle["input_hw"][::-1], "yolov3", oracle["anchors"], ignore_threshold=threshold_percent / 100
    )
    for gradient, stride in zip(gradients, strides, strict=True):
        np.testing.assert_allclose(gradient, oracle[f"grad_s{stride}_ignore{threshold_percent}"], atol=2e-5)


@pytest.mark.parametrize("images_seen", [0, 12_800])
def test_yolov2_loss_gradient_matches_darknet(images_seen):
    oracle = np.load(ORACLE_DIRECTORY / "loss_yolov2.npz")
    input_size, anchors = (13 * 32, 11 * 32), oracle["anchors"] * 32
    (gradient,) = compute_gradients(oracle, [oracle["logits"]], input_size, "yolov2", anchors, images_seen)
    np.testing.assert_allclose(gradient, oracle[f"grad_seen{images_seen}"], atol=2e-5)


def test_yolov1_loss_gradient_matches_darknet():
    oracle = np.load(ORACLE_DIRECTORY / "loss_yolov1.npz")
    (gradient,) = compute_gradients(oracle, [convert_yolov1_layout(oracle["outputs"])], 448, "yolov1")
    np.testing.assert_allclose(gradient, convert_yolov1_layout(oracle["grad"]), atol=2e-5)
