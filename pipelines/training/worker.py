"""A Ray Train worker: it sets up the device, the process group and the data loader, and runs the training loop."""

import errno
import functools
import os
import time
import traceback

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

from pipelines.data.loader import BatchLoader
from pipelines.data.ray_loader import load_batches_with_ray
from pipelines.runtime import resources
from pipelines.runtime.memory import format_out_of_memory_message
from pipelines.storage import filesystem
from pipelines.training.channel import EventChannel
from pipelines.training.context import WorkerContext
from pipelines.training.events import Event, StepCompleted
from pipelines.training.job import TrainingJob
from pipelines.training.loop import TrainingLoop
from pipelines.training.process_group import initialize_process_group
from yolo_core.errors import RunError, UserError
from yolo_core.images import configure_image_libraries

_STEP_EVENT_INTERVAL_SECONDS = 0.5
_CPU_BUFFER_BYTES = 128 << 20
_GPU_BUFFER_BYTES = 2 << 30
_MIN_LOCAL_CPU_FRACTION = 0.75


def run_worker(job: TrainingJob, channel: EventChannel, concurrent_trials: int) -> None:
    """Train as one rank. Ray Train restarts the workers after any exception; after a fatal one, they return at once."""
    if channel.get_fatal_error(job.run_directory):
        return
    try:
        context = _initialize_worker(job, channel, concurrent_trials)
        TrainingLoop(job, context).run()
    except Exception as error:
        if fatal_error := to_fatal_error(error):
            channel.set_fatal_error(job.run_directory, fatal_error)
        raise
    if distributed.is_initialized():
        distributed.destroy_process_group()


def to_fatal_error(error: Exception) -> Exception | None:
    """Return the error to show the user, or None if a restart may succeed, as after a lost peer, node or connection."""
    if isinstance(error, torch.OutOfMemoryError):
        return UserError(format_out_of_memory_message("--max-device-batch"))
    if filesystem.is_disk_full_error(error):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if isinstance(error, UserError | RunError):
        return error
    # The error of a Ray task is also an instance of its cause's class, so it can match both conditions.
    may_be_transient = isinstance(error, RuntimeError | OSError | ray.exceptions.RayError)
    is_deterministic = isinstance(error, FileNotFoundError | ValueError)
    if may_be_transient and not is_deterministic:
        return None
    return RunError("".join(traceback.format_exception(error)))


def _initialize_worker(job: TrainingJob, channel: EventChannel, concurrent_trials: int) -> WorkerContext:
    configure_image_libraries()
    train_context = ray.train.get_context()
    rank, world_size = train_context.get_world_rank(), train_context.get_world_size()
    local_world_size = train_context.get_local_world_size()

    device = _initialize_device(job.config.threads, local_world_size)
    if world_size > 1:
        initialize_process_group(rank, world_size, device)

    cluster_worker_count = world_size * max(concurrent_trials, 1)
    callbacks = _RayCallbacks(channel, job.run_directory, rank, is_trial=concurrent_trials > 0)
    return WorkerContext(
        rank=rank,
        world_size=world_size,
        device=device,
        load_batches=_create_batch_loader(device, cluster_worker_count, local_world_size),
        send_event=callbacks.send_event,
        report_metrics=ray.train.report,
        is_preempted=callbacks.is_preempted,
        is_pruned=callbacks.is_pruned,
    )


def _initialize_device(thread_count: int | None, local_world_size: int) -> torch.device:
    if ray.get_gpu_ids():
        device = ray.train.torch.get_device()
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        return device
    torch.set_num_threads(thread_count or resources.get_threads_per_worker(local_world_size))  # Ray's default is 1
    return torch.device("cpu")


def _create_batch_loader(device: torch.device, cluster_worker_count: int, local_world_size: int) -> BatchLoader:
    """Decoded images are larger than their files, so other nodes decode only if this one has too few CPUs."""
    if device.type == "cpu":  # one task decodes faster than a CPU trains
        return functools.partial(load_batches_with_ray, concurrency=1, buffer_bytes=_CPU_BUFFER_BYTES)

    local_cpus_per_worker = resources.get_current_node().resources["CPU"] / local_world_size
    cluster_cpus_per_worker = resources.get_cluster_resources()["CPU"] / cluster_worker_count
    on_current_node = local_cpus_per_worker >= _MIN_LOCAL_CPU_FRACTION * cluster_cpus_per_worker
    cpu_count = min(local_cpus_per_worker, cluster_cpus_per_worker) if on_current_node else cluster_cpus_per_worker
    return functools.partial(
        load_batches_with_ray,
        concurrency=max(1, int(cpu_count) - 1),  # one CPU is the worker's own
        buffer_bytes=_GPU_BUFFER_BYTES,
        on_current_node=on_current_node,
    )


class _RayCallbacks:
    """The callbacks of a `WorkerContext`, implemented with Ray Train and an `EventChannel`."""

    def __init__(self, channel: EventChannel, run_directory: str, rank: int, *, is_trial: bool) -> None:
        self._channel = channel
        self._run_directory = run_directory
        self._rank = rank
        self._is_trial = is_trial
        self._last_step_event_time = 0.0
        self._preemption_info: object = None

    def send_event(self, event: Event) -> None:
        if self._rank != 0:
            return
        if isinstance(event, StepCompleted):  # rate-limited, because it only updates the progress bar
            if time.monotonic() - self._last_step_event_time < _STEP_EVENT_INTERVAL_SECONDS:
                return
            self._last_step_event_time = time.monotonic()
        self._channel.send_event(self._run_directory, event)

    def is_preempted(self) -> bool:
        previous_info, self._preemption_info = self._preemption_info, ray.train.get_preemption_info()
        return self._preemption_info is not None and self._preemption_info != previous_info

    def is_pruned(self) -> bool:
        if not self._is_trial:
            return False
        # Only rank 0 asks, so that all ranks stop at the same step.
        return broadcast_from_rank_zero(self._rank == 0 and self._channel.is_pruned(self._run_directory))
