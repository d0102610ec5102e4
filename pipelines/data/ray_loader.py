"""Loading batch requests with Ray Data, on the current node or anywhere in the cluster.

Each worker builds its own Ray Dataset from the training plan. With Ray Train's `datasets=`, the batches would depend
on the worker count, and a run could not resume at an exact step.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from pipelines.data.loader import BatchRequest, LoadedBatch, decode_batch
from pipelines.runtime import cluster, ray_compat, resources
from yolo_core.images import configure_image_libraries
from yolo_core.iterators import prefetch_in_thread

_BATCHES_PER_DATASET = 1000  # Ray Data plans all tasks of a dataset up front, so a long run is a sequence of datasets
_BYTES_PER_TASK = 24 << 20
_IMAGES_PER_TASK = 128


def load_batches_with_ray(
    requests: Iterable[BatchRequest], *, concurrency: int, buffer_bytes: int, on_current_node: bool = True
) -> Iterator[LoadedBatch]:
    """A `BatchLoader` that runs up to `concurrency` decoding tasks at a time.

    The images are read-only views of the object store, of which at most `buffer_bytes` are used.
    """
    cluster.disable_ray_data_output()
    task_options = resources.get_local_task_options() if on_current_node else {}
    for segment in prefetch_in_thread(itertools.batched(requests, _BATCHES_PER_DATASET)):
        dataset = _build_dataset(segment, concurrency, buffer_bytes, task_options)
        blocks = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        rows = (row for block in blocks for row in zip(block["batch_index"], block["pixels"], strict=True))
        for request, (batch_index, pixels) in zip(segment, rows, strict=True):
            assert batch_index.as_py() == request.batch_index, f"expected batch {request.batch_index}: {batch_index}"
            yield request, np.frombuffer(pixels.as_buffer(), np.uint8).reshape(request.shape)


def warm_up_ray_data() -> None:
    """Start a decoding process and Ray Data's internal actors, without waiting for them."""
    ray.remote(**resources.get_local_task_options())(_execute_trivial_dataset).remote()


def _execute_trivial_dataset() -> None:
    cluster.disable_ray_data_output()
    ray.data.from_items([0]).take()


def _build_dataset(
    requests: Sequence[BatchRequest], concurrency: int, buffer_bytes: int, task_options: dict[str, Any]
) -> ray.data.Dataset:
    datasource = _BatchDatasource(requests)
    dataset = ray.data.read_datasource(datasource, override_num_blocks=1, concurrency=concurrency, **task_options)
    ray_compat.install_backpressure_sleep(dataset)
    options = dataset.context.execution_options
    options.preserve_order = True
    options.resource_limits = options.resource_limits.copy(object_store_memory=buffer_bytes)
    return dataset


class _BatchDatasource(ray.data.Datasource):
    """One row per request, with the columns `batch_index` and `pixels`."""

    def __init__(self, requests: Sequence[BatchRequest]) -> None:
        super().__init__()
        self._read_tasks = [_create_read_task(group) for group in _group_requests(requests)]

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[ray.data.ReadTask]:
        return self._read_tasks

    def estimate_inmemory_data_size(self) -> None:
        return None


def _group_requests(requests: Sequence[BatchRequest]) -> list[list[BatchRequest]]:
    """Group consecutive small batches, to amortize the fixed cost of a task."""
    requests_by_task: dict[int, list[BatchRequest]] = {}
    cumulative_cost = 0.0  # in tasks
    for request in requests:
        cumulative_cost += max(request.byte_count / _BYTES_PER_TASK, len(request.byte_ranges) / _IMAGES_PER_TASK)
        requests_by_task.setdefault(int(cumulative_cost), []).append(request)
    return list(requests_by_task.values())


def _create_read_task(requests: list[BatchRequest]) -> ray.data.ReadTask:
    byte_count = sum(request.byte_count for request in requests)
    metadata = BlockMetadata(num_rows=len(requests), size_bytes=byte_count, input_files=None, exec_stats=None)
    return ray.data.ReadTask(functools.partial(_read_block, requests), metadata)


def _read_block(requests: list[BatchRequest]) -> Iterator[pa.Table]:
    """The body of a decoding task."""
    configure_image_libraries()
    pixels = pa.chunked_array([_view_as_binary_array(decode_batch(request)) for request in requests])
    yield pa.table({"batch_index": [request.batch_index for request in requests], "pixels": pixels})


def _view_as_binary_array(padded_images: np.ndarray) -> pa.Array:
    """Wrap a contiguous uint8 array as an Arrow array with one binary value, without copying."""
    offsets = pa.py_buffer(np.array([0, padded_images.size], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(padded_images)])
