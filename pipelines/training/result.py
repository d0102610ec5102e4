"""The result of `train` and `pretrain`."""

from typing import Self

from pipelines.config.result import CommandResult
from pipelines.runtime.redaction import redact_credentials
from pipelines.tracking.client import format_ui_command
from pipelines.tracking.run_logger import RunLogger
from pipelines.training.reporting import format_metrics_summary
from pipelines.training.state import RunOutcome


class TrainResult(CommandResult):
    name: str
    run_id: str
    model_uri: str
    folder: str
    """The run directory."""
    steps: int
    images_per_second: float
    metrics: dict[str, float]
    """The validation metrics of the best model."""
    tracking_uri: str

    @classmethod
    def from_outcome(
        cls, outcome: RunOutcome, run_name: str, run_directory: str, run_logger: RunLogger, model_uri: str
    ) -> Self:
        return cls(
            name=run_name,
            run_id=run_logger.run_id,
            model_uri=model_uri,
            folder=run_directory,
            steps=outcome.progress.step,
            images_per_second=outcome.progress.images_per_second,
            metrics=outcome.progress.best,
            tracking_uri=redact_credentials(run_logger.client.tracking_uri),
        )

    def format_summary(self) -> str:
        model_locations = dict.fromkeys([f"{self.folder}/model", self.model_uri])  # equal for a classifier
        lines = [
            f"Trained {self.name} at {self.images_per_second:.1f} images/s: {format_metrics_summary(self.metrics)}",
            f"  model     {', or '.join(model_locations)}",
            f"  pictures  {self.folder}/pictures",
            f"  MLflow    {format_ui_command(self.tracking_uri)}",
        ]
        return "\n".join(lines)
