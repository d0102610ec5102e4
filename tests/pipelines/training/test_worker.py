"""Which errors of a worker are fatal, and which cause a restart."""

import errno
import os
from unittest import mock

import pytest
import torch
from ray.exceptions import RayActorError, RayTaskError
from safetensors import SafetensorError

from pipelines.training import worker
from pipelines.training.channel import EventChannel
from pipelines.training.worker import run_worker, to_fatal_error
from yolo_core.errors import RunError, UserError

JOB = mock.Mock(run_directory="run")


def make_task_error(cause):
    """Return the exception that `ray.get` raises for a task that raised `cause`."""
    return RayTaskError("task", f"{type(cause).__name__}: {cause}", cause).as_instanceof_cause()


@pytest.fixture
def channel():
    return mock.create_autospec(EventChannel, instance=True, **{"get_fatal_error.return_value": None})


@pytest.fixture
def initialize_worker(monkeypatch):
    monkeypatch.setattr(worker, "_initialize_worker", initialize_worker := mock.Mock())
    return initialize_worker


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Connection closed by peer"),
        torch.distributed.DistNetworkError("Connection reset"),
        ConnectionResetError(),
        RayActorError(),
        make_task_error(OSError("NETWORK_CONNECTION")),
    ],
    ids=lambda error: type(error).__name__,
)
def test_to_fatal_error_with_transient_error_returns_none(error):
    assert to_fatal_error(error) is None


@pytest.mark.parametrize(
    "error",
    [KeyError("cause"), FileNotFoundError("cause"), ValueError("cause"), make_task_error(ValueError("cause"))],
    ids=lambda error: type(error).__name__,
)
def test_to_fatal_error_with_deterministic_error_returns_its_traceback(error):
    fatal_error = to_fatal_error(error)
    assert type(fatal_error) is RunError
    assert type(error).__name__ in str(fatal_error)
    assert "cause" in str(fatal_error)


@pytest.mark.parametrize("error", [UserError("message"), RunError("message")])
def test_to_fatal_error_with_user_or_run_error_returns_it_unchanged(error):
    assert to_fatal_error(error) is error


def test_to_fatal_error_with_out_of_memory_error_names_the_flag():
    fatal_error = to_fatal_error(torch.OutOfMemoryError())
    assert type(fatal_error) is UserError
    assert "--max-device-batch" in str(fatal_error)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        SafetensorError("I/O error: No space left on device (os error 28)"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_to_fatal_error_with_full_disk_is_not_retried(error):
    assert to_fatal_error(error).errno == errno.ENOSPC


def test_run_worker_with_fatal_error_records_and_raises_it(channel, initialize_worker):
    initialize_worker.side_effect = error = UserError("message")
    with pytest.raises(UserError):
        run_worker(JOB, channel, concurrent_trials=0)
    channel.set_fatal_error.assert_called_once_with("run", error)


def test_run_worker_with_transient_error_raises_without_recording(channel, initialize_worker):
    initialize_worker.side_effect = ConnectionResetError()
    with pytest.raises(ConnectionResetError):
        run_worker(JOB, channel, concurrent_trials=0)
    channel.set_fatal_error.assert_not_called()


def test_run_worker_restarted_after_fatal_error_does_not_train(channel, initialize_worker):
    channel.get_fatal_error.return_value = UserError("message")
    run_worker(JOB, channel, concurrent_trials=0)
    initialize_worker.assert_not_called()
