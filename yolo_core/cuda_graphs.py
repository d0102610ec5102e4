"""CUDA graphs: one launch in place of the thousands for which a GPU would wait on Python."""

import functools
import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from yolo_core.errors import UserError

_MAX_GRAPH_COUNT = 64


class GraphRecorder:
    """Captures graphs that run one at a time, and therefore share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None

    def has_enough_memory(self) -> bool:
        """The pool keeps the peak memory of a call, and the eager call of each new shape needs as much again."""
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(self._device)
        required_copies = 2 if self._pool is None else 1
        return free_bytes > required_copies * torch.cuda.max_memory_allocated(self._device)

    def capture_graph[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Record `function` without running it. Each call of the result replays it into the same output tensors."""
        graph = torch.cuda.CUDAGraph()
        if self._pool is None:
            gc.collect()  # freeing an unreachable graph during a capture would invalidate the capture
            self._pool = torch.cuda.graph_pool_handle()
        stream = _get_capture_stream(self._device)
        try:
            # `thread_local` lets the prefetch thread upload batches during the capture.
            with (
                torch.cuda.device(self._device),
                torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"),
            ):
                outputs = function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(f"cannot capture this network as a CUDA graph; use --no-cuda-graphs.\n{error}") from error

        def replay_graph() -> T:
            graph.replay()
            return outputs

        return replay_graph


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)


class GraphedFunction[T]:
    """A function of CUDA tensors that is captured once for each set of input shapes, and then replayed.

    Its arguments are tensors, None, or tuples of those. It must not synchronize, and any other state that it reads
    must be constant or be updated in place.
    """

    def __init__(self, function: Callable[..., T], device: torch.device, eager_call_count: int = 1) -> None:
        """A shape is captured after `eager_call_count` eager calls, the first of which loads its kernels."""
        self._function, self._eager_call_count = function, eager_call_count
        self._recorder = GraphRecorder(device)
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[list[Tensor], Callable[[], T]]] = {}
        self._lock = threading.Lock()
        self.is_memory_limited = False
        """Whether free memory was too low for another graph, so that new shapes stay eager."""

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def __call__(self, *arguments: Any) -> T:
        tensors = _get_tensors(arguments)
        key = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        with self._lock:
            if key in self._graphs:
                static_tensors, replay = self._graphs[key]
                for static_tensor, tensor in zip(static_tensors, tensors, strict=True):
                    static_tensor.copy_(tensor)
                return tree_map_only(Tensor, Tensor.clone, replay())
            outputs = self._call_eagerly(arguments)
            self._call_counts[key] += 1
            if self._call_counts[key] == self._eager_call_count and self.graph_count < _MAX_GRAPH_COUNT:
                self._capture_shape(key, arguments)
            return outputs

    def _call_eagerly(self, arguments: tuple[Any, ...]) -> T:
        try:
            return self._function(*arguments)
        except torch.OutOfMemoryError:
            if not self._graphs:
                raise
        # A larger shape than any before, as after resuming a multi-scale run, needs the memory of the graphs.
        self._graphs.clear()
        self.is_memory_limited = True
        return self._function(*arguments)

    def _capture_shape(self, key: Hashable, arguments: tuple[Any, ...]) -> None:
        self.is_memory_limited = self.is_memory_limited or not self._recorder.has_enough_memory()
        if not self.is_memory_limited:
            static_arguments = tree_map_only(Tensor, Tensor.clone, arguments)
            replay = self._recorder.capture_graph(lambda: self._function(*static_arguments))
            self._graphs[key] = _get_tensors(static_arguments), replay


def _get_tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if leaf is not None]
