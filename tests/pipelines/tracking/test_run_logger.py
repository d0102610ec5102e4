"""How `RunLogger` handles outages, rejected requests and restarts, with a mock MLflow client."""

import threading
from unittest import mock

import pytest
import requests
import tenacity
from mlflow import MlflowClient
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from pipelines.tracking.run_logger import RunLogger
from yolo_core.errors import RunError

OUTAGE_ERROR = MlflowException("API request to http://user:secret@127.0.0.1/api failed")
REJECTION_ERROR = MlflowException.invalid_parameter_value("invalid value for http://user:secret@127.0.0.1")


@pytest.fixture
def client():
    client = mock.Mock(spec=MlflowClient)
    client.search_runs.return_value = []
    client.create_run.return_value.info.run_id = "run-id"
    client.get_run.return_value.info.status = "RUNNING"
    return client


@pytest.fixture
def make_run_logger(client, monkeypatch):
    monkeypatch.setattr("pipelines.tracking.run_logger._RETRY_WAIT", tenacity.wait_fixed(0.01))
    monkeypatch.setattr("pipelines.tracking.run_logger._CLOSE_TIMEOUT_SECONDS", 0.1)
    run_loggers = []

    def make_run_logger():
        run_loggers.append(RunLogger(client, "1", "run-key", "run-name"))
        return run_loggers[-1]

    yield make_run_logger
    for run_logger in run_loggers:
        run_logger.close()


def get_logged_metrics(client):
    """Return (name, step, value) for each attempt to log a metric."""
    metrics = [metric for call in client.log_batch.call_args_list for metric in call.kwargs["metrics"]]
    return [(metric.key, metric.step, metric.value) for metric in metrics]


def test_log_metrics_with_blocked_server_returns_before_the_response(client, make_run_logger):
    is_unblocked = threading.Event()
    wait_results = []
    client.log_batch.side_effect = lambda *_, **__: wait_results.append(is_unblocked.wait(timeout=10))
    run_logger = make_run_logger()

    run_logger.log_metrics(1, {"loss": 3.0})
    is_unblocked.set()
    run_logger.flush(timeout_minutes=1)

    assert wait_results == [True]


@pytest.mark.parametrize("error", [OUTAGE_ERROR, requests.ConnectionError()], ids=["wrapped", "unwrapped"])
def test_log_metrics_during_outage_retries_in_order_and_warns_once(client, make_run_logger, capsys, error):
    client.log_batch.side_effect = [error, error, None, None]
    run_logger = make_run_logger()

    run_logger.log_metrics(1, {"loss": 3.0})
    run_logger.log_metrics(2, {"loss": 2.0})
    run_logger.flush(timeout_minutes=1)

    assert get_logged_metrics(client) == [("loss", 1, 3.0)] * 3 + [("loss", 2, 2.0)]
    assert capsys.readouterr().err.count("MLflow is unreachable") == 1


def test_rejected_request_is_reported_and_later_requests_continue(client, make_run_logger, capsys):
    client.set_tag.side_effect = REJECTION_ERROR
    run_logger = make_run_logger()

    run_logger.set_tag("name", "value")
    run_logger.log_metrics(1, {"loss": 3.0})
    run_logger.flush(timeout_minutes=1)

    client.set_tag.assert_called_once()
    assert get_logged_metrics(client) == [("loss", 1, 3.0)]
    assert "MLflow rejected a request: invalid value for http://***@127.0.0.1" in capsys.readouterr().err


def test_flush_after_timeout_raises_redacted_error_and_skips_later_requests(client, make_run_logger):
    client.set_tag.side_effect = OUTAGE_ERROR
    run_logger = make_run_logger()
    run_logger.set_tag("name", "value")
    run_logger.log_metrics(1, {"loss": 3.0})

    with pytest.raises(RunError, match=r"(?s)http://\*\*\*@127.0.0.1.*the same --name"):
        run_logger.flush(timeout_minutes=0)
    client.log_batch.assert_not_called()


def test_log_metrics_in_resumed_run_skips_logged_points(client, make_run_logger):
    existing_run = mock.Mock(**{"info.run_id": "existing-id", "data.metrics": {"loss": 3.0}})
    client.search_runs.return_value = [existing_run]
    client.get_metric_history.return_value = [Metric("loss", 3.0, timestamp=0, step=1)]
    run_logger = make_run_logger()

    run_logger.log_metrics(1, {"loss": 9.0, "ap": 0.5})
    run_logger.log_metrics(1, {"ap": 0.9})
    run_logger.flush(timeout_minutes=1)

    assert run_logger.run_id == "existing-id"
    assert get_logged_metrics(client) == [("ap", 1, 0.5)]
    client.create_run.assert_not_called()


def test_manage_run_status_after_normal_exit_sets_finished(client, make_run_logger):
    with make_run_logger().manage_run_status(timeout_minutes=1):
        pass
    client.set_terminated.assert_called_once_with("run-id", "FINISHED")


@pytest.mark.parametrize(
    ("error", "expected_error_type", "expected_status"),
    [
        (ValueError(), ValueError, "FAILED"),
        (KeyboardInterrupt(), KeyboardInterrupt, "KILLED"),
        (SystemExit(0), KeyboardInterrupt, "KILLED"),
    ],
)
def test_manage_run_status_after_exception_sets_status(
    client, make_run_logger, error, expected_error_type, expected_status
):
    with pytest.raises(expected_error_type), make_run_logger().manage_run_status(timeout_minutes=1):
        raise error
    client.set_terminated.assert_called_once_with("run-id", expected_status)


def test_manage_run_status_after_exception_during_outage_raises_original_error(client, make_run_logger):
    client.get_run.side_effect = OUTAGE_ERROR
    with pytest.raises(ValueError, match="original"), make_run_logger().manage_run_status(timeout_minutes=60):
        raise ValueError("original")
    client.set_terminated.assert_not_called()
