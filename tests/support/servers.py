"""Real servers and command-line processes for the tests, all on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_port_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.1)
    return value


@contextlib.contextmanager
def run_s3_server():
    """Run a moto server, and yield the environment variables that point clients to it."""
    port = find_free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_port_open(port))
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "test-key",
                "AWS_SECRET_ACCESS_KEY": "test-secret-4f9a",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.terminate()


def build_cli_command(*args):
    return [sys.executable, "-m", "pipelines", *map(str, args)]


def build_environment(**variables):
    """Return the environment of a subprocess that imports this checkout. A value of None unsets the variable."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return {name: value for name, value in environment.items() if value is not None}


def to_cli_arguments(settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def run_cli(*args, cwd=ROOT, **variables):
    """Run the command line in a subprocess, with the additional environment `variables`."""
    environment = build_environment(**variables)
    command = build_cli_command(*args)
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def run_cli_json(*args, **options):
    """Run a command that must succeed, and return its parsed `--json` result."""
    process = run_cli(*args, "--json", **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def run_python(code, *args, cwd=ROOT, **variables):
    """Run `code` in a new interpreter, where it must succeed, and return the completed process."""
    command = [sys.executable, "-c", code, *map(str, args)]
    environment = build_environment(**variables)
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process


@contextlib.contextmanager
def start_cli(*args, log, **variables):
    """Run the command line in the background, in its own process group, appending its output to the file `log`."""
    with log.open("a") as log_file:
        process = psutil.Popen(
            build_cli_command(*args),
            cwd=log.parent,
            env=build_environment(**variables),
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_processes([process, *process.children(recursive=True)])
            print(log.read_text())  # pytest shows it if the test fails


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def filter_running_processes(processes):
    return _filter_processes(
        processes, lambda process: process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    )


def find_train_workers(parent):
    """Return Ray Train's workers among the descendants of the process `parent`."""
    return _filter_processes(
        parent.children(recursive=True), lambda process: "".join(process.cmdline()).startswith("ray::RayTrainWorker")
    )


def find_descendants(parent, name):
    return _filter_processes(parent.children(recursive=True), lambda process: process.name() == name)


def _filter_processes(processes, predicate):
    """Return the processes that satisfy `predicate`, skipping those that exit in the meantime."""
    matches = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if predicate(process):
                matches.append(process)
    return matches
