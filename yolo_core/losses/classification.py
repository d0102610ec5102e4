"""The loss for pretraining a backbone as a classifier."""

from torch import Tensor
from torch.nn import functional as F

from yolo_core.losses.base import Loss
from yolo_core.losses.targets import Targets
from yolo_core.settings import Settings
from yolo_core.spec import ModelSpec

_LABEL_SMOOTHING = 0.1


class ClassificationLoss(Loss):
    """Cross-entropy. Each image has one box, which covers the image and gives its label."""

    term_names = ("class",)

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__()

    def forward(self, outputs: list[Tensor], targets: Targets, images_seen: Tensor) -> Tensor:
        logits, labels = outputs[0].float(), targets.labels[:, 0]
        image_losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=_LABEL_SMOOTHING)
        return (image_losses * targets.valid_mask[:, 0]).sum()[None]
