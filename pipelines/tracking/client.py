"""The connection to MLflow: its URI, the client and experiments."""

import os
import shlex
import sqlite3
from pathlib import Path

import boto3.exceptions
import botocore.exceptions
import requests
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from pipelines.runtime.redaction import redact_credentials, redact_library_error, register_uris
from pipelines.storage import filesystem
from pipelines.storage.locks import hold_lock
from pipelines.tracking.locations import (
    ARTIFACT_DIRECTORY_NAME,
    DATABASE_FILE_NAME,
    format_artifact_location,
    format_sqlite_uri,
)
from pipelines.tracking.relocation import relocate_artifacts
from yolo_core.errors import UserError

CONNECTION_ERRORS = (
    requests.RequestException,
    botocore.exceptions.ConnectionError,
    boto3.exceptions.S3UploadFailedError,
)
"""The errors that MLflow lets through unwrapped when its server or artifact store is unreachable."""

_DEFAULT_DATABASE_DIRECTORY = Path("runs")


def resolve_tracking_uri(tracking_uri: str | None, storage_root: str) -> str:
    """Return `tracking_uri`, else MLFLOW_TRACKING_URI, else the URI of an SQLite database in `storage_root`.

    SQLite needs a local file, so if `storage_root` is on S3 the database is in ./runs. Its directory is created.
    """
    if explicit_uri := tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"):
        register_uris([explicit_uri])
        return explicit_uri
    directory = _DEFAULT_DATABASE_DIRECTORY.absolute() if filesystem.is_remote(storage_root) else Path(storage_root)
    filesystem.reject_job_working_directory(str(directory), "--tracking-uri")
    directory.mkdir(parents=True, exist_ok=True)
    return format_sqlite_uri(directory / DATABASE_FILE_NAME)


def create_client(tracking_uri: str | None, storage_root: str) -> MlflowClient:
    """Create a client for the resolved tracking URI, and verify that its server or database responds."""
    uri = resolve_tracking_uri(tracking_uri, storage_root)
    try:
        database_path = get_database_path(uri)
        if database_path and not _is_read_only(database_path):
            return _open_database(uri, database_path, storage_root)
        return _connect_client(uri)
    except (MlflowException, SQLAlchemyError, sqlite3.Error, ImportError, ValueError) as error:
        cause = redact_library_error(error, uri).strip().partition("\n")[0]
        if uri.startswith("sqlite"):
            raise UserError(f"cannot open the MLflow database {redact_credentials(uri)}: {cause}") from None
        advice = "start it, or change --tracking-uri or MLFLOW_TRACKING_URI"
        raise UserError(f"MLflow is unreachable at {redact_credentials(uri)}; {advice}.\n{cause}") from None


def get_database_path(uri: str) -> Path | None:
    """Return the file of an SQLite tracking URI, or None for any other URI."""
    if not uri.startswith("sqlite:///"):
        return None
    url = make_url(uri)
    if not url.database or url.database == ":memory:" or "uri" in url.query:
        return None
    return Path(os.path.abspath(url.database))  # noqa: PTH100 (as --storage is normalized)


def get_or_create_experiment(client: MlflowClient, name: str, storage_root: str) -> str:
    """Return the experiment's ID. A server chooses the artifact location; a database uses `storage_root`/mlflow."""
    if client.get_experiment_by_name(name) is None:
        artifact_location = None if _is_server_uri(client.tracking_uri) else _get_artifact_location(storage_root)
        try:
            client.create_experiment(name, artifact_location)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # a concurrent run may have created it
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise UserError(f"the MLflow experiment {name!r} is deleted; restore it or choose another --experiment")
    return str(experiment.experiment_id)


def is_transient_error(error: BaseException) -> bool:
    """Whether `error` is an outage of the server, its database or the artifact store, not a rejected request."""
    if isinstance(error, MlflowException):
        # MLflow gives a failed connection and a server-side bug the same error code, so only the message differs.
        return error.error_code == "TEMPORARILY_UNAVAILABLE" or error.message.startswith("API request to")
    return isinstance(error, CONNECTION_ERRORS)


def format_ui_command(uri: str) -> str:
    """Return the address of the MLflow UI for the tracking `uri`, or the shell command that starts one."""
    if _is_server_uri(uri):
        return uri
    command = f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
    is_default_database = uri == format_sqlite_uri(_DEFAULT_DATABASE_DIRECTORY.absolute() / DATABASE_FILE_NAME)
    return f"make ui, or {command}" if is_default_database else command


def _is_server_uri(uri: str) -> bool:
    return uri.startswith("http")


def _connect_client(uri: str) -> MlflowClient:
    client = MlflowClient(tracking_uri=uri, registry_uri=uri)
    client.search_experiments(max_results=1)
    return client


def _is_read_only(database_path: Path) -> bool:
    return database_path.exists() and not all(
        os.access(path, os.W_OK) for path in (database_path, database_path.parent)
    )


def _open_database(uri: str, database_path: Path, storage_root: str) -> MlflowClient:
    """Connect to an SQLite database, after creating or migrating it, and update the paths in it."""
    with hold_lock(f"{database_path}.lock", f"the MLflow database {database_path}"):
        if not database_path.exists():
            # MLflow's migration is not a transaction, and cannot continue after an interruption.
            with filesystem.atomic_write_path(str(database_path)) as temporary_path:
                _connect_client(format_sqlite_uri(Path(temporary_path)))
        client = _connect_client(uri)
        storage_directory = database_path.parent if filesystem.is_remote(storage_root) else Path(storage_root)
        relocate_artifacts(database_path, storage_directory)
    return client


def _get_artifact_location(storage_root: str) -> str:
    if not filesystem.is_remote(storage_root):
        return format_artifact_location(Path(storage_root, ARTIFACT_DIRECTORY_NAME))
    if "?" in storage_root or "#" in storage_root:  # MLflow drops the rest of the key, and decodes no escape
        raise UserError(
            "--storage: MLflow cannot store artifacts under an S3 prefix with ? or #; "
            "choose another prefix, or give an MLflow server as --tracking-uri"
        )
    return f"{storage_root}/{ARTIFACT_DIRECTORY_NAME}"
