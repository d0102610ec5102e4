"""The events that rank 0 sends to the driver during training."""

from dataclasses import dataclass

from pipelines.training.state import MetricsRecord


@dataclass(frozen=True)
class TrainingStarted:
    """The workers have started or restarted."""

    step: int
    """The number of completed steps: 0, unless the workers resume from a checkpoint."""
    description: str
    """The world size, the device type and the step options."""


@dataclass(frozen=True)
class StepCompleted:
    step: int
    """The number of completed steps."""


@dataclass(frozen=True)
class ImageArtifact:
    """A visualization, stored both in the run directory and in the MLflow run."""

    name: str
    jpeg: bytes

    @property
    def path(self) -> str:
        return f"pictures/{self.name}"


@dataclass(frozen=True)
class Notice:
    """A message for the terminal."""

    message: str


type Event = TrainingStarted | StepCompleted | MetricsRecord | ImageArtifact | Notice
