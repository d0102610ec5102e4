"""Starting and stopping the local cluster. All its persistent files are in ./.cluster."""

import contextlib
import fcntl
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import requests
from botocore.exceptions import BotoCoreError

from pipelines.local_cluster import bucket, servers
from pipelines.local_cluster.processes import ProcessId, find_process_tree, terminate_process_tree
from pipelines.local_cluster.state import ClusterState, read_state, write_state
from pipelines.runtime import console, jobs_api
from yolo_core.errors import RunError, UserError

_STATE_DIRECTORY = Path(".cluster")
_STATE_PATH = _STATE_DIRECTORY / "state.json"
_SHELL_SCRIPT_PATH = _STATE_DIRECTORY / "env"
_BUCKET_DIRECTORY = _STATE_DIRECTORY / "bucket"
_START_TIMEOUT_SECONDS = 180
_HEALTH_CHECK_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.5


def start_cluster() -> str:
    """Start the local cluster, unless it is running."""
    with _lock_state() as state:
        if state and not all(map(state.is_running, state.started)):
            console.print_status("A server of the local cluster has died; stopping the others")
            _stop_servers(state)
            state = None
        state = state or _start_servers()
    console.print_status(
        "The local cluster is up, until `make cluster-down`.\n"
        f"  Ray     {state.jobs_api_address}\n"
        f"  MLflow  {state.variables['MLFLOW_TRACKING_URI']}\n"
        f"  S3      {bucket.STORAGE_URI} is in memory; "
        f"it is saved to {_BUCKET_DIRECTORY} after each job and by `make cluster-down`\n"
        f"  `source {_SHELL_SCRIPT_PATH}` gives a shell these addresses and Ray's token"
    )
    return state.jobs_api_address


def stop_cluster() -> None:
    """Stop the local cluster's jobs, save its bucket and terminate its processes."""
    with _lock_state() as state:
        if state:
            _stop_servers(state)
    console.print_status(f"The local cluster is down. `make cluster-up` restores the runs saved in {_STATE_DIRECTORY}.")


@contextlib.contextmanager
def run_local_cluster() -> Iterator[str]:
    """Start the cluster and yield the address of its Jobs API. On exit, save the bucket and leave it running."""
    address = start_cluster()
    try:
        yield address
    finally:
        with _lock_state() as state:
            if state and state.is_running("s3"):
                _save_bucket()
                console.print_status("The local cluster is still running; `make cluster-down` stops it.")


@contextlib.contextmanager
def _lock_state() -> Iterator[ClusterState | None]:
    """Hold an exclusive lock and yield the recorded state. If there is one, switch to that cluster's environment."""
    _STATE_DIRECTORY.mkdir(mode=0o700, exist_ok=True)  # it contains Ray's token
    with (_STATE_DIRECTORY / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        state = read_state(_STATE_PATH)
        if state:
            servers.isolate_environment(_STATE_DIRECTORY.absolute(), state.variables)
        yield state


def _start_servers() -> ClusterState:
    console.print_status("Starting the local cluster: Ray, MLflow and S3, on loopback")
    servers_by_name, client_variables = servers.configure_servers(_STATE_DIRECTORY.absolute())
    servers.isolate_environment(_STATE_DIRECTORY.absolute(), client_variables)
    state = ClusterState(variables=client_variables, scratch=tempfile.mkdtemp(prefix="yolo-ray-", dir="/tmp"))
    try:
        for name, server in servers_by_name.items():
            state.started[name] = [_spawn_server(name, server.command, state.scratch)]
            write_state(_STATE_PATH, state)
        for name, server in servers_by_name.items():
            _wait_until_healthy(name, state.started[name][0], server.health_url)
        bucket.restore_bucket(_BUCKET_DIRECTORY)
    except BaseException:
        _stop_servers(state)
        raise

    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in client_variables.items()]
    _SHELL_SCRIPT_PATH.write_text("".join(exports))
    state.started = {name: find_process_tree(process_ids) for name, process_ids in state.started.items()}
    state.ready = True
    write_state(_STATE_PATH, state)
    return state


def _spawn_server(server_name: str, command: list[str], scratch_directory: str) -> ProcessId:
    with _get_log_path(server_name).open("w") as log_file:
        process = psutil.Popen(
            command,
            cwd=_STATE_DIRECTORY,
            env=servers.get_server_environment(scratch_directory),
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,  # so that Ctrl-C in this terminal does not stop it
        )
    return ProcessId.from_process(process)


def _wait_until_healthy(server_name: str, process_id: ProcessId, health_url: str) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process_id.find_process() and time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            if requests.get(health_url, timeout=_HEALTH_CHECK_TIMEOUT_SECONDS).ok:
                return
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise RunError(f"the local cluster's {server_name} server did not start; see {_get_log_path(server_name)}")


def _stop_servers(state: ClusterState) -> None:
    """Stop S3 last, and save the bucket when nothing writes to it any more."""
    if state.is_running("ray"):
        with contextlib.suppress(UserError, RuntimeError, OSError):  # an unreachable Ray is terminated below
            jobs_api.stop_jobs(jobs_api.create_client(state.jobs_api_address))
    terminate_process_tree(state.started.get("ray", []) + state.started.get("mlflow", []))
    if state.is_running("s3"):
        _save_bucket()
    terminate_process_tree(state.started.get("s3", []))
    shutil.rmtree(state.scratch, ignore_errors=True)
    _SHELL_SCRIPT_PATH.unlink(missing_ok=True)
    _STATE_PATH.unlink(missing_ok=True)


def _save_bucket() -> None:
    try:
        bucket.save_bucket(_BUCKET_DIRECTORY)
    except (OSError, BotoCoreError) as error:
        raise RunError(
            f"cannot save the bucket: {error}\nS3 is still running. Fix the error, then run `make cluster-down`."
        ) from None
    console.print_status(f"{bucket.STORAGE_URI} is saved in {_BUCKET_DIRECTORY}")


def _get_log_path(server_name: str) -> Path:
    return _STATE_DIRECTORY / f"{server_name}.log"
