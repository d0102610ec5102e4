"""Many tensors as views of one buffer, so that one kernel or one collective covers them all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ALIGNMENT = 64  # in elements; vectorized kernels need aligned addresses


class FlatState(NamedTuple):
    """The floating-point tensors of a network's `state_dict()`, as two 1-D buffers."""

    parameters: Tensor
    statistics: Tensor


def allocate_flat_like(templates: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A 1-D buffer of zeros, and a view of it with the shape and strides of each template."""
    lengths = [template.numel() + -template.numel() % _ALIGNMENT for template in templates]
    buffer = templates[0].new_zeros(sum(lengths))
    return buffer, split_like(buffer, lengths, templates)


def split_like(buffer: Tensor, lengths: Sequence[int], templates: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive chunks of `lengths` elements, each viewed with the shape and strides of its template."""
    chunks = buffer.view(-1).split(list(lengths))
    return [chunk.as_strided(t.shape, t.stride()) for chunk, t in zip(chunks, templates, strict=True)]


def flatten_state(network: nn.Module) -> FlatState:
    """Move the network's tensors into flat buffers. It must already have its final device and memory format."""
    stored_tensors = set(network.state_dict(keep_vars=True).values())
    statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point() and buffer in stored_tensors]
    return FlatState(_move_into_buffer(list(network.parameters())), _move_into_buffer(statistics))


@torch.no_grad()
def _move_into_buffer(tensors: Sequence[Tensor]) -> Tensor:
    buffer, views = allocate_flat_like(tensors)
    for tensor, view in zip(tensors, views, strict=True):
        tensor.data = view.copy_(tensor)
    return buffer
