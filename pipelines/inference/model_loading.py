"""Loading of a model from a model directory, a checkpoint or an MLflow URI."""

from pathlib import Path

import torch
from pydantic import ValidationError

from pipelines.config.base import MLFLOW_SCHEMES, Config, format_validation_error, to_absolute_path
from pipelines.config.inference import DetectorSettings, LoadConfig
from pipelines.storage import filesystem
from yolo_core.detector import Detector
from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile
from yolo_core.spec import MODEL_FILE_NAME

_MODEL_SUBDIRECTORIES = ("", "model/", "artifacts/")  # in a model directory, a run directory and an MLflow model


def load_detector(model: str | Path, **settings: object) -> Detector:
    """Load `model` for inference. `settings` are fields of `LoadConfig`."""
    try:
        config = LoadConfig.model_validate(settings | {"model": model})
    except ValidationError as error:
        raise UserError(format_validation_error(error)) from None
    return build_detector(read_model_file(config.model, config), config)


def read_model_file(model_uri: str, config: Config) -> ModelFile:
    """Read the weights and the spec. Code that is stored with an MLflow model is never executed."""
    if model_uri.startswith(MLFLOW_SCHEMES):
        return _read_from_mlflow(model_uri, config)
    return _read_from_storage(model_uri)


def build_detector(model_file: ModelFile, settings: DetectorSettings) -> Detector:
    if settings.device == "gpu" and not torch.cuda.is_available():
        raise UserError("--device gpu: this machine has no CUDA device; omit --device")
    device = "cpu" if settings.device == "cpu" else None
    network = model_file.build_network()
    return Detector(network, model_file.spec, device, settings.precision, cuda_graphs=settings.cuda_graphs)


def _read_from_mlflow(model_uri: str, config: Config) -> ModelFile:
    from pipelines.tracking import registry  # importing MLflow takes a second
    from pipelines.tracking.client import create_client

    client = create_client(config.tracking_uri, config.storage)
    return ModelFile.from_bytes(registry.download_model(client, model_uri), model_uri)


def _read_from_storage(model_uri: str) -> ModelFile:
    root = to_absolute_path(model_uri)
    candidate_paths = [root, *(f"{root}/{subdirectory}{MODEL_FILE_NAME}" for subdirectory in _MODEL_SUBDIRECTORIES)]
    try:
        for path in candidate_paths:
            if filesystem.is_file(path):
                return ModelFile.from_bytes(filesystem.read_bytes(path), path)
    except OSError as error:
        raise UserError(f"cannot read the model {model_uri}: {error}\nCheck the path and its permissions.") from None
    raise UserError(f"no model at {model_uri}; pass a model directory, a checkpoint or a URI such as models:/NAME/1")
