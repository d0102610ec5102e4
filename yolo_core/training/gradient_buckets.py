"""Data-parallel gradients: collected at fixed addresses, and summed over ranks while the backward pass continues.

`DistributedDataParallel` launches NCCL inside the backward pass, so a CUDA graph would capture the collectives. NCCL
then requires all ranks to capture and replay in lockstep, but their box counts and free memory differ. Here the
backward pass only records an event for each bucket. The collectives run outside the graph, and wait for those events.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, distributed

from yolo_core.training.flat_tensors import allocate_flat_like

_MIN_BUCKET_BYTES = 25 << 20


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.buffer, self._views = allocate_flat_like(parameters)
        self.pending_count = 0
        """How many of its parameters still wait for their final gradient."""
        needs_event = self.buffer.is_cuda and distributed.is_initialized()
        # An external event is recorded by each replay of a graph, and is visible outside it.
        self.filled_event = torch.cuda.Event(external=True) if needs_event else None

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """Move the gradients into the buffer. A parameter that the network does not use has none."""
        views, gradients = [], []
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.grad is not None:
                views.append(view)
                gradients.append(parameter.grad)
                parameter.grad = view
        if views:
            torch._foreach_copy_(views, gradients)
        self.pending_count = 0
        if self.filled_event:
            self.filled_event.record(torch.cuda.current_stream(self.buffer.device))

    def count_gradient(self, parameter: Tensor) -> None:
        if self.pending_count == 1:
            self.collect_gradients()
        elif self.pending_count:
            self.pending_count -= 1


class GradientBuckets:
    """The gradients of `parameters`, in this process or on one rank of the default process group."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._buckets = [_Bucket(group) for group in _group_by_size(parameters[::-1])]  # in the backward pass's order
        self._is_distributed = distributed.is_initialized()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(bucket.count_gradient)
            for bucket in self._buckets
            for parameter in bucket.parameters
        ]

    @property
    def buffers(self) -> list[Tensor]:
        return [bucket.buffer for bucket in self._buckets]

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def run_backward(self, loss: Tensor, *, is_last_microbatch: bool) -> None:
        """Accumulate the gradients of `loss`. The last microbatch fills each bucket as soon as it is complete."""
        for bucket in self._buckets:
            bucket.pending_count = len(bucket.parameters) if is_last_microbatch else 0
        loss.backward()
        for bucket in self._buckets:
            if bucket.pending_count:
                bucket.collect_gradients()

    def all_reduce(self) -> None:
        """Sum the filled buckets over all ranks, always in the same order. On a GPU the host does not wait."""
        if self._is_distributed:
            for work in [_start_all_reduce(bucket) for bucket in self._buckets]:
                work.wait()


def _start_all_reduce(bucket: _Bucket) -> distributed.Work:
    if not bucket.filled_event:
        return distributed.all_reduce(bucket.buffer, async_op=True)
    stream = _get_communication_stream(bucket.buffer.device)
    stream.wait_event(bucket.filled_event)
    with torch.cuda.stream(stream):
        return distributed.all_reduce(bucket.buffer, async_op=True)


@functools.cache
def _get_communication_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _group_by_size(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    for parameter in parameters:
        group.append(parameter)
        if sum(member.nbytes for member in group) >= _MIN_BUCKET_BYTES:
            yield group
            group = []
    if group:
        yield group
