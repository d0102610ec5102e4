"""Every dependency on Ray's private code and internal environment variables.

Ray may change any of these without notice, and ignores a variable that it no longer knows.
tests/pipelines/runtime/test_ray_compat.py has a test for each, so that such an upgrade fails there.
Ray is imported inside the functions, because it reads some of the variables on import.
"""

import atexit
import contextlib
import os
import signal
import site
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipelines.runtime.environment import override_environment, preserve_environment, use_environment_defaults
from pipelines.runtime.redaction import redact_credentials

if TYPE_CHECKING:
    from ray.data import Dataset

DRIVER_DEFAULTS = {
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # do not report each task that Ctrl-C cancels
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
}
"""Defaults for a process that drives Ray, on any cluster."""

_LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray binds only 127.0.0.1, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # otherwise `ray start` sends a report that reporting is off
    "RAY_worker_niceness": "0",  # otherwise all other processes have priority over training
    "RAY_worker_maximum_startup_concurrency": "16",  # avoids a warning about Ray Train's actors on few cores
    "RAY_enable_worker_prestart": "0",  # otherwise Ray starts a process for each logical CPU
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

NO_MONITORING_ENVIRONMENT = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
"""Disables polling that an embedded Ray does not need. Preempting one thread of a CPU worker stalls all of them."""

TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # the handler returns as if the sweep were complete
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output ignores verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial that fails early has no AP
    "TUNE_MAX_PENDING_TRIALS_PG": "1",  # suggest parameters as late as possible, from the most results
}

JOB_STOP_TIMEOUT_SECONDS = 30
JOB_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": str(JOB_STOP_TIMEOUT_SECONDS)}
"""Gives a stopped job time to close its MLflow run. Ray's default is 3 seconds."""

NO_DRAIN_ENVIRONMENT = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
"""Makes `ray start --block` exit on SIGTERM without draining its node."""

_MAX_TEMPORARY_PATH_BYTES = 30
"""A socket's path has at most 103 bytes on macOS and 107 on Linux, and Ray appends about 70."""
_EXIT_TIMEOUT_SECONDS = 10
_MIN_SLEEP_SECONDS = 0.002
_MAX_SLEEP_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.02


@contextlib.contextmanager
def use_driver_defaults() -> Iterator[None]:
    """Apply `DRIVER_DEFAULTS` within the block, and undo the change that `ray.init` makes to `breakpoint()`."""
    with use_environment_defaults(DRIVER_DEFAULTS), preserve_environment("PYTHONBREAKPOINT"):
        yield


def get_loopback_environment(token: str) -> dict[str, str]:
    """Return the variables of a single-node Ray that requires `token`, listens on loopback and sends no reports."""
    return _LOOPBACK_ENVIRONMENT | {"RAY_AUTH_TOKEN": token}


def create_dashboard_home(directory: Path) -> dict[str, str]:
    """Make `directory` a home for Ray's dashboard process, and return the variables that select it.

    That process queries the cloud metadata addresses at each start, even with usage statistics off,
    unless its home contains a cluster launcher config.
    """
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(directory), "PYTHONUSERBASE": site.getuserbase()}


@contextlib.contextmanager
def force_loopback_address() -> Iterator[None]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 in this process, where Ray has already read it on import."""
    from ray._private import ray_constants

    with _replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextlib.contextmanager
def set_process_environment(variables: dict[str, str], dashboard_home: Path) -> Iterator[None]:
    """Start Ray's processes with `variables`, and the dashboard's with its own home. Workers need the real ~/.aws."""
    from ray._private import ray_constants, services

    start_ray_process = services.start_ray_process

    def start_process(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        kwargs["env_updates"] = (kwargs.get("env_updates") or {}) | variables
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            kwargs["env_updates"] |= create_dashboard_home(dashboard_home)
        return start_ray_process(command, process_type, *args, **kwargs)

    with _replace_attribute(services, "start_ray_process", start_process):
        yield


@contextlib.contextmanager
def shorten_temporary_path() -> Iterator[None]:
    """If the path of Ray's temporary directory is too long for its sockets, reach that directory through a link."""
    from ray._common.utils import get_default_system_temp_dir

    directory = Path(get_default_system_temp_dir()).absolute()
    if len(bytes(directory)) <= _MAX_TEMPORARY_PATH_BYTES:
        yield
        return
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="yolo-ray-", dir="/tmp") as link_directory:
        link = Path(link_directory, "tmp")
        link.symlink_to(directory)
        with override_environment({"RAY_TMPDIR": str(link)}):
            yield


@contextlib.contextmanager
def keep_sigterm_handler() -> Iterator[None]:
    """Prevent `ray.init` from installing its Python handler, which exits with code 15."""
    from ray._private import utils

    with _replace_attribute(utils, "set_sigterm_handler", lambda handler: None):
        yield


@contextlib.contextmanager
def redact_entrypoint() -> Iterator[None]:
    """Redact the driver's command line, which `ray.init` records in the cluster's job table and event logs."""
    from ray._private import utils

    get_entrypoint_name = utils.get_entrypoint_name
    with _replace_attribute(utils, "get_entrypoint_name", lambda: redact_credentials(get_entrypoint_name())):
        yield


@contextlib.contextmanager
def disable_monitors(*, keep_log_monitor: bool) -> Iterator[None]:
    """Start Ray without its autoscaler and log monitor processes, which poll on the cores that train.

    The log monitor forwards the workers' output to the driver.
    """
    from ray._private.node import Node

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replace_attribute(Node, "start_monitor", lambda node: None))
        if not keep_log_monitor:
            stack.enter_context(_replace_attribute(Node, "start_log_monitor", lambda node: None))
        yield


@contextlib.contextmanager
def _replace_attribute(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Raise AttributeError if Ray no longer has the attribute."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def register_exit_alarm() -> None:
    """Terminate this process if its exit hangs. The C++ exit handler of Ray Train's controller can deadlock."""
    atexit.register(signal.alarm, _EXIT_TIMEOUT_SECONDS)


def install_backpressure_sleep(dataset: "Dataset") -> None:
    """Make the scheduler of `dataset` sleep while its output buffer is full.

    The scheduler blocks only while tasks are active. Otherwise it spins, and takes a core and the GIL from training.
    """
    callback_classes: list[Any] = [_BackpressureSleepCallback]
    dataset.context.custom_execution_callback_classes = callback_classes


class _BackpressureSleepCallback:
    """Implements Ray Data's `ExecutionCallback`. Inheriting from it would import Ray with this module."""

    def __init__(self) -> None:
        self._task_counts = (0, 0)

    def on_execution_step(self, executor: Any) -> None:
        operator, operator_state = executor._output_node
        task_counts = (operator.metrics.num_tasks_submitted, operator.metrics.num_tasks_finished)
        if task_counts != self._task_counts:  # the scheduler made progress in this step
            self._task_counts = task_counts
            return

        # Sleep until the consumer takes a block.
        queued_block_count = len(operator_state.output_queue)
        deadline = time.monotonic() + _MAX_SLEEP_SECONDS
        time.sleep(_MIN_SLEEP_SECONDS)
        while 0 < queued_block_count == len(operator_state.output_queue) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)

    def before_execution_starts(self, executor: Any) -> None:
        pass

    def after_execution_succeeds(self, executor: Any) -> None:
        pass

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        pass
