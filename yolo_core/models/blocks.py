"""The building blocks of all networks. Module attribute names are `state_dict` keys, so they are fixed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolo_core.models.winograd import WinogradConv2d

LEAKY_RELU_SLOPE = 0.1

type LayerSpec = tuple[int, int]
"""The `out_channels` at width 1 and the `kernel_size` of a `ConvBlock`."""


def scale_channels(channels: int, width: float) -> int:
    """Return `channels` × `width`, rounded to a positive multiple of 8 for vectorization."""
    return max(8, round(channels * width / 8) * 8)


def make_bottleneck_specs(channels: int, count: int) -> list[LayerSpec]:
    """Return `count` pairs of a 1×1 layer that halves `channels` and a 3×3 layer that restores them."""
    return [(channels // 2, 1), (channels, 3)] * count


class ConvBlock(nn.Module):
    """A convolution without bias, batch norm, leaky ReLU and an optional 2×2 max-pool."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, *, has_pooling: bool = False
    ) -> None:
        super().__init__()
        self.conv = WinogradConv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(out_channels)
        self.has_pooling = has_pooling
        self.fused_norm: Callable[[Tensor, Any, float, Tensor | None], Tensor] | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added after the activation. It must be None if the block has pooling."""
        x = self.conv(x)
        if self.fused_norm and self.norm.training:
            x = self.fused_norm(x, self.norm, LEAKY_RELU_SLOPE, residual)
            return F.max_pool2d(x, 2) if self.has_pooling else x
        x = self.norm(x)
        if self.has_pooling:  # the activation is monotonic, so pooling first gives the same result with less work
            x = F.max_pool2d(x, 2)
        x = F.leaky_relu(x, LEAKY_RELU_SLOPE, inplace=True)
        return x if residual is None else residual + x


class ConvSequence(nn.Sequential):
    """One `ConvBlock` for each layer spec, scaled by `width`. With `has_pooling`, the last block pools."""

    def __init__(
        self, in_channels: int, layer_specs: Sequence[LayerSpec], width: float, *, has_pooling: bool = False
    ) -> None:
        super().__init__()
        for index, (base_channels, kernel_size) in enumerate(layer_specs):
            out_channels = scale_channels(base_channels, width)
            is_last = index == len(layer_specs) - 1
            self.append(ConvBlock(in_channels, out_channels, kernel_size, has_pooling=has_pooling and is_last))
            in_channels = out_channels
        self.out_channels = in_channels


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(ConvBlock(channels, channels // 2, 1), ConvBlock(channels // 2, channels, 3))

    def forward(self, x: Tensor) -> Tensor:
        bottleneck, expansion = self.body
        return expansion(bottleneck(x), residual=x)


class SpatialPyramidPooling(nn.Module):
    """Concatenates max-pools of size 13, 9 and 5 with the input. Repeating the 5×5 pool gives the larger ones."""

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for _ in range(3):
            features.insert(0, F.max_pool2d(features[0], 5, stride=1, padding=2))
        return torch.cat(features, dim=1)


def space_to_depth(x: Tensor) -> Tensor:
    """Map (B, C, H, W) to (B, 4C, H/2, W/2) like darknet's `reorg`, whose order differs from `pixel_unshuffle`'s."""
    batch_size, channels, height, width = x.shape
    x = x.reshape(batch_size, channels // 4, height, 2, width, 2).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(batch_size, channels * 4, height // 2, width // 2)


def enable_fused_norm(network: nn.Module) -> None:
    """Train each `ConvBlock` with the fused kernels. They require a GPU that runs Triton, and 16-bit activations."""
    from yolo_core.models.fused_norm import normalize_and_activate  # Triton exists only on Linux

    for block in _find_unfolded_blocks(network).values():
        block.fused_norm = normalize_and_activate


def fold_batch_norm(network: nn.Module) -> None:
    """Merge the batch norm of each `ConvBlock` into its convolution, in place. `network` must be in eval mode."""
    for block in _find_unfolded_blocks(network).values():
        block.conv.weight, block.conv.bias = _compute_folded_weights(block)
        block.norm = nn.Identity()


def get_folded_state(network: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict()` that `network` would have after `fold_batch_norm`, without modifying it."""
    state = network.state_dict()
    for name, block in _find_unfolded_blocks(network).items():
        state[f"{name}.conv.weight"], state[f"{name}.conv.bias"] = _compute_folded_weights(block)
        for key in block.norm.state_dict():
            del state[f"{name}.norm.{key}"]
    return state


def _find_unfolded_blocks(network: nn.Module) -> dict[str, ConvBlock]:
    """Return the blocks that still have a batch norm, by module name."""
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, ConvBlock) and not isinstance(module.norm, nn.Identity)
    }


def _compute_folded_weights(block: ConvBlock) -> tuple[nn.Parameter, nn.Parameter]:
    norm: Any = block.norm
    statistics = norm.running_mean, norm.running_var, norm.eps
    return nn.utils.fuse_conv_bn_weights(block.conv.weight, None, *statistics, norm.weight, norm.bias)
