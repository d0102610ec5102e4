"""Running a job on Ray Train, from a process that does not import torch."""

import functools
import signal
import uuid
from collections.abc import Sequence

from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig, TrainingFailedError, UserCallback
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from pipelines.data.ray_loader import warm_up_ray_data
from pipelines.runtime import cluster, console, ray_compat
from pipelines.runtime.environment import freeze_gc_after_imports
from pipelines.runtime.memory import GLIBC_MALLOC_ENV, format_out_of_memory_message
from pipelines.storage import filesystem
from pipelines.training.allocation import WorkerAllocation
from pipelines.training.channel import EventChannel
from pipelines.training.job import TrainingJob
from pipelines.training.state import RunOutcome, read_outcome
from yolo_core.errors import RunError


def launch_workers(
    job: TrainingJob, allocation: WorkerAllocation, channel: EventChannel, callbacks: Sequence[UserCallback] = ()
) -> RunOutcome:
    """Train `job` to its outcome. After a lost worker or node, restart up to `job.config.retries` times."""
    trainer = DataParallelTrainer(
        functools.partial(_import_and_run_worker, job, channel, allocation.concurrent_trials),
        backend_config=_BackendConfig(),
        scaling_config=_build_scaling_config(allocation),
        run_config=_build_run_config(job, callbacks),
    )
    try:
        with cluster.preserve_signal_handler(signal.SIGINT), ray_compat.use_driver_defaults():
            trainer.fit()
    except TrainingFailedError as error:
        raise channel.get_fatal_error(job.run_directory) or _to_run_error(error) from None

    outcome = read_outcome(job.run_directory)
    if outcome is None:  # the restarted workers returned early after a fatal error, or Ray Train handled Ctrl-C
        raise channel.get_fatal_error(job.run_directory) or KeyboardInterrupt
    return outcome


def _import_and_run_worker(job: TrainingJob, channel: EventChannel, concurrent_trials: int) -> None:
    """The entry point of each worker process."""
    with console.use_verbosity(job.config.verbose):
        warm_up_ray_data()
        with freeze_gc_after_imports():
            from pipelines.training.worker import run_worker  # only workers import torch

        run_worker(job, channel, concurrent_trials)


def _build_scaling_config(allocation: WorkerAllocation) -> ScalingConfig:
    min_workers, max_workers = allocation.min_workers, allocation.max_workers
    return ScalingConfig(
        num_workers=max_workers if min_workers == max_workers else (min_workers, max_workers),  # type: ignore[arg-type]
        use_gpu=allocation.use_gpu,
        resources_per_worker=allocation.resources_per_worker,
    )


def _build_run_config(job: TrainingJob, callbacks: Sequence[UserCallback]) -> RunConfig:
    storage_filesystem, storage_path = filesystem.resolve_uri(f"{job.run_directory}/ray")  # Ray would parse a URI
    return RunConfig(  # type: ignore[call-arg]  # `ray.train` exports the V2 classes, but mypy resolves those of V1
        name=uuid.uuid4().hex[:8],  # unique, so that the job resumes from its own checkpoints and not from Ray's
        storage_filesystem=storage_filesystem,
        storage_path=storage_path,
        failure_config=FailureConfig(max_failures=job.config.retries),
        worker_runtime_env={"env_vars": GLIBC_MALLOC_ENV},  # the workers' decoding tasks inherit it
        callbacks=list(callbacks),  # type: ignore[arg-type]
        logging_config=LoggingConfig(log_level=cluster.get_ray_log_level(job.config.verbose)),
    )


def _to_run_error(error: TrainingFailedError) -> RunError:
    message = str(error)
    if "memory" in message:
        message += "\nProbable cause: " + format_out_of_memory_message("--max-device-batch", resource="a node")
    return RunError(message)


class _Backend(Backend):
    """Runs in Ray Train's controller. The workers create their own process group, in `process_group`."""

    share_cuda_visible_devices = True  # NCCL needs access to the other GPUs of the node

    def on_start(self, worker_group: object, backend_config: BackendConfig) -> None:
        ray_compat.register_exit_alarm()


class _BackendConfig(BackendConfig):
    """Replaces `TorchConfig`, which would import torch in the driver and the controller."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend
