"""The sources of pretrained weights: a timm backbone, a darknet file or a yolo-ray model."""

import re
from dataclasses import dataclass
from typing import Literal

import torch

from pipelines.config.training import TrainConfig
from pipelines.inference.model_loading import read_model_file
from pipelines.runtime import console
from pipelines.storage import filesystem
from yolo_core.darknet.weights import read_darknet_weights
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network
from yolo_core.spec import ModelSpec
from yolo_core.training.transfer import transfer_weights

_DARKNET_SUFFIX = re.compile(r"\.(weights|conv\.\d+|backup)$")


@dataclass(frozen=True)
class InitialWeights:
    """Pretrained weights, before they are adapted to the classes of a dataset."""

    source: ModelFile
    includes_head: bool
    """If false, only the backbone of `source` is used."""

    @property
    def pretrained_part(self) -> Literal["backbone", "network"]:
        return "network" if self.includes_head else "backbone"

    @property
    def anchors(self) -> list[tuple[float, float]]:
        """The anchors that the head was trained with. Empty without a head."""
        return self.source.spec.anchors if self.includes_head else []

    def adapt_to_spec(self, spec: ModelSpec, seed: int) -> ModelFile:
        """Transfer the weights to a network for `spec`. `seed` initializes the weights that have no source."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = transfer_weights(self.source, spec, backbone_only=not self.includes_head)
        console.print_status(f"starting from pretrained weights: {self._describe_transfer(spec)}")
        return ModelFile(spec, network.state_dict(), training_images=self.source.training_images)

    def _describe_transfer(self, spec: ModelSpec) -> str:
        if not self.includes_head:
            return "the backbone"
        known_class_count = sum(name in self.source.spec.classes for name in spec.classes)
        return f"the whole network, with {known_class_count} of {len(spec.classes)} classes known"


def is_darknet_file(uri: str) -> bool:
    return bool(_DARKNET_SUFFIX.search(uri))


def load_timm_backbone(config: TrainConfig) -> InitialWeights:
    spec = _build_provisional_spec(config)
    network = build_network(spec, pretrained_backbone=True)
    return InitialWeights(ModelFile(spec, network.state_dict()), includes_head=False)


def load_darknet_file(uri: str, config: TrainConfig) -> InitialWeights:
    """The class names are read from the `.names` file with the same stem, if it exists."""
    names_uri = _DARKNET_SUFFIX.sub(".names", uri)
    classes = filesystem.read_input_lines(names_uri) if filesystem.path_exists(names_uri) else None
    spec = _build_provisional_spec(config, classes)
    source, includes_head = read_darknet_weights(filesystem.read_input_file(uri), uri, spec)
    return InitialWeights(source, includes_head)


def load_model[ConfigT: TrainConfig](model_uri: str, config: ConfigT) -> tuple[ConfigT, InitialWeights]:
    """Also returns `config` with the model's `arch`, `width` and `backbone` in place of those that it leaves unset."""
    source = read_model_file(model_uri, config).without_training_state()
    implied_settings = {
        "arch": source.spec.architecture.detector_name or source.spec.arch,
        "width": source.spec.width,
        "backbone": source.spec.backbone,
    }
    unset_names = implied_settings.keys() - config.model_fields_set
    config = config.with_changes(**{name: implied_settings[name] for name in unset_names})
    transfer_weights(source, _build_provisional_spec(config))  # raises UserError if the networks are incompatible
    return config, InitialWeights(source, includes_head=source.spec.arch == config.arch)


def _build_provisional_spec(config: TrainConfig, classes: list[str] | None = None) -> ModelSpec:
    """The network of `config`, before the dataset's classes and anchors are known."""
    return ModelSpec(**config.model_dump(include={"arch", "image_size", "width", "backbone"}), classes=classes or [""])
