"""Local storage after it is moved or copied, and at a path with URI delimiters."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.utils.file_utils import local_file_uri_to_path

from pipelines.tracking import registry
from pipelines.tracking.client import create_client, get_or_create_experiment, resolve_tracking_uri
from pipelines.tracking.relocation import relocate_artifacts


def log_run(client, experiment_id, model_directory):
    """Log an artifact and register a model, with the MLflow calls of release 0.1.0."""
    run_id = client.create_run(experiment_id).info.run_id
    client.log_text(run_id, "epochs: 1", "config.yaml")
    model = client.create_logged_model(experiment_id, "detector", run_id)
    client.log_model_artifacts(model.model_id, str(model_directory))
    client.create_model_version("shapes", model.artifact_location, run_id, model_id=model.model_id)


def dump_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return "\n".join(connection.iterdump())


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    (directory / "artifacts").mkdir()
    (directory / "artifacts/model.safetensors").write_bytes(b"weights")
    return directory


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("database") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").create_registered_model("shapes")
    return path


@pytest.fixture
def old_storage(tmp_path, empty_database, model_directory):
    """Storage as release 0.1.0 wrote it."""
    (storage := tmp_path / "old project").mkdir()
    client = MlflowClient(f"sqlite:///{shutil.copy(empty_database, storage)}")
    log_run(client, client.create_experiment("yolo-ray", f"{storage}/mlflow"), model_directory)
    return storage


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("name", ["new", "a?b#c%25d é"])
def test_transferred_storage_reads_and_writes_only_its_new_path(old_storage, model_directory, transfer, name):
    storage = old_storage.with_name(name)
    transfer(old_storage, storage)
    other_paths = set(storage.parent.rglob("*")) - set(storage.rglob("*"))

    client = create_client(None, str(storage))
    (run,) = client.search_runs(["1"])
    log_run(client, get_or_create_experiment(client, "yolo-ray", str(storage)), model_directory)
    log_run(client, get_or_create_experiment(client, "new", str(storage)), model_directory)

    assert Path(local_file_uri_to_path(run.info.artifact_uri), "config.yaml").is_file()
    assert {registry.download_model(client, f"models:/shapes/{version}") for version in (1, 2, 3)} == {b"weights"}
    assert str(old_storage) not in dump_database(storage / "mlflow.db")
    assert set(storage.parent.rglob("*")) - set(storage.rglob("*")) == other_paths


def test_experiment_without_artifacts_is_relocated(old_storage):
    storage = old_storage.rename(old_storage.with_name("new"))
    shutil.rmtree(storage / "mlflow")
    relocate_artifacts(storage / "mlflow.db", storage)
    assert str(old_storage) not in dump_database(storage / "mlflow.db")


def test_artifacts_in_other_storage_stay_there(old_storage):
    (storage := old_storage.with_name("other")).mkdir()
    shutil.copy(old_storage / "mlflow.db", storage)
    client = create_client(None, str(storage))
    assert client.get_experiment("1").artifact_location == f"{old_storage}/mlflow"
    assert registry.download_model(client, "models:/shapes/1") == b"weights"


def test_model_is_found_in_moved_storage_without_updating_the_database(old_storage):
    storage = old_storage.rename(old_storage.with_name("read-only"))
    client = MlflowClient(resolve_tracking_uri(None, str(storage)))
    assert registry.download_model(client, "models:/shapes/1") == b"weights"
