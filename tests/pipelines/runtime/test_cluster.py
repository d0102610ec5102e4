import json
import os

import pytest

from tests.support.servers import run_python

HOST_PROGRAM = """
import json, logging, os, signal, sys, time
sys.stderr = open(sys.argv[1], "w", buffering=1)
import ray, ray.data
from ray._private import ray_constants
from pipelines.runtime import cluster, console

def get_process_state():
    return {
        "environment": dict(os.environ),
        "log_levels": [logging.getLogger(name).level for name in ("", "pipelines", "ray", "ray.data")],
        "progress_bars": ray.data.DataContext.get_current().enable_progress_bars,
        "sigterm_handler": repr(signal.getsignal(signal.SIGTERM)),
        "cluster_mode": ray_constants.ENABLE_RAY_CLUSTER,
    }

@ray.remote
def print_in_worker(text):
    print(text, file=sys.stderr, flush=True)
    return ray.util.get_node_ip_address()

report = {"before": get_process_state(), "addresses": []}
for verbose in json.loads(sys.argv[2]):
    with console.use_verbosity(verbose), cluster.connect():
        cluster.disable_ray_data_output()
        report["addresses"].append(ray.get(print_in_worker.remote(f"worker output, verbose={verbose}")))
        deadline = time.monotonic() + 60  # the log monitor forwards the output asynchronously
        while verbose and "verbose=True" not in open(sys.argv[1]).read() and time.monotonic() < deadline:
            time.sleep(0.1)
report["after"] = get_process_state()
print(json.dumps(report))
"""


def run_host_program(directory, verbosities):
    """Start one embedded Ray per verbosity in a single Python process. Return its report and its stderr."""
    log_path = directory / "stderr.log"
    unset_variables = {name: None for name in os.environ if name.startswith(("RAY_", "GLOO_", "NCCL_"))}
    try:
        process = run_python(HOST_PROGRAM, log_path, json.dumps(verbosities), PYTHONBREAKPOINT=None, **unset_variables)
    finally:
        print(log_path.read_text())  # pytest shows it if the program fails
    return json.loads(process.stdout.splitlines()[-1]), log_path.read_text()


@pytest.fixture(scope="module")
def verbose_run(tmp_path_factory):
    return run_host_program(tmp_path_factory.mktemp("host"), [True])


def test_connect_restores_the_host_process(verbose_run):
    report, _ = verbose_run
    assert report["after"] == report["before"]


def test_connect_after_ray_was_imported_binds_loopback(verbose_run):
    report, _ = verbose_run
    assert report["addresses"] == ["127.0.0.1"]


def test_connect_if_verbose_shows_the_logs_of_ray_and_workers(verbose_run):
    _, stderr = verbose_run
    assert "Started a local Ray instance" in stderr
    assert "worker output, verbose=True" in stderr


@pytest.mark.cluster
def test_connect_twice_in_one_process_applies_each_verbosity(tmp_path):
    report, stderr = run_host_program(tmp_path, [False, True])
    assert report["addresses"] == ["127.0.0.1"] * 2
    assert report["after"] == report["before"]
    assert stderr.count("Started a local Ray instance") == 1
    assert "worker output, verbose=False" not in stderr
