"""Feature extractors. Layers are registered in the order in which darknet's weight files store them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolo_core.errors import UserError
from yolo_core.models.blocks import (
    ConvBlock,
    ConvSequence,
    LayerSpec,
    ResidualBlock,
    make_bottleneck_specs,
    scale_channels,
)


class Backbone(nn.Module):
    """Maps (B, 3, H, W) RGB in [0, 1] to a list of feature maps, finest first."""

    strides: tuple[int, ...]
    """The stride of each feature map. The last is 32."""
    channels: list[int]
    """The channel count of each feature map."""


def _build_pooled_stages(in_channels: int, stage_specs: list[list[LayerSpec]], width: float) -> nn.Sequential:
    """Return one `ConvSequence` for each stage, with a max-pool after all but the last."""
    stages = nn.Sequential()
    for index, layer_specs in enumerate(stage_specs):
        stage = ConvSequence(in_channels, layer_specs, width, has_pooling=index < len(stage_specs) - 1)
        stages.append(stage)
        in_channels = stage.out_channels
    return stages


class TinyDarknet(Backbone):
    strides = (16, 32)

    def __init__(self, width: float) -> None:
        super().__init__()
        fine_channels, middle_channels, coarse_channels = (scale_channels(count, width) for count in (256, 512, 1024))
        self.channels = [fine_channels, coarse_channels]
        self.early = _build_pooled_stages(3, [[(channels, 3)] for channels in (16, 32, 64, 128, 256)], width)
        self.middle = ConvBlock(fine_channels, middle_channels, 3)
        self.late = ConvBlock(middle_channels, coarse_channels, 3)

    def forward(self, images: Tensor) -> list[Tensor]:
        fine_features = self.early(images)
        x = self.middle(F.max_pool2d(fine_features, 2))
        x = F.pad(x, (0, 1, 0, 1), value=float("-inf"))  # darknet's stride-1 pool keeps the size
        x = F.max_pool2d(x, 2, stride=1)
        return [fine_features, self.late(x)]


class Darknet19(Backbone):
    strides = (16, 32)

    def __init__(self, width: float) -> None:
        super().__init__()
        self.channels = [scale_channels(512, width), scale_channels(1024, width)]
        *early_specs, late_specs = (
            [(channels, 3), *make_bottleneck_specs(channels, bottleneck_count)]
            for channels, bottleneck_count in ((32, 0), (64, 0), (128, 1), (256, 1), (512, 2), (1024, 2))
        )
        self.early = _build_pooled_stages(3, early_specs, width)
        self.late = ConvSequence(self.channels[0], late_specs, width)

    def forward(self, images: Tensor) -> list[Tensor]:
        fine_features = self.early(images)
        return [fine_features, self.late(F.max_pool2d(fine_features, 2))]


class Darknet53(Backbone):
    strides = (8, 16, 32)

    def __init__(self, width: float) -> None:
        super().__init__()
        channels = [scale_channels(count, width) for count in (32, 64, 128, 256, 512, 1024)]
        self.channels = channels[-3:]
        self.stem = ConvBlock(3, channels[0], 3)
        self.stages = nn.ModuleList()
        for in_channels, out_channels, depth in zip(channels[:-1], channels[1:], (1, 2, 8, 8, 4), strict=True):
            downsample = ConvBlock(in_channels, out_channels, 3, stride=2)
            residual_blocks = [ResidualBlock(out_channels) for _ in range(depth)]
            self.stages.append(nn.Sequential(downsample, *residual_blocks))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem(images)
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features[-3:]


class YoloV1Backbone(Backbone):
    """The first 20 convolutions of YOLOv1, which darknet calls Extraction."""

    strides = (32,)

    def __init__(self, width: float) -> None:
        super().__init__()
        stem_channels = scale_channels(64, width)
        stage_specs = [
            [(192, 3)],
            make_bottleneck_specs(256, 1) + make_bottleneck_specs(512, 1),
            make_bottleneck_specs(512, 4) + make_bottleneck_specs(1024, 1),
            make_bottleneck_specs(1024, 2),
        ]
        self.channels = [scale_channels(1024, width)]
        self.stem = ConvBlock(3, stem_channels, 7, stride=2, has_pooling=True)
        self.stages = _build_pooled_stages(stem_channels, stage_specs, width)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.stages(self.stem(images))]


class TimmBackbone(Backbone):
    """The last feature maps of a timm model. Its input normalization is saved with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, model_name: str, strides: tuple[int, ...], *, pretrained: bool) -> None:
        super().__init__()
        self.body = _create_timm_model(model_name, len(strides), pretrained=pretrained)
        if tuple(self.body.feature_info.reduction()) != strides:
            raise UserError(f"--backbone: the last feature maps of {model_name} do not have strides {list(strides)}")
        self.strides = strides
        self.channels = self.body.feature_info.channels()
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(self.body.pretrained_cfg[statistic]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body((images - self.mean) / self.std)


def _create_timm_model(model_name: str, level_count: int, *, pretrained: bool) -> Any:
    try:
        import timm
    except ImportError:
        raise UserError(f"the backbone {model_name} needs timm: install yolo-ray with its `timm` extra") from None
    try:
        return timm.create_model(
            model_name, pretrained=pretrained, features_only=True, out_indices=range(-level_count, 0)
        )
    except (RuntimeError, OSError) as error:
        raise UserError(f"--backbone: timm cannot load {model_name}: {error}") from None
