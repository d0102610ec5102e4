"""Reporting a run to MLflow and the terminal, on the driver."""

from collections.abc import Callable, Sequence

import yaml

from pipelines.data.dataset import PreparedDataset
from pipelines.runtime import console
from pipelines.tracking.run_logger import RunLogger
from pipelines.training.events import Event, ImageArtifact, Notice, StepCompleted, TrainingStarted
from pipelines.training.job import TrainingJob, get_effective_settings
from pipelines.training.state import MetricsRecord, RunOutcome

_SUMMARY_LABELS = {"ap": "COCO AP", "ap50": "AP50", "top1": "top-1", "top5": "top-5"}


def format_metrics_summary(metrics: dict[str, float]) -> str:
    """Format the main validation metrics on one line, for example "COCO AP 0.412  AP50 0.655"."""
    return "  ".join(f"{label} {metrics[name]:.3f}" for name, label in _SUMMARY_LABELS.items() if name in metrics)


def log_job(run_logger: RunLogger, job: TrainingJob) -> None:
    """Log the job's settings, dataset and code version."""
    run_logger.log_parameters(get_effective_settings(job.config, job.plan) | {"anchors": job.spec.anchors})
    run_logger.log_file("config.yaml", yaml.safe_dump(job.config.to_redacted_dict()).encode())
    log_dataset(run_logger, job.dataset, job.config.data)
    run_logger.set_tag("code_version", job.spec.code_version or "")


def log_dataset(run_logger: RunLogger, dataset: PreparedDataset, source_uris: Sequence[str]) -> None:
    run_logger.log_dataset(dataset.directory, dataset.manifest.fingerprint, source_uris)


def log_event(run_logger: RunLogger, event: Event) -> None:
    """Log metrics and images. Other events are for the terminal only."""
    if isinstance(event, MetricsRecord):
        run_logger.log_metrics(event.step, event.metrics)
    elif isinstance(event, ImageArtifact):
        run_logger.log_file(event.path, event.jpeg)


def log_history(run_logger: RunLogger, outcome: RunOutcome) -> None:
    """Log the metrics that MLflow did not receive during training. `RunLogger` skips the others."""
    for record in outcome.progress.history:
        run_logger.log_metrics(record.step, record.metrics)


class EventReporter:
    """The handler for `EventChannel.dispatch_events` that forwards one run's events to MLflow and the terminal."""

    def __init__(self, run_logger: RunLogger, epoch_count: int, update_progress: Callable[[int, str], None]) -> None:
        self._run_logger = run_logger
        self._epoch_count = epoch_count
        self._update_progress = update_progress
        self._first_step = 0  # records up to this step are resent from a checkpoint, and are not printed again
        self._recent_loss = ""
        self._speed = ""

    def __call__(self, run_directory: str, event: Event) -> None:
        log_event(self._run_logger, event)
        match event:
            case TrainingStarted(step, description):
                self._first_step = step
                action = f"resuming at step {step}" if step else "training"
                console.print_status(f"{action} on {description}")
            case Notice(message):
                console.print_status(message)
            case StepCompleted(step):
                self._update_progress(step, f"{self._recent_loss}  {self._speed}".strip())
            case MetricsRecord(metrics={"loss/total": loss, "speed/images_per_second": images_per_second}):
                self._recent_loss, self._speed = f"loss {loss:.3f}", f"{images_per_second:.1f} images/s"
            case MetricsRecord(step=step, metrics={"epoch": epoch} as metrics) if step > self._first_step:
                self._print_validation(epoch, metrics)

    def _print_validation(self, epoch: float, mlflow_metrics: dict[str, float]) -> None:
        metrics = {name.removeprefix("val/").removeprefix("coco_"): value for name, value in mlflow_metrics.items()}
        summary = format_metrics_summary(metrics)
        if "loss/epoch_mean" in metrics:
            summary += f"  loss {metrics['loss/epoch_mean']:.3f}"
        console.print_status(f"epoch {epoch:.0f}/{self._epoch_count}  {summary}  {self._speed}")
