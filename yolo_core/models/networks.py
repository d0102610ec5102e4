"""YOLOv1, v2 and v3, and the classifier that pretrains their backbones.

Attribute names are `state_dict` keys. The order of registration is the order of a darknet weights file.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolo_core.models.aligned_conv import AlignedConv2d
from yolo_core.models.backbones import Backbone
from yolo_core.models.blocks import (
    LEAKY_RELU_SLOPE,
    ConvBlock,
    ConvSequence,
    SpatialPyramidPooling,
    make_bottleneck_specs,
    scale_channels,
    space_to_depth,
)
from yolo_core.spec import ModelSpec

_INITIAL_OBJECTNESS_LOGIT = -4.5


class Network(nn.Module):
    """Maps (B, 3, H, W) RGB in [0, 1] to a list of undecoded outputs, finest level first.

    `build_network` constructs each subclass with the arguments `(backbone, spec)`.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone


class PredictionConv(AlignedConv2d):
    """The last layer of a level. For each anchor, its channels are x, y, w, h, objectness and the classes."""

    bias: nn.Parameter

    def __init__(self, in_channels: int, num_anchors: int, num_classes: int) -> None:
        super().__init__(in_channels, num_anchors * (5 + num_classes), kernel_size=1)
        self.num_anchors = num_anchors
        # Initialize to the prior probabilities, or the first steps only learn that most cells are background.
        anchor_bias = [0, 0, 0, 0, _INITIAL_OBJECTNESS_LOGIT] + [-math.log(num_classes)] * num_classes
        with torch.no_grad():
            self.bias.copy_(torch.tensor(anchor_bias * num_anchors))


def _build_prediction_conv(in_channels: int, spec: ModelSpec) -> PredictionConv:
    return PredictionConv(in_channels, spec.architecture.anchors_per_level, len(spec.classes))


class _PyramidLevel(nn.Module):
    """One level of a feature pyramid. `lateral` transforms the coarser level's features; the coarsest has none."""

    def __init__(self, lateral: nn.Module | None, trunk: nn.Module, head: ConvSequence, spec: ModelSpec) -> None:
        super().__init__()
        self.lateral = lateral
        self.trunk = trunk
        self.head = head
        self.output = _build_prediction_conv(head.out_channels, spec)

    def forward(self, features: Tensor, coarser_features: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return this level's output, and the features for the next finer level."""
        if self.lateral is not None:
            upsampled_features = F.interpolate(self.lateral(coarser_features), scale_factor=2)
            features = torch.cat([upsampled_features, features], dim=1)
        features = self.trunk(features)
        return self.output(self.head(features)), features


class _FeaturePyramidNetwork(Network):
    levels: nn.ModuleList
    """Coarsest first."""

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = []
        coarser_features = None
        for level, features in zip(self.levels, reversed(self.backbone(images)), strict=True):
            output, coarser_features = level(features, coarser_features)
            outputs.append(output)
        return outputs[::-1]


class YoloV3(_FeaturePyramidNetwork):
    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone)
        fine_channels, middle_channels, coarse_channels = backbone.channels
        top_trunk = self._build_top_trunk(coarse_channels, spec.width)
        top_head = ConvSequence(scale_channels(512, spec.width), [(1024, 3)], spec.width)
        self.levels = nn.ModuleList([_PyramidLevel(None, top_trunk, top_head, spec)])
        for backbone_channels, base_channels in ((middle_channels, 512), (fine_channels, 256)):
            lateral_channels = scale_channels(base_channels // 2, spec.width)
            lateral = ConvBlock(scale_channels(base_channels, spec.width), lateral_channels, 1)
            trunk = self._build_trunk(lateral_channels + backbone_channels, base_channels, spec.width)
            head = ConvSequence(trunk.out_channels, [(base_channels, 3)], spec.width)
            self.levels.append(_PyramidLevel(lateral, trunk, head, spec))

    def _build_top_trunk(self, in_channels: int, width: float) -> nn.Module:
        return self._build_trunk(in_channels, 1024, width)

    @staticmethod
    def _build_trunk(in_channels: int, base_channels: int, width: float, bottleneck_count: int = 2) -> ConvSequence:
        layer_specs = [*make_bottleneck_specs(base_channels, bottleneck_count), (base_channels // 2, 1)]
        return ConvSequence(in_channels, layer_specs, width)


class YoloV3Spp(YoloV3):
    """YOLOv3 with spatial pyramid pooling in the trunk of its coarsest level."""

    def _build_top_trunk(self, in_channels: int, width: float) -> nn.Module:
        before_pooling = self._build_trunk(in_channels, 1024, width, bottleneck_count=1)
        after_pooling = self._build_trunk(4 * before_pooling.out_channels, 1024, width, bottleneck_count=1)
        return nn.Sequential(before_pooling, SpatialPyramidPooling(), after_pooling)


class YoloV3Tiny(_FeaturePyramidNetwork):
    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone)
        fine_channels, coarse_channels = backbone.channels
        coarse_trunk = ConvSequence(coarse_channels, [(256, 1)], spec.width)
        coarse_head = ConvSequence(coarse_trunk.out_channels, [(512, 3)], spec.width)
        coarse_level = _PyramidLevel(None, coarse_trunk, coarse_head, spec)
        lateral = ConvSequence(coarse_trunk.out_channels, [(128, 1)], spec.width)
        fine_head = ConvSequence(lateral.out_channels + fine_channels, [(256, 3)], spec.width)
        fine_level = _PyramidLevel(lateral, nn.Identity(), fine_head, spec)
        self.levels = nn.ModuleList([coarse_level, fine_level])


class YoloV2(Network):
    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone)
        fine_channels, coarse_channels = backbone.channels
        self.trunk = ConvSequence(coarse_channels, [(1024, 3), (1024, 3)], spec.width)
        self.lateral = ConvSequence(fine_channels, [(64, 1)], spec.width)
        self.head = ConvSequence(4 * self.lateral.out_channels + self.trunk.out_channels, [(1024, 3)], spec.width)
        self.output = _build_prediction_conv(self.head.out_channels, spec)

    def forward(self, images: Tensor) -> list[Tensor]:
        fine_features, coarse_features = self.backbone(images)
        passthrough_features = space_to_depth(self.lateral(fine_features))
        features = torch.cat([passthrough_features, self.trunk(coarse_features)], dim=1)
        return [self.output(self.head(features))]


class YoloV1(Network):
    """Has one (B, S, S, 10 + num_classes) output: x, y, √w, √h and confidence of two boxes, then the classes."""

    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone)
        num_classes = len(spec.classes)
        trunk_channels = scale_channels(1024, spec.width)
        hidden_features = scale_channels(4096, spec.width)
        self.grid_size = math.ceil(spec.image_size / 64)
        cell_count = self.grid_size**2
        self.trunk = nn.Sequential(
            ConvBlock(backbone.channels[-1], trunk_channels, 3),
            ConvBlock(trunk_channels, trunk_channels, 3, stride=2),
            ConvSequence(trunk_channels, [(1024, 3), (1024, 3)], spec.width),
        )
        self.hidden = nn.Linear(trunk_channels * cell_count, hidden_features)
        self.dropout = nn.Dropout(0.5)
        self.output = nn.Linear(hidden_features, cell_count * (10 + num_classes))
        # Initialize to centered, medium-sized boxes with zero confidence, and uniform class probabilities.
        cell_bias = [0.5, 0.5, 0.4, 0.4, 0] * 2 + [1 / num_classes] * num_classes
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias.copy_(torch.tensor(cell_bias).repeat(cell_count))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.trunk(self.backbone(images)[-1])
        x = F.leaky_relu(self.hidden(features.flatten(1)), LEAKY_RELU_SLOPE)
        x = self.output(self.dropout(x))
        return [x.unflatten(1, (self.grid_size, self.grid_size, -1))]


class Classifier(Network):
    """Has one output: (B, num_classes) logits."""

    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone)
        self.output = nn.Conv2d(backbone.channels[-1], len(spec.classes), kernel_size=1)

    def forward(self, images: Tensor) -> list[Tensor]:
        pooled_features = self.backbone(images)[-1].mean((2, 3), keepdim=True)
        return [self.output(pooled_features).flatten(1)]
