"""The base classes and elementwise functions of the losses."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolo_core.losses.targets import Targets
from yolo_core.settings import LossSettings


class Loss(nn.Module):
    """`build_loss` constructs each subclass with the arguments `(spec, settings)`."""

    term_names: tuple[str, ...]
    """The name of each element of the result. These are part of the logged metric names."""

    def forward(self, outputs: list[Tensor], targets: Targets, images_seen: Tensor) -> Tensor:
        """Return the weighted float32 loss terms, each summed over the batch.

        A sum, unlike a mean over positives, does not depend on how the batch is sharded. `images_seen` is a scalar:
        the number of images in all earlier steps.
        """
        raise NotImplementedError


class DetectionLoss(Loss):
    """Subclasses compute each term for all predictions and then mask it, so an empty batch has the same graph."""

    term_names = ("coord", "obj", "noobj", "class")

    def __init__(self, settings: LossSettings) -> None:
        super().__init__()
        self.settings = settings

    def weight_terms(self, box_loss: Tensor, object_loss: Tensor, no_object_loss: Tensor, class_loss: Tensor) -> Tensor:
        """Sum and weight each elementwise loss, and stack the results in the order of `term_names`."""
        return torch.stack(
            [
                self.settings.lambda_coord * box_loss.sum(),
                self.settings.lambda_obj * object_loss.sum(),
                self.settings.lambda_noobj * no_object_loss.sum(),
                self.settings.lambda_class * class_loss.sum(),
            ]
        )


def half_squared_error(error: Tensor) -> Tensor:
    return error.square() / 2


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """A float32 `F.one_hot` without its range check, which reads the values of `labels`."""
    return (labels[..., None] == torch.arange(num_classes, device=labels.device)).float()
