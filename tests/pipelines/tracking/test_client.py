"""Resolving the tracking URI, and connecting to it."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from pipelines.runtime.environment import use_mlflow_defaults
from pipelines.tracking.client import create_client, get_or_create_experiment, resolve_tracking_uri
from tests.support import servers
from yolo_core.errors import UserError


def test_resolve_tracking_uri_prefers_argument_then_environment_then_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///environment.db")
    assert resolve_tracking_uri("sqlite:///argument.db", str(tmp_path)) == "sqlite:///argument.db"
    assert resolve_tracking_uri(None, str(tmp_path)) == "sqlite:///environment.db"
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert resolve_tracking_uri(None, str(tmp_path)) == f"sqlite:///{tmp_path}/mlflow.db"


def test_resolve_tracking_uri_with_s3_storage_returns_local_database(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    assert resolve_tracking_uri(None, "s3://bucket") == f"sqlite:///{tmp_path}/runs/mlflow.db"


@pytest.mark.parametrize(
    "uri",
    [
        "http://user:hunter2@{address}",
        "http://{address}?token=hunter2",
        "http://{address}/?x=hunter2 swordfish",
        "http://{address}hunter2/swordfish@{address}",
        "postgresql://user:hunter2/swordfish@{address}/db",
        "postgresql://user:a@127.0.0.1:hunter2@{address}/db",
        "postgresql://{address}/db?password=hunter2",
        "unknown://user:hunter2 swordfish@{address}",
        "user:hunter2@{address}",
    ],
)
def test_create_client_with_closed_port_raises_user_error_without_secrets(tmp_path, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with use_mlflow_defaults(), pytest.raises(UserError, match=r"MLflow is unreachable at \S*\*\*\*") as raised:
        create_client(uri.format(address=f"127.0.0.1:{servers.find_free_port()}"), str(tmp_path))
    assert "hunter2" not in str(raised.value)
    assert "swordfish" not in str(raised.value)


def test_create_client_concurrently_after_an_interrupted_creation_gives_one_database(tmp_path):
    with mock.patch("alembic.command.upgrade", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        create_client(None, str(tmp_path))
    assert not (tmp_path / "mlflow.db").exists()

    def create_experiment(name):
        return get_or_create_experiment(create_client(None, str(tmp_path)), name, str(tmp_path))

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(create_experiment, "abc")) == ["1", "2", "3"]


def test_create_client_with_a_corrupt_database_raises_one_line(tmp_path):
    (tmp_path / "mlflow.db").write_text("not a database" * 100)
    with pytest.raises(UserError, match=r"^cannot open the MLflow database .*file is not a database$"):
        create_client(None, str(tmp_path))


def test_get_or_create_experiment_when_deleted_raises_user_error(tmp_path):
    client = mock.Mock(**{"get_experiment_by_name.return_value.lifecycle_stage": "deleted"})
    with pytest.raises(UserError, match="'old' is deleted"):
        get_or_create_experiment(client, "old", str(tmp_path))
