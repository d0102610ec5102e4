"""Target assignment and the loss of each recipe."""

import pkgutil

from yolo_core.losses.base import Loss
from yolo_core.settings import Settings
from yolo_core.spec import ModelSpec


def build_loss(spec: ModelSpec, settings: Settings) -> Loss:
    """Return the loss of the spec's recipe. For a detector, `settings` must be `LossSettings`."""
    loss_class = pkgutil.resolve_name(spec.training_recipe.loss)
    return loss_class(spec, settings)
