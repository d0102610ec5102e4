"""The networks, and the decoders that convert their outputs to boxes."""

import pkgutil

from yolo_core.models.backbones import TimmBackbone
from yolo_core.models.networks import Network
from yolo_core.spec import ModelSpec


def build_network(spec: ModelSpec, *, pretrained_backbone: bool = False) -> Network:
    """Return a randomly initialized network. With `pretrained_backbone`, a timm backbone's weights are downloaded."""
    backbone_class = pkgutil.resolve_name(spec.architecture.backbone)
    network_class = pkgutil.resolve_name(spec.architecture.network)
    if spec.backbone:
        backbone = TimmBackbone(spec.backbone, backbone_class.strides, pretrained=pretrained_backbone)
    else:
        backbone = backbone_class(spec.width)
    return network_class(backbone, spec)
