"""Resolving `--weights` and `--backbone`. The driver imports torch only if one of them is given."""

from typing import TYPE_CHECKING

from pipelines.config.training import TrainConfig

if TYPE_CHECKING:
    from pipelines.training.pretrained import InitialWeights


def load_initial_weights[ConfigT: TrainConfig](config: ConfigT) -> "tuple[ConfigT, InitialWeights | None]":
    """Return `config` with the network settings that its pretrained weights imply, and those weights, if any.

    Raises `UserError` if the weights do not match the network, before anything is started.
    """
    if not config.weights and not config.backbone:
        return config, None

    from pipelines.training import pretrained  # imports torch

    if not config.weights:
        return config, pretrained.load_timm_backbone(config)
    if pretrained.is_darknet_file(config.weights):
        return config, pretrained.load_darknet_file(config.weights, config)
    return pretrained.load_model(config.weights, config)
