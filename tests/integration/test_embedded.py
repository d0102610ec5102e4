"""The command line with an embedded Ray."""

import contextlib
import http.server
import ipaddress
import json
import os
import signal
import subprocess
import sys
import sysconfig
import threading

import mlflow
import psutil
import pytest

from tests.support.servers import (
    ROOT,
    filter_running_processes,
    find_descendants,
    find_train_workers,
    kill_processes,
    start_cli,
    to_cli_arguments,
    wait_until,
)

PRIVACY_PREFIXES = (
    "RAY_",
    "MLFLOW_",
    "AWS_",
    "GLOO_",
    "NCCL_",
    "DO_NOT_TRACK",
    "NO_PROXY",
    "no_proxy",
    "CI",
    "PYTEST_",
)
"""Inherited variables that could disable telemetry or select loopback in place of the code under test."""


def get_mlflow_runs(storage_directory):
    return mlflow.MlflowClient(f"sqlite:///{storage_directory}/mlflow.db").search_runs(["1"])


def get_local_addresses(processes):
    """Return the local IP address of each socket of `processes`."""
    addresses = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses += [ipaddress.ip_address(connection.laddr.ip) for connection in process.net_connections()]
    return [getattr(address, "ipv4_mapped", None) or address for address in addresses]


@pytest.fixture
def recording_proxy():
    """An HTTP proxy that forwards nothing: the variables that select it, and the request lines that it received."""
    request_lines = []

    class RecordingHandler(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            request_lines.append(self.raw_requestline)
            return False

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        variables = dict.fromkeys(names, f"http://127.0.0.1:{server.server_port}")
        yield variables | {"no_proxy": "127.0.0.1,localhost"}, request_lines
        server.shutdown()


def test_train_stays_on_loopback_and_exits_cleanly_on_sigint(fast_train_settings, tmp_path, recording_proxy):
    (home := tmp_path / "home").mkdir()
    log = tmp_path / "log"
    proxy_variables, proxy_requests = recording_proxy
    unset_variables = {name: None for name in os.environ if name.startswith(PRIVACY_PREFIXES)}
    variables = unset_variables | proxy_variables | {"HOME": str(home)}
    arguments = to_cli_arguments(fast_train_settings | {"epochs": 9999, "workers": 2})
    with start_cli("train", *arguments, log=log, **variables) as driver:
        wait_until(lambda: "epoch 2/" in log.read_text() or driver.poll(), 300)
        processes = [driver, *driver.children(recursive=True)]
        addresses = get_local_addresses(processes)
        os.killpg(driver.pid, signal.SIGINT)  # as Ctrl-C in a terminal does
        assert driver.wait(120) == 130

    assert len(addresses) > 10
    assert all(address.is_loopback for address in addresses)
    assert proxy_requests == []
    assert not [path for path in home.rglob("*") if "ray" in path.name]
    assert [run.info.status for run in get_mlflow_runs(tmp_path)] == ["KILLED"]
    assert "Traceback" not in log.read_text()
    wait_until(lambda: not filter_running_processes(processes), 30)


@pytest.mark.cluster
def test_train_after_a_worker_crash_fails_the_run_and_leaves_no_process(fast_train_settings, tmp_path):
    log = tmp_path / "log"
    arguments = to_cli_arguments(fast_train_settings | {"epochs": 9999, "retries": 0})
    with start_cli("train", *arguments, log=log) as driver:
        wait_until(lambda: "epoch 1/" in log.read_text(), 300)
        processes = driver.children(recursive=True)
        kill_processes(find_train_workers(driver))
        assert driver.wait(120) == 1
    assert [run.info.status for run in get_mlflow_runs(tmp_path)] == ["FAILED"]
    wait_until(lambda: not filter_running_processes(processes), 30)


@pytest.mark.cluster
def test_train_with_a_long_tmpdir_after_sigkill_leaves_no_process(fast_train_settings, tmp_path):
    (temporary_directory := tmp_path / ("t" * 100)).mkdir()
    log = tmp_path / "log"
    arguments = to_cli_arguments(fast_train_settings | {"epochs": 9999})
    with start_cli("train", *arguments, log=log, TMPDIR=str(temporary_directory), RAY_TMPDIR=None) as driver:
        wait_until(lambda: "epoch 1/" in log.read_text() or driver.poll(), 300)
        processes = driver.children(recursive=True)
        driver.kill()
        assert driver.wait() == -signal.SIGKILL
    wait_until(lambda: not filter_running_processes(processes), 10)
    assert list(temporary_directory.glob("ray/session_*/logs"))


@pytest.mark.cluster
@pytest.mark.parametrize("process_name", ["gcs_server", "raylet"])
def test_train_on_sigterm_while_ray_starts_exits_130(fast_train_settings, tmp_path, process_name):
    log = tmp_path / "log"
    with start_cli("train", *to_cli_arguments(fast_train_settings), log=log) as driver:
        wait_until(lambda: find_descendants(driver, process_name))
        processes = driver.children(recursive=True)
        driver.terminate()
        assert driver.wait(120) == 130
    assert log.read_text().splitlines() == ["interrupted"]
    wait_until(lambda: not filter_running_processes(processes), 10)


@pytest.mark.cluster
def test_tune_after_a_kill_resumes_without_repeating_a_trial_or_a_run(fast_train_settings, tmp_path):
    log, trials_directory = tmp_path / "log", tmp_path / "tune/s/trials"
    arguments = to_cli_arguments(fast_train_settings | {"epochs": 6, "trials": 3, "concurrent_trials": 1, "name": "s"})
    with start_cli("tune", *arguments, log=log):
        wait_until((trials_directory / "1/checkpoints/last.safetensors").exists, 300)
    final_paths = [*trials_directory.glob("0/**/*.*"), trials_directory / "1/params.json"]
    modification_times = {path: path.stat().st_mtime_ns for path in final_paths}

    with start_cli("tune", *arguments, log=log) as driver:
        assert driver.wait(400) == 0
    assert {path: path.stat().st_mtime_ns for path in final_paths} == modification_times
    runs = get_mlflow_runs(tmp_path)
    assert sorted(run.info.run_name for run in runs) == ["s", "trial 0", "trial 1", "trial 2"]
    assert all(run.info.status in ("FINISHED", "KILLED") for run in runs)
    assert sum("trial_status" in run.data.tags for run in runs) == 3


@pytest.mark.cluster
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_when_installed_outside_the_checkout_registers_a_model(fast_train_settings, tmp_path, source):
    def run_command(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run_command(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv/bin/python"
    site_packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    # This adds the dependencies, but not the editable install: .pth files are not processed recursively.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline_flags = ("--no-deps", "--no-index", "--no-build-isolation", "-q")
    if source == "wheel":
        run_command(python, "-m", "pip", "wheel", *offline_flags, ROOT)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        requirement = f"git+file://{ROOT}"
    run_command(python, "-m", "pip", "install", "-I", *offline_flags, requirement)

    assert run_command(python, "-c", "import pipelines; print(pipelines.__file__)").startswith(str(site_packages))
    arguments = to_cli_arguments(fast_train_settings | {"register": "shapes"})
    result = json.loads(run_command(tmp_path / "venv/bin/yolo-ray", "train", *arguments, "--json"))
    assert (result["steps"], result["model_uri"]) == (23, "models:/shapes/1")
