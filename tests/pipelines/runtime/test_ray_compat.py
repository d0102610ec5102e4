"""One test for each dependency on Ray's internals. After an upgrade, a failure here names the patch to revisit."""

import functools
import inspect
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import ray.data
from ray._common.usage import usage_lib
from ray._private import ray_constants, services
from ray._private.runtime_env.working_dir import WorkingDirPlugin
from ray.data._internal.execution.execution_callback import ExecutionCallback

from pipelines.runtime import cluster, ray_compat
from pipelines.storage import filesystem
from tests.support.servers import build_environment, wait_until
from yolo_core.errors import UserError

RAY_DIRECTORY = Path(ray.__file__).parent
RAYLET = "core/src/ray/raylet/raylet"
FILE_BY_VARIABLE = {
    "RAY_AIR_NEW_OUTPUT": "tune/experimental/output.py",
    "RAY_AUTH_MODE": RAYLET,
    "RAY_AUTH_TOKEN": RAYLET,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "_private/ray_constants.py",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "_private/ray_constants.py",
    "RAY_IGNORE_UNHANDLED_ERRORS": "_private/worker.py",
    "RAY_JOB_STOP_WAIT_TIME_S": "dashboard/modules/job/job_supervisor.py",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "train/v2/_internal/constants.py",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "train/v2/_internal/constants.py",
    "RAY_TRAIN_METRICS_ENABLED": "train/v2/_internal/constants.py",
    "RAY_USAGE_STATS_ENABLED": "_common/usage/usage_constants.py",
    "RAY_USAGE_STATS_REPORT_URL": "_common/usage/usage_lib.py",
    "RAY_enable_metrics_collection": RAYLET,
    "RAY_enable_worker_prestart": RAYLET,
    "RAY_event_stats": RAYLET,
    "RAY_io_context_event_loop_lag_collection_interval_ms": RAYLET,
    "RAY_task_events_report_interval_ms": RAYLET,
    "RAY_worker_maximum_startup_concurrency": RAYLET,
    "RAY_worker_niceness": RAYLET,
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "tune/utils/callback.py",
    "TUNE_DISABLE_SIGINT_HANDLER": "tune/tune.py",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "tune/execution/tune_controller.py",
    "TUNE_MAX_PENDING_TRIALS_PG": "tune/execution/tune_controller.py",
}
"""The file of Ray that reads each variable."""
ALL_VARIABLES = (
    ray_compat.DRIVER_DEFAULTS
    | ray_compat.NO_MONITORING_ENVIRONMENT
    | ray_compat.TUNE_ENVIRONMENT
    | ray_compat.JOB_ENVIRONMENT
    | ray_compat.NO_DRAIN_ENVIRONMENT
    | ray_compat.get_loopback_environment("token")
)


@functools.lru_cache(maxsize=1)
def read_ray_file(relative_path):
    return (RAY_DIRECTORY / relative_path).read_bytes()


def get_ray_process(process_type):
    (process_info,) = ray._private.worker._global_node.all_processes[process_type]
    return psutil.Process(process_info.process.pid)


@pytest.mark.parametrize("name", [name for name in ALL_VARIABLES if name.startswith(("RAY_", "TUNE_"))])
def test_environment_variable_is_known_to_ray(name):
    is_known = name.encode() in read_ray_file(FILE_BY_VARIABLE[name])
    assert is_known, f"{FILE_BY_VARIABLE[name]} no longer mentions {name}"


def test_force_loopback_address_selects_loopback_and_restores_the_constant(monkeypatch):
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "external")
    with ray_compat.force_loopback_address():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert services.get_node_ip_address() == "external"


def test_create_dashboard_home_prevents_the_cloud_metadata_lookup(tmp_path, monkeypatch):
    lookups = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: lookups.append("lookup"))
    monkeypatch.setattr("requests.get", lambda url, **options: lookups.append(url))
    home = ray_compat.create_dashboard_home(tmp_path)["HOME"]
    usage_lib.get_cluster_config_to_report(f"{home}/ray_bootstrap_config.yaml")
    assert lookups == []
    assert b'"~/ray_bootstrap_config.yaml"' in read_ray_file("dashboard/modules/usage_stats/usage_stats_head.py")


def test_set_process_environment_changes_the_home_of_only_the_dashboard(ray_cluster):
    dashboard_home = get_ray_process(ray_constants.PROCESS_TYPE_DASHBOARD).environ()["HOME"]
    assert dashboard_home != os.environ["HOME"]
    assert Path(dashboard_home, "ray_bootstrap_config.yaml").is_file()
    assert get_ray_process(ray_constants.PROCESS_TYPE_RAYLET).environ()["HOME"] == os.environ["HOME"]


def test_redact_entrypoint_changes_the_command_line_that_ray_records(monkeypatch):
    monkeypatch.setattr("ray._private.utils.get_entrypoint_name", lambda: "train --tracking-uri http://u:hunter2@host")
    with ray_compat.redact_entrypoint():
        assert ray._private.utils.get_entrypoint_name() == "train --tracking-uri http://***@host"
    assert b"entrypoint=ray._private.utils.get_entrypoint_name()" in read_ray_file("_private/worker.py")


def test_shorten_temporary_path_keeps_rays_files_in_the_long_directory(tmp_path, monkeypatch):
    directory = tmp_path / ("t" * 67)
    monkeypatch.setenv("RAY_TMPDIR", str(directory))
    with ray_compat.shorten_temporary_path():
        ray_directory = Path(ray._common.utils.get_default_ray_temp_dir())
        assert len(str(ray_directory)) < 35
        assert ray_directory.resolve() == directory / "ray"
    assert directory.is_dir()


def test_keep_sigterm_handler_replaces_the_function_that_ray_init_calls():
    handler = signal.getsignal(signal.SIGTERM)
    with ray_compat.keep_sigterm_handler():
        ray._private.utils.set_sigterm_handler(print)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert b"ray._private.utils.set_sigterm_handler(sigterm_handler)" in read_ray_file("_private/worker.py")


def test_disable_monitors_starts_no_autoscaler_and_no_log_monitor(ray_cluster):
    process_types = ray._private.worker._global_node.all_processes.keys()
    assert ray_constants.PROCESS_TYPE_RAYLET in process_types
    assert not process_types & {ray_constants.PROCESS_TYPE_MONITOR, ray_constants.PROCESS_TYPE_LOG_MONITOR}


def test_patch_of_a_removed_attribute_raises(monkeypatch):
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(AttributeError, match="ENABLE_RAY_CLUSTER"), ray_compat.force_loopback_address():
        pass


def test_register_exit_alarm_terminates_a_process_whose_exit_hangs():
    code = """
import atexit, time
from pipelines.runtime import ray_compat
ray_compat._EXIT_TIMEOUT_SECONDS = 1
atexit.register(time.sleep, 60)
ray_compat.register_exit_alarm()
"""
    process = subprocess.run([sys.executable, "-c", code], env=build_environment(), timeout=30)
    assert process.returncode == -signal.SIGALRM


def test_backpressure_callback_implements_every_hook_of_ray_data():
    def get_hook_parameters(callback_class):
        methods = inspect.getmembers(callback_class, inspect.isfunction)
        return {name: list(inspect.signature(method).parameters) for name, method in methods if name[0] != "_"}

    assert get_hook_parameters(ray_compat._BackpressureSleepCallback) == get_hook_parameters(ExecutionCallback)


def test_install_backpressure_sleep_with_a_full_buffer_puts_the_scheduler_to_sleep(ray_cluster, monkeypatch):
    poll_count = 0

    def record_sleep(seconds):
        nonlocal poll_count
        poll_count += seconds == ray_compat._POLL_INTERVAL_SECONDS
        time.sleep(seconds)

    monkeypatch.setattr(ray_compat, "time", SimpleNamespace(monotonic=time.monotonic, sleep=record_sleep))
    cluster.disable_ray_data_output()
    block_count = 24
    dataset = ray.data.range_tensor(block_count, shape=(1 << 17,), override_num_blocks=block_count, concurrency=1)
    options = dataset.context.execution_options
    options.resource_limits = options.resource_limits.copy(object_store_memory=12 << 20)  # 12 blocks
    ray_compat.install_backpressure_sleep(dataset)

    blocks = iter(dataset.iter_batches(batch_size=None))
    next(blocks)
    wait_until(lambda: poll_count > 10, timeout_seconds=60)
    assert 1 + len(list(blocks)) == block_count


def test_reject_job_working_directory_recognizes_the_directory_that_ray_uses(tmp_path):
    plugin = WorkingDirPlugin(str(tmp_path / ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME), gcs_client=None)
    with pytest.raises(UserError, match="would be deleted when this Ray job ends; point --out"):
        filesystem.reject_job_working_directory(f"{plugin._resources_dir}/package/runs", "--out")
