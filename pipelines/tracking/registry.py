"""Logging, registration and download of models in MLflow.

MLflow resolves a models:/ URI with its global tracking URI, and creates ./mlflow.db if that is unset.
This module therefore resolves such URIs itself, with the client that it is passed.
"""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import mlflow
from botocore.exceptions import BotoCoreError, ClientError
from mlflow.entities import LoggedModelOutput
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, Object, Property

import yolo_core
from pipelines.runtime.redaction import redact_credentials
from pipelines.storage import filesystem
from pipelines.tracking.client import get_database_path
from pipelines.tracking.relocation import find_moved_artifacts
from yolo_core.errors import RunError, UserError
from yolo_core.spec import MODEL_FILE_NAME, ModelSpec, read_spec

_REQUIRED_PACKAGES = (
    "mlflow",
    "numpy",
    "opencv-python-headless",
    "pandas",
    "pillow",
    "pydantic",
    "safetensors",
    "torch",
    "torchvision",
)
"""Must cover everything that `pyfunc_model.py` imports, directly or through `yolo_core.detector`."""
_TAGGED_SPEC_FIELDS = {"arch", "recipe", "image_size", "dataset_fingerprint", "code_version", "score_threshold"}
_VERSION_URI = re.compile(r"models:/(?P<name>[^/]+)(?:/(?P<version>\d+|latest)|@(?P<alias>[^/@]+))")
_LOGGED_MODEL_URI = re.compile(r"models:/(?P<model_id>m-[0-9a-f]+)")
_RUN_URI = re.compile(r"runs:/(?P<run_id>[^/]+)(/.*)?")


def publish_model(client: mlflow.MlflowClient, run_id: str, model_path: str, name: str | None) -> str:
    """Log the model of a run, register it if `name` is set, and return its URI. Idempotent."""
    model_data = filesystem.read_bytes(model_path)
    spec = read_spec(model_data, model_path)
    model_id = _find_logged_model_id(client, run_id) or _log_model(client, run_id, model_data, spec)
    if name is None:
        return f"models:/{model_id}"
    version = _register_model(client, run_id, model_id, name, spec)
    return format_version_uri(version.name, version.version)


def format_version_uri(model_name: str, version: str) -> str:
    return f"models:/{model_name}/{version}"


def find_version(client: mlflow.MlflowClient, uri: str) -> ModelVersion:
    """Return the registered version that `uri` currently refers to."""
    match = _VERSION_URI.fullmatch(uri)
    if not match:
        raise UserError(f"{uri} is not a registered version; pass models:/NAME/VERSION or models:/NAME@ALIAS")
    name, version, alias = match.groups()
    with translate_mlflow_errors(client, f"cannot find {uri}"):
        if version and version != "latest":
            return client.get_model_version(name, version)
        return client.get_model_version_by_alias(name, alias or "latest")


def download_model(client: mlflow.MlflowClient, uri: str) -> bytes:
    """Return the contents of the model file that a models:/ or runs:/ URI refers to."""
    with translate_mlflow_errors(client, f"cannot load {uri}"), tempfile.TemporaryDirectory() as directory:
        artifact_uri = _resolve_artifact_uri(client, uri)
        if database_path := get_database_path(client.tracking_uri):
            artifact_uri = find_moved_artifacts(artifact_uri, database_path)
        file_uri = f"{artifact_uri}/artifacts/{MODEL_FILE_NAME}"
        try:
            path = mlflow.artifacts.download_artifacts(file_uri, dst_path=directory, tracking_uri=client.tracking_uri)
        except (MlflowException, OSError, BotoCoreError, ClientError) as error:
            message = f"cannot read {file_uri}: {error}\nCheck that {uri} is a yolo-ray model and is accessible."
            raise UserError(redact_credentials(message)) from None
        return Path(path).read_bytes()


@contextlib.contextmanager
def translate_mlflow_errors(client: mlflow.MlflowClient, message_prefix: str) -> Iterator[None]:
    """Raise an `MlflowException` as a `UserError` if its HTTP status is below 500, and as a `RunError` otherwise."""
    try:
        yield
    except MlflowException as error:
        error_type = UserError if error.get_http_status_code() < 500 else RunError
        message = (
            f"{message_prefix} in {client.tracking_uri}: {error.message}\nCheck the name, --tracking-uri and --storage."
        )
        raise error_type(redact_credentials(message)) from None


def _find_logged_model_id(client: mlflow.MlflowClient, run_id: str) -> str | None:
    outputs = client.get_run(run_id).outputs
    return outputs.model_outputs[0].model_id if outputs and outputs.model_outputs else None


def _log_model(client: mlflow.MlflowClient, run_id: str, model_data: bytes, spec: ModelSpec) -> str:
    """Return the id of the new logged model."""
    experiment_id = client.get_run(run_id).info.experiment_id
    model_id = client.create_logged_model(experiment_id, "detector", run_id).model_id
    with tempfile.TemporaryDirectory() as directory:
        pyfunc_directory = _save_pyfunc(model_data, spec, Path(directory))
        client.log_model_artifacts(model_id, str(pyfunc_directory))
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])  # last, because it marks the model as logged
    return model_id


def _register_model(
    client: mlflow.MlflowClient, run_id: str, model_id: str, name: str, spec: ModelSpec
) -> ModelVersion:
    """Return the run's version of the registered model `name`, creating either if it does not exist."""
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    for version in client.search_model_versions(f"run_id = '{run_id}'"):
        if version.name == name:
            return version
    artifact_uri = client.get_logged_model(model_id).artifact_location
    tags = spec.metrics | spec.model_dump(include=_TAGGED_SPEC_FIELDS, exclude_none=True)
    return client.create_model_version(name, artifact_uri, run_id, tags, model_id=model_id)


def _resolve_artifact_uri(client: mlflow.MlflowClient, uri: str) -> str:
    """Return the URI of the directory that contains the model's files."""
    if match := _RUN_URI.fullmatch(uri):
        model_id = _find_logged_model_id(client, match["run_id"])
        if not model_id:
            raise UserError(f"the run {match['run_id']} has no model; the model is logged when training ends")
        return str(client.get_logged_model(model_id).artifact_location)
    if match := _LOGGED_MODEL_URI.fullmatch(uri):
        return str(client.get_logged_model(match["model_id"]).artifact_location)
    version = find_version(client, uri)
    return str(client.get_model_version_download_uri(version.name, version.version))


def _save_pyfunc(model_data: bytes, spec: ModelSpec, working_directory: Path) -> Path:
    """Write an MLflow pyfunc model with a copy of `yolo_core`, and return its directory."""
    model_path, pyfunc_directory = working_directory / MODEL_FILE_NAME, working_directory / "model"
    model_path.write_bytes(model_data)
    mlflow.pyfunc.save_model(
        pyfunc_directory,
        python_model=str(Path(__file__).with_name("pyfunc_model.py")),
        code_paths=[str(Path(yolo_core.__file__).parent)],
        artifacts={"model": str(model_path)},
        # With `signature=`, MLflow would ask for an input example, and run the model on it.
        mlflow_model=Model(signature=_build_signature(spec)),
        pip_requirements=_pin_requirements(spec),
        metadata=spec.model_dump(mode="json"),
    )
    for cache_directory in list(pyfunc_directory.rglob("__pycache__")):  # `save_model` imports the stored code
        shutil.rmtree(cache_directory)
    return pyfunc_directory


def _build_signature(spec: ModelSpec) -> ModelSignature:
    numeric_properties = [Property(name, "double") for name in ("score", "x1", "y1", "x2", "y2")]
    box_type = Object([Property("label", "string"), *numeric_properties])
    return ModelSignature(
        inputs=Schema([ColSpec("binary", "image")]),
        outputs=Schema([ColSpec(Array(box_type), "detections")]),
        params=ParamSchema([ParamSpec("min_score", "double", spec.score_threshold)]),
    )


def _pin_requirements(spec: ModelSpec) -> list[str]:
    """Pin the installed versions, without local version labels such as `+cpu`, which PyPI does not serve."""
    packages = [*_REQUIRED_PACKAGES, "timm"] if spec.backbone else _REQUIRED_PACKAGES
    return [f"{package}=={metadata.version(package).partition('+')[0]}" for package in packages]
