"""3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), which needs a quarter of the multiplications.

cuDNN has this built in. For fp32 on a CPU, torch has only direct convolution, and wide layers are compute-bound.
Each 6×6 input tile and each kernel is transformed to 36 values. In that domain the convolution is 36 matrix products,
whose results are transformed back to 4×4 output tiles.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolo_core.models.aligned_conv import AlignedConv2d

_INPUT_TILE_SIZE = 6
_OUTPUT_TILE_SIZE = 4
_MIN_CHANNELS = 64  # with fewer input channels, the tile transforms cost more than they save
_MIN_TILE_COUNT = 96  # with fewer tiles, the kernel transform costs more than it saves


def _build_2d_transform(rows: list[list[float]], divisor: int = 1) -> Tensor:
    """Return the matrix that applies the 1-D transform `rows / divisor` to both axes of a flattened tile."""
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu") / divisor
    return torch.kron(matrix, matrix).float()


_INPUT_TRANSFORM = _build_2d_transform(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = _build_2d_transform(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], divisor=24
)
_OUTPUT_TRANSFORM = _build_2d_transform(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


class WinogradConv2d(AlignedConv2d):
    """Uses Winograd's algorithm where it is faster. Assumes `padding=kernel_size // 2`, no dilation and one group."""

    def forward(self, x: Tensor) -> Tensor:
        if should_use_winograd(self, x):
            return winograd_conv2d(x, self.weight, self.bias)
        return super().forward(x)


def should_use_winograd(conv: nn.Conv2d, x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # compiled and exported graphs need the standard op
        return False
    is_fp32_on_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_wide_3x3 = conv.kernel_size == (3, 3) and conv.stride == (1, 1) and conv.in_channels >= _MIN_CHANNELS
    return is_fp32_on_cpu and is_wide_3x3 and x[:, 0].numel() >= _MIN_TILE_COUNT * _OUTPUT_TILE_SIZE**2


def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Equal to `F.conv2d(x, weight, bias, padding=1)` for a 3×3 `weight`, to about five significant digits."""
    output = _WinogradFunction.apply(x, weight)
    return output if bias is None else output + bias[:, None, None]


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        tiles = _apply_transform(_INPUT_TRANSFORM, _extract_tiles(x, _INPUT_TILE_SIZE))  # (36, T, C_in)
        kernels = _apply_transform(_KERNEL_TRANSFORM, weight.permute(2, 3, 0, 1).flatten(0, 1))  # (36, C_out, C_in)
        ctx.save_for_backward(tiles, kernels)
        output_tiles = _apply_transform(_OUTPUT_TRANSFORM, _multiply_batched(tiles, kernels.mT))
        return _merge_tiles(output_tiles, x.shape)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        tiles, kernels = ctx.saved_tensors
        grad_products = _apply_transform(_OUTPUT_TRANSFORM.T, _extract_tiles(grad_output, _OUTPUT_TILE_SIZE))
        grad_kernels = _apply_transform(_KERNEL_TRANSFORM.T, _multiply_batched(grad_products.mT, tiles))
        grad_tiles = _apply_transform(_INPUT_TRANSFORM.T, _multiply_batched(grad_products, kernels))
        grad_weight = grad_kernels.unflatten(0, (3, 3)).permute(2, 3, 0, 1)
        return _merge_tiles(grad_tiles, grad_output.shape), grad_weight


def _apply_transform(matrix: Tensor, values: Tensor) -> Tensor:
    """Multiply `matrix` with the first dimension of `values`."""
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])


def _multiply_batched(left_matrices: Tensor, right_matrices: Tensor) -> Tensor:
    """Equal to `torch.bmm`, which on a CPU is a third slower than this loop."""
    products = left_matrices.new_empty(len(left_matrices), left_matrices.shape[1], right_matrices.shape[2])
    for left, right, product in zip(left_matrices, right_matrices, products, strict=True):
        torch.mm(left, right, out=product)
    return products


def _extract_tiles(x: Tensor, tile_size: int) -> Tensor:
    """Map (B, C, H, W) to (tile_size², T, C). The T tiles have a stride of 4, so 6×6 tiles overlap."""
    channels, height, width = x.shape[1:]
    stride = _OUTPUT_TILE_SIZE
    margin = (tile_size - stride) // 2
    padding = (0, 0, margin, margin + -width % stride, margin, margin + -height % stride)
    padded = F.pad(x.permute(0, 2, 3, 1), padding)
    tiles = padded.unfold(1, tile_size, stride).unfold(2, tile_size, stride)  # (B, rows, columns, C, size, size)
    return tiles.permute(4, 5, 0, 1, 2, 3).reshape(tile_size**2, -1, channels)


def _merge_tiles(tiles: Tensor, shape: torch.Size) -> Tensor:
    """The adjoint of `_extract_tiles`: map (tile_size², T, C) to (B, C, H, W), with B, H and W from `shape`."""
    batch_size, _, height, width = shape
    stride = _OUTPUT_TILE_SIZE
    tile_size = math.isqrt(len(tiles))
    tiles = tiles.view(tile_size, tile_size, batch_size, math.ceil(height / stride), math.ceil(width / stride), -1)
    tiles = tiles.permute(2, 3, 0, 4, 1, 5)  # (B, rows, size, columns, size, C)
    if tile_size == _INPUT_TILE_SIZE:
        tiles = _sum_overlaps(tiles)
    image = tiles.reshape(batch_size, stride * tiles.shape[1], stride * tiles.shape[3], -1)
    margin = (tile_size - stride) // 2
    return image[:, margin : margin + height, margin : margin + width].contiguous().permute(0, 3, 1, 2)


def _sum_overlaps(tiles: Tensor) -> Tensor:
    """Accumulate overlapping (B, rows, 6, columns, 6, C) tiles into (B, rows + 1, 4, columns + 1, 4, C)."""
    batch_size, row_count, _, column_count, _, channels = tiles.shape
    summed = tiles.new_zeros(batch_size, row_count + 1, 4, column_count + 1, 4, channels)
    summed[:, :-1, :, :-1] = tiles[:, :, :4, :, :4]
    summed[:, 1:, :2, :-1] += tiles[:, :, 4:, :, :4]
    summed[:, :-1, :, 1:, :2] += tiles[:, :, :4, :, 4:]
    summed[:, 1:, :2, 1:, :2] += tiles[:, :, 4:, :, 4:]
    return summed
