"""The life cycle of a run on the driver: open it, train, and publish the model."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pipelines.config.training import BaseTrainingConfig, PretrainConfig
from pipelines.data.dataset import PreparedDataset
from pipelines.data.preparation.cache import prepare_classification_dataset, prepare_dataset, validate_sources
from pipelines.data.ray_loader import warm_up_ray_data
from pipelines.runtime import cluster, console, resources
from pipelines.storage import filesystem
from pipelines.storage.locks import hold_lock
from pipelines.tracking import registry
from pipelines.tracking.client import create_client, get_or_create_experiment, resolve_tracking_uri
from pipelines.tracking.run_logger import RunLogger
from pipelines.training.allocation import WorkerAllocation, wait_for_workers
from pipelines.training.channel import EventChannel
from pipelines.training.full_disk import report_full_disk, reserve_disk_space
from pipelines.training.job import TrainingJob
from pipelines.training.launch import launch_workers
from pipelines.training.original_dataset import open_original_dataset, select_dataset
from pipelines.training.reporting import EventReporter, log_history, log_job
from pipelines.training.state import MODEL_PATH, RunOutcome, load_or_create_manifest, read_outcome
from yolo_core.errors import RunError, UserError
from yolo_core.images import SixteenBitRule


class OpenRun(NamedTuple):
    dataset: PreparedDataset
    run_logger: RunLogger
    sixteen_bit_rule: SixteenBitRule


@contextlib.contextmanager
def open_run(
    config: BaseTrainingConfig, run_name: str, run_directory: str, *, reserved_cpus: int | None = None
) -> Iterator[OpenRun]:
    """Validate the inputs, cheapest check first, and prepare the dataset. The block runs with Ray and MLflow open.

    Raises `UserError` if another live process has opened the run.
    `reserved_cpus` is passed to `cluster.connect`, and defaults to one CPU per worker.
    """
    if reserved_cpus is None:
        reserved_cpus = config.workers or 1
    _validate_sources(config, run_directory)
    filesystem.check_writable(config.storage)
    tracking_uri = resolve_tracking_uri(config.tracking_uri, config.storage)

    with (
        report_full_disk(config.storage, run_name),
        _lock_run(config.storage, run_name, run_directory),
        ThreadPoolExecutor(max_workers=1) as pool,
        contextlib.ExitStack() as stack,
    ):
        # Creating an SQLite database takes as long as starting Ray, so the two overlap. A server is checked first.
        pending_client = pool.submit(create_client, tracking_uri, config.storage)
        if not tracking_uri.startswith("sqlite"):
            pending_client.result()
        stack.enter_context(cluster.connect(reserved_cpus=reserved_cpus))
        warm_up_ray_data()
        client = pending_client.result()
        experiment_id = get_or_create_experiment(client, config.experiment, config.storage)
        resources.check_storage_from_every_node(config.storage)

        prepare = prepare_classification_dataset if isinstance(config, PretrainConfig) else prepare_dataset
        dataset = select_dataset(config, run_directory, prepare)
        settings = config.get_resume_invariant_settings()
        manifest = load_or_create_manifest(
            run_directory, dataset.manifest.fingerprint, settings, dataset.get_sixteen_bit_rule()
        )
        run_logger = RunLogger(client, experiment_id, manifest.key, run_name)
        console.print_status(f"run {run_name}, in {run_directory}")
        with run_logger.manage_run_status(config.wait_minutes), reserve_disk_space(run_directory):
            yield OpenRun(dataset, run_logger, manifest.sixteen_bit_rule)


def run_training(job: TrainingJob, run_logger: RunLogger) -> RunOutcome:
    """Train `job`, unless its run directory already contains an outcome. Raises `RunError` if the run failed."""
    log_job(run_logger, job)
    if outcome := read_outcome(job.run_directory):
        console.print_status(f"{job.run_directory} has already been trained")
    else:
        run_logger.mark_running()
        outcome = _train_with_reporting(job, run_logger)
    log_history(run_logger, outcome)
    if outcome.status == "failed":
        raise RunError(outcome.reason)
    return outcome


def publish_model(job: TrainingJob, run_logger: RunLogger, registered_name: str | None) -> str:
    """Log the best model of a finished job, register it if `registered_name` is given, and return its URI."""
    model_path = f"{job.run_directory}/{MODEL_PATH}"
    return run_logger.call_and_wait(
        lambda: registry.publish_model(run_logger.client, run_logger.run_id, model_path, registered_name),
        job.config.wait_minutes,
    )


def _validate_sources(config: BaseTrainingConfig, run_directory: str) -> None:
    try:
        validate_sources(config, is_classification=isinstance(config, PretrainConfig))
    except UserError:
        if not open_original_dataset(config, run_directory):  # an earlier release may have accepted the source
            raise


def _lock_run(storage_root: str, run_name: str, run_directory: str) -> contextlib.AbstractContextManager[None]:
    """The lock is outside `run_directory`, which is created only when the inputs have proved valid."""
    return hold_lock(
        f"{storage_root}/.locks{run_directory.removeprefix(storage_root)}.lock",
        f"--name {run_name}",
        timeout_seconds=0,
        on_wait=lambda: console.print_status(f"checking whether the previous process of {run_name} has ended"),
    )


def _train_with_reporting(job: TrainingJob, run_logger: RunLogger) -> RunOutcome:
    allocation = WorkerAllocation.from_config(job.config, job.plan.global_batch_size)
    channel = EventChannel()
    wait_for_workers(allocation, job.config.wait_minutes)
    with (
        console.track_progress("step", job.plan.total_steps) as update_progress,
        channel.dispatch_events(EventReporter(run_logger, job.plan.epochs, update_progress)),
    ):
        return launch_workers(job, allocation, channel)
