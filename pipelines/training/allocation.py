"""The number of workers in a run, and the resources of each."""

from dataclasses import dataclass
from typing import Self

from pipelines.config.training import BaseTrainingConfig
from pipelines.runtime import console, resources
from yolo_core.errors import UserError

_MIN_IMAGES_PER_WORKER = 8  # batch norm and mosaic operate on one worker's shard


@dataclass(frozen=True)
class WorkerAllocation:
    """The data-parallel workers of one run. Training continues with `min_workers` if nodes are lost."""

    min_workers: int
    max_workers: int
    resources_per_worker: dict[str, float]
    concurrent_trials: int = 0
    """The number of such runs that share the cluster in a sweep; 0 outside a sweep."""

    @classmethod
    def from_config(cls, config: BaseTrainingConfig, global_batch_size: int) -> Self:
        """Resolve `config.device` and `config.workers` against the resources of the connected cluster."""
        config.check_batch_size(global_batch_size)
        cluster_resources = resources.get_cluster_resources()
        use_gpu = resources.should_use_gpu(config.device, cluster_resources)
        gpu_count = int(cluster_resources.get("GPU", 0)) if use_gpu else 0
        max_workers = config.workers or max(min(gpu_count, global_batch_size // _MIN_IMAGES_PER_WORKER), 1)

        if max_workers > 1 and global_batch_size < max_workers * _MIN_IMAGES_PER_WORKER:
            console.print_status(
                f"note: {max_workers} workers share a batch of {global_batch_size}; "
                f"at least {_MIN_IMAGES_PER_WORKER} images per worker are recommended"
            )
        if config.sync_batch_norm and not use_gpu:
            raise UserError("--sync-batch-norm needs GPUs")
        if use_gpu and max_workers > 1 and config.gpus_per_worker < 1:
            raise UserError("the workers of one run cannot share a GPU; use --workers 1 or omit --gpus-per-worker")

        resources_per_worker = {"CPU": 1.0, "GPU": config.gpus_per_worker} if use_gpu else {"CPU": 1.0}
        return cls(config.min_workers or max_workers, max_workers, resources_per_worker)

    @property
    def use_gpu(self) -> bool:
        return "GPU" in self.resources_per_worker


def wait_for_workers(allocation: WorkerAllocation, timeout_minutes: float) -> None:
    """Block until the cluster can place `allocation.min_workers` workers. Raises `UserError` on timeout."""
    resources.wait_for_resources(allocation.min_workers, allocation.resources_per_worker, timeout_minutes)
