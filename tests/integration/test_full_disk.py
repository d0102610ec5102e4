"""Runs and sweeps whose storage is a small file system that fills up."""

import contextlib
import subprocess

import mlflow
import pytest

from pipelines.tracking.client import resolve_tracking_uri
from tests.support import servers

pytestmark = pytest.mark.cluster


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", mount_point], check=False).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(path):
    with path.open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 16))


@pytest.mark.parametrize(("command", "changes"), [("train", {}), ("tune", {"trials": 2, "concurrent_trials": 1})])
def test_full_disk_fails_with_one_line_and_resumes(fast_train_settings, small_disk, tmp_path, command, changes):
    storage, filler_path, log_path = small_disk / "a?b%25c#d", small_disk / "filler", tmp_path / "log"
    settings = fast_train_settings | {"storage": storage, "name": "run", "epochs": 8} | changes
    arguments = [command, *servers.to_cli_arguments(settings)]

    with servers.start_cli(*arguments, log=log_path) as driver:
        servers.wait_until(lambda: any(storage.rglob("last.safetensors")), timeout_seconds=200)
        servers.wait_until(lambda: fill_disk(filler_path) or not any(storage.rglob(".partial-*")))
        fill_disk(filler_path)
        assert driver.wait(timeout=200) == 1
    filler_path.unlink()

    log = log_path.read_text()
    assert "Traceback" not in log
    assert [line for line in log.splitlines() if "space" in line or "MLflow" in line] == [log.splitlines()[-1]]
    assert log.endswith("free some, and resume with --name run\n")
    client = mlflow.MlflowClient(resolve_tracking_uri(None, str(storage)))
    statuses = {run.info.run_name: run.info.status for run in client.search_runs(["1"])}
    assert statuses["run"] == "FAILED"
    assert "RUNNING" not in statuses.values()

    with servers.start_cli(*arguments, log=log_path) as driver:
        assert driver.wait(timeout=300) == 0
    assert "FAILED" not in {run.info.status for run in client.search_runs(["1"])}
    assert list(small_disk.iterdir()) == [storage]
