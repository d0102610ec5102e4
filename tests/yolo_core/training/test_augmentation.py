import dataclasses

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from yolo_core.settings import AugmentSettings
from yolo_core.structures import GroundTruth
from yolo_core.training.augmentation import (
    MIN_VISIBLE_FRACTION,
    apply_augmentation,
    sample_augmentation,
)

IMAGE_SIZE = 64
DISABLED_SETTINGS = dict.fromkeys(AugmentSettings.model_fields.keys() - {"train_on_difficult"}, 0)


def augment_batch(images, ground_truths, seed=0, **settings):
    content_boxes = np.tile([0, 8, IMAGE_SIZE, IMAGE_SIZE - 8], (len(ground_truths), 1))
    augmentation, transformed = sample_augmentation(
        ground_truths,
        content_boxes,
        IMAGE_SIZE,
        AugmentSettings(**DISABLED_SETTINGS | settings),
        np.random.default_rng(seed),
    )
    return apply_augmentation(torch.from_numpy(images), augmentation).permute(0, 2, 3, 1).numpy() * 255, transformed


def make_single_box_images(seed):
    """Three images, each with a box filled in the channel of its label."""
    rng = np.random.default_rng(seed)
    images, ground_truths = np.zeros((3, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8), []
    for label in range(3):
        (x, y), (w, h) = rng.integers(8, 30, 2), rng.integers(10, 26, 2)
        images[label, y : y + h, x : x + w, label] = 255
        ground_truths.append(GroundTruth.from_boxes([[x, y, x + w, y + h]], [label]))
    return images, ground_truths


def test_disabled_augmentation_is_the_identity():
    images = np.random.default_rng(0).integers(0, 256, (3, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    ground_truths = make_single_box_images(0)[1]
    pixels, transformed = augment_batch(images, ground_truths)
    np.testing.assert_allclose(pixels, images, atol=0.05)
    assert all((after.boxes == before.boxes).all() for after, before in zip(transformed, ground_truths, strict=True))


@given(st.integers(0, 10_000))
def test_transformed_boxes_bound_their_transformed_pixels(seed):
    pixels, transformed = augment_batch(*make_single_box_images(seed), seed, mosaic=0.7, scale=0.5, shift=0.3, flip=0.5)
    for image, ground_truth in zip(pixels, transformed, strict=True):
        outside_boxes = image > 200
        for (x1, y1, x2, y2), label in zip(ground_truth.boxes.round().astype(int), ground_truth.labels, strict=True):
            assert (image[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1, label] > 200).all()
            outside_boxes[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1, label] = False
        if (
            ground_truth.boxes.shape == (1, 4)
            and (ground_truth.boxes > 1).all()
            and (ground_truth.boxes < IMAGE_SIZE - 1).all()
        ):
            assert (
                outside_boxes.sum() < 3 * MIN_VISIBLE_FRACTION * (26 * 1.5) ** 2
            )  # only barely visible objects lose their box


def test_flip_mirrors_pixels_and_boxes():
    images, ground_truths = make_single_box_images(1)
    pixels, transformed = augment_batch(images, ground_truths, flip=1)
    np.testing.assert_allclose(pixels, images[:, :, ::-1], atol=0.05)
    x1, y1, x2, y2 = ground_truths[0].boxes[0]
    assert transformed[0].boxes.tolist() == [[IMAGE_SIZE - x2, y1, IMAGE_SIZE - x1, y2]]


def test_mixup_keeps_pixels_and_boxes_of_both_images():
    pixels, transformed = augment_batch(*make_single_box_images(2), mixup=1)
    assert sorted(transformed[1].labels) == [0, 1]
    assert 60 < pixels[1, ..., 0].max() < 195 and pixels[1, ..., 2].max() < 1


def test_hue_and_saturation_change_colors_but_not_grays():
    images = np.full((1, IMAGE_SIZE, IMAGE_SIZE, 3), 90, np.uint8)
    images[:, :, :32] = (150, 100, 50)
    for settings in ({"hue": 0.2}, {"saturation": 0.9}):
        pixels, _ = augment_batch(images, [GroundTruth.from_boxes([], [])], **settings)
        np.testing.assert_allclose(pixels[0, 30, 50], 90, atol=0.05)
        assert np.abs(pixels[0, 30, 10] - (150, 100, 50)).max() > 5


def test_difficult_boxes_become_crowds_if_not_trained_on():
    images, ground_truths = make_single_box_images(0)
    ground_truths[0] = dataclasses.replace(ground_truths[0], difficult=np.array([True]))
    assert not augment_batch(images, ground_truths)[1][0].crowd[0]
    assert augment_batch(images, ground_truths, train_on_difficult=False)[1][0].crowd[0]
