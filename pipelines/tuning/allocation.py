"""How concurrent trials divide the cluster's CPUs and GPUs."""

import dataclasses
import math

from pipelines.config.training import TuneConfig
from pipelines.runtime import resources
from pipelines.runtime.environment import is_embedded
from pipelines.training.allocation import WorkerAllocation
from yolo_core.errors import UserError

_OVERHEAD_CPUS_PER_TRIAL = 2  # one for the trial's driver, and one for decoding


def count_reserved_cpus(config: TuneConfig) -> int:
    """Return the logical CPUs that an embedded Ray needs in addition to the machine's.

    They suffice for `--concurrent-trials`, or by default for one worker on each physical core.
    """
    worker_count = config.workers or 1
    default_concurrency = max(1, resources.get_cpu_count(physical=True) // worker_count)
    concurrency = min(config.concurrent_trials or default_concurrency, config.trials)
    required_cpus = concurrency * (worker_count + _OVERHEAD_CPUS_PER_TRIAL)
    return max(required_cpus - resources.get_cpu_count(), 0)


def allocate_trials(config: TuneConfig, global_batch_size: int) -> WorkerAllocation:
    """Return the workers of one trial, and the number of concurrent trials. Raises UserError if they do not fit."""
    allocation = WorkerAllocation.from_config(config, global_batch_size)
    trial_resources = _scale_resources(allocation.resources_per_worker, allocation.max_workers)
    trial_resources["CPU"] += _OVERHEAD_CPUS_PER_TRIAL
    max_concurrency = resources.count_fitting_bundles(trial_resources, resources.get_cluster_resources())

    min_concurrency = config.concurrent_trials or 1
    may_autoscale = config.device == "gpu" and not is_embedded()
    if min_concurrency > max_concurrency and not may_autoscale:
        trial_noun = "trials" if min_concurrency > 1 else "trial"
        required_resources = resources.format_resources(_scale_resources(trial_resources, min_concurrency))
        raise UserError(
            f"{min_concurrency} {trial_noun} at once × ({allocation.max_workers} for workers + 1 for the trial's "
            f"driver + 1 for decoding) CPUs need {required_resources}, but {resources.describe_cluster_resources()}. "
            "Lower --concurrent-trials or --workers, or add nodes"
        )
    concurrency = config.concurrent_trials or max(max_concurrency, 1)
    return dataclasses.replace(allocation, concurrent_trials=min(concurrency, config.trials))


def select_thread_count(config: TuneConfig, allocation: WorkerAllocation) -> int | None:
    """Return each trial's `threads`. By default, the CPU workers of all concurrent trials divide the cores equally."""
    if allocation.use_gpu or config.threads:
        return config.threads
    total_worker_count = allocation.max_workers * allocation.concurrent_trials
    workers_per_node = math.ceil(total_worker_count / len(resources.get_live_nodes()))
    return resources.get_threads_per_worker(workers_per_node)


def _scale_resources(amounts: dict[str, float], factor: int) -> dict[str, float]:
    return {resource_name: amount * factor for resource_name, amount in amounts.items()}
