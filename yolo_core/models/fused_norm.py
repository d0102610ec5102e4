"""Batch norm, leaky ReLU and a residual sum as one Triton operation, for training on a GPU.

All three are bound by memory bandwidth. Fused, the first two pass over the activations 8 times instead of 13, and save
one tensor for the backward pass instead of two. Unlike `torch.compile`'s, these kernels serve every image size.

A channels-last tensor is a matrix with a row for each pixel and a column for each channel. A program takes one block of
columns, and every n-th block of rows. The reductions run from the last row to the first, so each kernel starts with
the rows that its predecessor left in the L2 cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language import constexpr, tensor

_TILE_ELEMENTS = 2048
_MAX_BLOCK_COLUMNS = 64
_MAX_PROGRAM_COUNT = 1024  # several for each multiprocessor


def normalize_and_activate(x: Tensor, norm: nn.BatchNorm2d, slope: float, residual: Tensor | None = None) -> Tensor:
    """`leaky_relu(norm(x), slope) + residual` in training mode, for (B, C, H, W) tensors in 16 bits."""
    residual = None if residual is None else _to_channels_last(residual)
    return _FusedNorm.apply(_to_channels_last(x), residual, norm.weight, norm.bias, norm, slope)


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d, slope: float
    ) -> Tensor:
        grid, shape = _plan_launch(x)
        partial_sums, y = weight.new_empty(grid[1], 2, len(weight)), torch.empty_like(x)
        _reduce_inputs[grid](x, partial_sums, **shape)
        layer = partial_sums.sum(0), weight, bias
        ctx.constants, ctx.has_residual = (norm.eps, slope), residual is not None
        running_state = norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum
        _compute_outputs[grid](x, residual, y, *running_state, *layer, *ctx.constants, **shape)
        ctx.save_for_backward(x, *layer)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *layer = ctx.saved_tensors
        grid, shape = _plan_launch(x)
        dy = _to_channels_last(dy)
        partial_sums, dx = layer[0].new_empty(grid[1], 2, x.shape[1]), torch.empty_like(x)
        _reduce_gradients[grid](x, dy, partial_sums, *layer, *ctx.constants, **shape)
        gradient_sums = partial_sums.sum(0)
        _compute_input_gradients[grid](x, dy, dx, gradient_sums, *layer, *ctx.constants, **shape)
        bias_gradient, weight_gradient = gradient_sums
        return dx, dy if ctx.has_residual else None, weight_gradient, bias_gradient, None, None


def _plan_launch(x: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid of (column blocks, programs for each), and the shape arguments of every kernel."""
    column_count, row_count = x.shape[1], x.numel() // x.shape[1]
    block_columns = min(triton.next_power_of_2(column_count), _MAX_BLOCK_COLUMNS)
    block_rows = _TILE_ELEMENTS // block_columns
    column_block_count = triton.cdiv(column_count, block_columns)
    grid = column_block_count, min(triton.cdiv(row_count, block_rows), _MAX_PROGRAM_COUNT // column_block_count)
    return grid, {"row_count": row_count, "column_count": column_count, "ROWS": block_rows, "COLUMNS": block_columns}


_jit_kernel = triton.jit(do_not_specialize=["row_count"])


@triton.jit
def _get_columns(column_count: tensor, COLUMNS: constexpr) -> tuple[tensor, ...]:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    return columns, columns < column_count


@triton.jit
def _get_tile(
    start: tensor, row_count: tensor, column_count: tensor, ROWS: constexpr, COLUMNS: constexpr, IS_REVERSED: constexpr
) -> tuple[tensor, ...]:
    """The offsets and the mask of ROWS rows from `start`, counted from the last row if IS_REVERSED."""
    columns, column_mask = _get_columns(column_count, COLUMNS)
    rows = start + tl.arange(0, ROWS)
    mask = (rows < row_count)[:, None] & column_mask[None, :]
    if IS_REVERSED:
        rows = row_count - 1 - rows
    return rows.to(tl.int64)[:, None] * column_count + columns[None, :], mask


@triton.jit
def _load_sums(sums: tensor, column_count: tensor, COLUMNS: constexpr) -> tuple[tensor, ...]:
    """Both rows of a (2, C) tensor."""
    columns, mask = _get_columns(column_count, COLUMNS)
    return tl.load(sums + columns, mask, 0.0), tl.load(sums + column_count + columns, mask, 0.0)


@triton.jit
def _store_partial_sums(
    partial_sums: tensor, first: tensor, second: tensor, column_count: tensor, COLUMNS: constexpr
) -> None:
    columns, mask = _get_columns(column_count, COLUMNS)
    pointers = partial_sums + tl.program_id(1) * 2 * column_count + columns
    tl.store(pointers, tl.sum(first, 0), mask)
    tl.store(pointers + column_count, tl.sum(second, 0), mask)


@triton.jit
def _compute_affine(
    sums: tensor, weight: tensor, bias: tensor, eps: tensor, row_count: tensor, column_count: tensor, COLUMNS: constexpr
) -> tuple[tensor, ...]:
    """Each column's mean and variance, and the scale and shift of the whole normalization."""
    columns, mask = _get_columns(column_count, COLUMNS)
    value_sum, square_sum = _load_sums(sums, column_count, COLUMNS)
    mean = value_sum / row_count
    variance = tl.maximum(square_sum / row_count - mean * mean, 0.0, tl.PropagateNan.ALL)
    scale = tl.load(weight + columns, mask, 0.0) * tl.rsqrt(variance + eps)
    return mean, variance, scale, tl.load(bias + columns, mask, 0.0) - mean * scale


@_jit_kernel
def _reduce_inputs(
    x: tensor, partial_sums: tensor, row_count: tensor, column_count: tensor, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    value_sum, square_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        offsets, mask = _get_tile(start, row_count, column_count, ROWS, COLUMNS, True)
        value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        value_sum += value
        square_sum += value * value
    _store_partial_sums(partial_sums, value_sum, square_sum, column_count, COLUMNS)


@_jit_kernel
def _compute_outputs(
    x: tensor, residual: tensor, y: tensor, running_mean: tensor, running_var: tensor, batch_count: tensor,
    momentum: tensor, sums: tensor, weight: tensor, bias: tensor, eps: tensor, slope: tensor, row_count: tensor,
    column_count: tensor, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    mean, variance, scale, shift = _compute_affine(sums, weight, bias, eps, row_count, column_count, COLUMNS)
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        offsets, mask = _get_tile(start, row_count, column_count, ROWS, COLUMNS, False)
        value = tl.load(x + offsets, mask, 0.0).to(tl.float32) * scale + shift
        value = tl.where(value > 0, value, slope * value)
        if residual is not None:
            value += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
        tl.store(y + offsets, value, mask)
    if tl.program_id(1) == 0:
        columns, column_mask = _get_columns(column_count, COLUMNS)
        old_mean = tl.load(running_mean + columns, column_mask)
        old_variance = tl.load(running_var + columns, column_mask)
        unbiased_variance = variance * row_count / (row_count - 1)
        tl.debug_barrier()  # several threads hold each column, and all must read it before one writes
        tl.store(running_mean + columns, old_mean + momentum * (mean - old_mean), column_mask)
        tl.store(running_var + columns, old_variance + momentum * (unbiased_variance - old_variance), column_mask)
        if tl.program_id(0) == 0:
            tl.atomic_add(batch_count, 1)


@triton.jit
def _backpropagate_activation(
    x: tensor, dy: tensor, offsets: tensor, mask: tensor, scale: tensor, shift: tensor, slope: tensor
) -> tuple[tensor, ...]:
    """The input, and the gradient with respect to the activation's input."""
    value, gradient = tl.load(x + offsets, mask, 0.0).to(tl.float32), tl.load(dy + offsets, mask, 0.0).to(tl.float32)
    return value, tl.where(value * scale + shift > 0, gradient, slope * gradient)


@_jit_kernel
def _reduce_gradients(
    x: tensor, dy: tensor, partial_sums: tensor, sums: tensor, weight: tensor, bias: tensor, eps: tensor,
    slope: tensor, row_count: tensor, column_count: tensor, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    mean, variance, scale, shift = _compute_affine(sums, weight, bias, eps, row_count, column_count, COLUMNS)
    bias_gradient, weight_gradient = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        offsets, mask = _get_tile(start, row_count, column_count, ROWS, COLUMNS, True)
        value, gradient = _backpropagate_activation(x, dy, offsets, mask, scale, shift, slope)
        bias_gradient += gradient
        weight_gradient += gradient * (value - mean)
    _store_partial_sums(partial_sums, bias_gradient, weight_gradient * tl.rsqrt(variance + eps), column_count, COLUMNS)


@_jit_kernel
def _compute_input_gradients(
    x: tensor, dy: tensor, dx: tensor, gradient_sums: tensor, sums: tensor, weight: tensor, bias: tensor, eps: tensor,
    slope: tensor, row_count: tensor, column_count: tensor, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    mean, variance, scale, shift = _compute_affine(sums, weight, bias, eps, row_count, column_count, COLUMNS)
    bias_gradient, weight_gradient = _load_sums(gradient_sums, column_count, COLUMNS)
    mean_term, variance_term = bias_gradient / row_count, weight_gradient * tl.rsqrt(variance + eps) / row_count
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        offsets, mask = _get_tile(start, row_count, column_count, ROWS, COLUMNS, False)
        value, gradient = _backpropagate_activation(x, dy, offsets, mask, scale, shift, slope)
        tl.store(dx + offsets, scale * (gradient - mean_term - (value - mean) * variance_term), mask)
