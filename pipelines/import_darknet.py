"""`yolo-ray import-darknet`: convert a model trained with darknet into a yolo-ray model."""

import hashlib
import secrets

from pipelines.config.result import CommandResult
from pipelines.config.training import ImportConfig
from pipelines.runtime.command import run_as_command
from pipelines.storage import filesystem, outputs
from pipelines.version import get_code_version
from yolo_core.darknet.cfg_reader import read_cfg
from yolo_core.darknet.weights import load_weights
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network
from yolo_core.spec import MODEL_FILE_NAME

_MLFLOW_TIMEOUT_MINUTES = 1


class ImportResult(CommandResult):
    arch: str
    classes: list[str]
    folder: str
    model_uri: str

    def format_summary(self) -> str:
        locations = ", or ".join(dict.fromkeys([self.folder, self.model_uri]))
        return f"Imported {self.arch} with {len(self.classes)} classes: {locations}"


@run_as_command
def import_darknet(config: ImportConfig) -> ImportResult:
    model_file = _read_darknet_model(config)
    spec, data = model_file.spec, model_file.to_bytes()

    digest = hashlib.sha256(data).hexdigest()[:12]
    output_directory = config.out or f"{config.storage}/imported/{spec.arch}-{digest}"
    overwrite = config.overwrite or not config.out  # the default directory is named by its content
    input_paths = [config.cfg, config.weights, config.names]
    with outputs.stage_outputs(
        output_directory, [MODEL_FILE_NAME], input_paths, overwrite=overwrite
    ) as staging_directory:
        filesystem.write_bytes(f"{staging_directory}/{MODEL_FILE_NAME}", data)

    model_path = f"{output_directory}/{MODEL_FILE_NAME}"
    model_uri = _register_model(model_path, config) if config.register_as else output_directory
    return ImportResult(arch=spec.arch, classes=spec.classes, folder=output_directory, model_uri=model_uri)


def _read_darknet_model(config: ImportConfig) -> ModelFile:
    spec = read_cfg(filesystem.read_input_text(config.cfg), filesystem.read_input_lines(config.names), config.cfg)
    network = build_network(spec)
    load_weights(network, filesystem.read_input_file(config.weights), config.weights)
    return ModelFile(spec.model_copy(update={"code_version": get_code_version()}), network.state_dict())


def _register_model(model_path: str, config: ImportConfig) -> str:
    """Log the model in a new MLflow run, register it, and return its URI."""
    # Importing MLflow takes seconds.
    from pipelines.tracking import registry
    from pipelines.tracking.client import create_client, get_or_create_experiment
    from pipelines.tracking.run_logger import RunLogger

    client = create_client(config.tracking_uri, config.storage)
    experiment_id = get_or_create_experiment(client, config.experiment, config.storage)
    run_logger = RunLogger(client, experiment_id, secrets.token_hex(16), f"import {config.register_as}")
    with run_logger.manage_run_status(_MLFLOW_TIMEOUT_MINUTES):
        run_logger.log_parameters(config.to_redacted_dict())
        return run_logger.call_and_wait(
            lambda: registry.publish_model(client, run_logger.run_id, model_path, config.register_as),
            _MLFLOW_TIMEOUT_MINUTES,
        )
