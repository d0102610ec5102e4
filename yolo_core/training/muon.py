"""Muon (Jordan et al., 2024): step along the momentum, with its singular values made nearly equal.

It is applied to groups of 64 filters, through their small Gram matrix, which makes it cheap enough for a CPU.
Unlike `torch.optim.Muon`, it takes convolution kernels, and skips a step without synchronizing.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from yolo_core.training.flat_tensors import split_like

_FILTER_GROUP_SIZE = 64
_ADAM_UPDATE_RMS = 0.2  # of a typical Adam update at a learning rate of 1, so that one learning rate suits both
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5


class _KernelStack:
    """Kernels whose filter groups have one shape, so that one batched matrix product serves them all."""

    def __init__(self, kernels: list[Tensor], group_shape: tuple[int, int]) -> None:
        self.kernels = kernels
        element_count = sum(kernel.numel() for kernel in kernels)
        self.momentum = kernels[0].new_zeros(element_count).view(-1, *group_shape)
        """(groups, filters, weights per filter)."""

    def split_by_kernel(self, stacked: Tensor) -> list[Tensor]:
        """A view for each kernel, of a tensor with the shape of `momentum`."""
        return split_like(stacked, [kernel.numel() for kernel in self.kernels], self.kernels)


class Muon(torch.optim.Optimizer):
    """For 4-D convolution kernels. Like torch's fused optimizers, it obeys `found_inf` and `grad_scale`."""

    found_inf: Tensor | None = None
    grad_scale: Tensor | None = None

    def __init__(
        self, param_groups: Sequence[dict[str, Any]], lr: float = 0.02, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(param_groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._stacks_by_group = [_stack_by_shape(group["params"]) for group in self.param_groups]
        for stacks in self._stacks_by_group:
            for stack in stacks:
                for kernel, momentum_buffer in zip(stack.kernels, stack.split_by_kernel(stack.momentum), strict=True):
                    self.state[kernel]["momentum_buffer"] = momentum_buffer

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy into the existing momentum buffers, which are views of the stacks."""
        buffers = {kernel: state["momentum_buffer"] for kernel, state in self.state.items()}
        super().load_state_dict(state_dict)
        for kernel, buffer in buffers.items():
            self.state[kernel]["momentum_buffer"] = buffer.copy_(self.state[kernel]["momentum_buffer"])

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, stacks in zip(self.param_groups, self._stacks_by_group, strict=True):
            kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
            if not kernels:
                continue
            gradients = [kernel.grad for kernel in kernels]
            buffers = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
            # With lr=0, fused SGD only unscales the gradients and updates the momentum.
            self._run_fused_sgd(kernels, gradients, buffers, momentum=group["momentum"], grad_scale=self.grad_scale)
            updates = _compute_updates(stacks)
            ordered_updates = [updates[kernel] for kernel in kernels]
            self._run_fused_sgd(kernels, ordered_updates, [], lr=group["lr"], weight_decay=group["weight_decay"])

    def _run_fused_sgd(
        self, kernels: list[Tensor], gradients: list[Tensor], buffers: list[Any], **options: Any
    ) -> None:
        defaults: dict[str, Any] = {"lr": 0.0, "momentum": 0.0, "weight_decay": 0.0, "dampening": 0.0}
        fixed: dict[str, Any] = {"nesterov": False, "maximize": False, "fused": True, "found_inf": self.found_inf}
        sgd(kernels, gradients, buffers or [None] * len(kernels), **defaults | options | fixed)


def compute_newton_schulz_transform(gram: Tensor) -> Tensor:
    """From a batch of X @ X.T, the matrices Q for which Q @ X has X's singular vectors, and singular values near 1."""
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    identity = torch.eye(gram.shape[-1], device=gram.device)
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    gram, transform = gram / squared_norm, identity * squared_norm.rsqrt()
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        factor = gram.baddbmm(gram, gram, beta=linear, alpha=quadratic).add_(identity, alpha=constant)
        gram, transform = factor @ gram @ factor, factor @ transform
    return transform


def _stack_by_shape(kernels: list[Tensor]) -> list[_KernelStack]:
    kernels_by_shape = defaultdict(list)
    for kernel in kernels:
        kernels_by_shape[math.gcd(len(kernel), _FILTER_GROUP_SIZE), kernel[0].numel()].append(kernel)
    return [_KernelStack(members, group_shape) for group_shape, members in kernels_by_shape.items()]


def _compute_updates(stacks: list[_KernelStack]) -> dict[Tensor, Tensor]:
    """Each kernel's orthogonalized momentum. Stacks with equal filter counts share one Newton-Schulz iteration."""
    stacks_by_filter_count = defaultdict(list)
    for stack in stacks:
        stacks_by_filter_count[stack.momentum.shape[1]].append(stack)
    updates: dict[Tensor, Tensor] = {}
    for members in stacks_by_filter_count.values():
        grams = torch.cat([stack.momentum @ stack.momentum.mT for stack in members])
        transforms = compute_newton_schulz_transform(grams).split([len(stack.momentum) for stack in members])
        for stack, transform in zip(members, transforms, strict=True):
            scale = _ADAM_UPDATE_RMS * math.sqrt(max(stack.momentum.shape[1:]))
            updates.update(zip(stack.kernels, stack.split_by_kernel((scale * transform) @ stack.momentum), strict=True))
    return updates
