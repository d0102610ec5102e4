"""The commands, on Ray and MLflow. Each is a function that takes its config."""

from typing import TYPE_CHECKING

from pipelines.runtime.environment import use_mlflow_defaults

if TYPE_CHECKING:
    from pathlib import Path

    from yolo_core.detector import Detector


def load_detector(model: "str | Path", **settings: object) -> "Detector":
    """Load a model directory, a checkpoint or an MLflow URI. Settings: device, precision, storage, tracking_uri."""
    from pipelines.inference import model_loading  # importing torch takes seconds

    with use_mlflow_defaults():
        return model_loading.load_detector(model, **settings)
