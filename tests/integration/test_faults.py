"""Fault injection on real processes: two Ray nodes, S3 and an MLflow server."""

import contextlib
import logging
import os
import re
import secrets
import subprocess
import sys
import threading
import time
from unittest import mock

import boto3
import mlflow
import psutil
import pytest
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from ray._private import ray_constants
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
from werkzeug.serving import make_server

from pipelines.runtime.ray_compat import create_dashboard_home, get_loopback_environment
from pipelines.storage import filesystem
from tests.support import servers
from tests.support.servers import kill_processes, wait_until
from yolo_core.datasets import synthetic
from yolo_core.model_file import ModelFile
from yolo_core.training.plan import TrainingPlan

pytestmark = pytest.mark.cluster

BUCKET_NAME = "faults"
STORAGE_ROOT = f"s3://{BUCKET_NAME}"
TRAIN_IMAGE_COUNT = 320
TOTAL_STEPS = 160
TRAIN_SETTINGS = {
    "storage": STORAGE_ROOT,
    "arch": "yolov3-tiny",
    "width": 0.125,
    "image_size": 64,
    "epochs": 2,
    "batch_size": 4,
    "workers": 2,
    "threads": 1,
    "checkpoint_minutes": 1e-9,  # a checkpoint every 10 steps
}


class FaultyS3:
    """moto as a WSGI application in this process, so that a test can inject a fault during a checkpoint upload."""

    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.outage_end_time = 0
        self.rejected_request_count = 0
        self.upload_count = 0
        self.upload_hooks = {}
        """By upload number, from 1. The upload is rejected if its hook returns true."""

    def __call__(self, environ, start_response):
        should_reject = False
        if environ["REQUEST_METHOD"] == "PUT" and environ["PATH_INFO"].endswith("last.safetensors"):
            self.upload_count += 1
            if hook := self.upload_hooks.pop(self.upload_count, None):
                should_reject = hook()
        if should_reject or time.monotonic() < self.outage_end_time:
            self.rejected_request_count += 1
            start_response("503 Service Unavailable", [("Content-Length", "0")])
            return []
        return self.app(environ, start_response)

    def start_outage(self, duration_seconds):
        self.outage_end_time = time.monotonic() + duration_seconds


class ClusterHarness:
    """Controls the servers, and runs `yolo-ray train` against them."""

    def __init__(self, directory, s3):
        self.directory = directory
        self.s3 = s3
        self.ray = None
        self.mlflow_port = servers.find_free_port()
        self.client = mlflow.MlflowClient(f"http://127.0.0.1:{self.mlflow_port}")
        self.dataset_directory = directory / "data"
        synthetic.write_voc_dataset(self.dataset_directory, train_count=TRAIN_IMAGE_COUNT, val_count=9, image_size=64)

    def start_mlflow(self):
        command = [sys.executable, "-m", "mlflow", "server", "--port", str(self.mlflow_port), "--workers", "1"]
        command += ["--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", f"{STORAGE_ROOT}/mlflow"]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.mlflow_process = psutil.Popen(
            command, cwd=self.directory, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(lambda: servers.is_port_open(self.mlflow_port))

    def kill_mlflow(self):
        kill_processes([self.mlflow_process, *self.mlflow_process.children(recursive=True)])

    def start_ray(self):
        """Each node has one CPU, so it runs one of the two workers."""
        with mock.patch.dict(os.environ, create_dashboard_home(self.directory)):
            self.ray = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        self.add_worker_node()

    def add_worker_node(self):
        self.worker_node = self.ray.add_node(num_cpus=1)

    def kill_ray(self):
        if not self.ray:
            return
        raylets = [get_raylet_process(node) for node in self.ray.list_all_nodes()]
        worker_processes = [process for raylet in raylets for process in raylet.children(recursive=True)]
        for node in [*self.ray.worker_nodes, self.ray.head_node]:
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        kill_processes(worker_processes)
        self.ray = None

    def start_training(self, run_name, **changes):
        """Return a context manager that yields the driver's process."""
        settings = TRAIN_SETTINGS | {"data": self.dataset_directory, "name": run_name} | changes
        self.log_path = self.directory / f"{run_name}.log"
        variables = {"RAY_ADDRESS": self.ray.address, "MLFLOW_TRACKING_URI": self.client.tracking_uri}
        return servers.start_cli("train", *servers.to_cli_arguments(settings), log=self.log_path, **variables)

    def run_training(self, run_name, **changes):
        """Return the driver's exit code."""
        with self.start_training(run_name, **changes) as driver:
            return driver.wait(timeout=500)

    def read_log(self):
        return self.log_path.read_text()

    def get_metric_history(self, run_name, metric_name):
        """Return the values by step. Asserts that exactly one finished run has the name, and that no step repeats."""
        (run,) = self.client.search_runs(["1"], f"run_name = '{run_name}'")
        assert run.info.status == "FINISHED"
        points = self.client.get_metric_history(run.info.run_id, metric_name)
        values_by_step = {point.step: point.value for point in points}
        assert len(values_by_step) == len(points)
        return values_by_step

    def assert_equal_to_baseline(self, run_name):
        actual, expected = read_last_checkpoint(run_name), read_last_checkpoint("baseline")
        assert actual.progress["step"] == TOTAL_STEPS
        torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
        torch.testing.assert_close(actual.training_state, expected.training_state, rtol=0, atol=0)
        for metric_name in ("batch_checksum", "val/coco_ap"):
            expected_history = self.get_metric_history("baseline", metric_name)
            assert self.get_metric_history(run_name, metric_name).items() >= expected_history.items()


def get_raylet_process(node):
    return psutil.Process(node.all_processes["raylet"][0].process.pid)


def get_last_checkpoint_uri(run_name):
    return f"{STORAGE_ROOT}/train/{run_name}/checkpoints/last.safetensors"


def read_last_checkpoint(run_name):
    return ModelFile.from_bytes(filesystem.read_bytes(get_last_checkpoint_uri(run_name)), run_name)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, s3_server):
    """The running servers, with a finished run named "baseline" that had no fault."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = FaultyS3()
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = get_loopback_environment(os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)) | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30",
        "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.2",
    }
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.shutdown)
        boto3.client("s3").create_bucket(Bucket=BUCKET_NAME)
        harness = ClusterHarness(tmp_path_factory.mktemp("cluster"), s3)
        stack.callback(harness.kill_ray)
        stack.callback(harness.kill_mlflow)
        harness.start_mlflow()
        harness.start_ray()
        assert harness.run_training("baseline") == 0
        yield harness


@pytest.fixture
def test_cluster(shared_cluster):
    """`shared_cluster` with its counters reset and both nodes running."""
    shared_cluster.s3.upload_count = 0
    shared_cluster.s3.rejected_request_count = 0
    if not shared_cluster.ray.worker_nodes:
        shared_cluster.add_worker_node()
    return shared_cluster


def test_train_with_worker_killed_mid_epoch_equals_baseline(test_cluster):
    raylet = get_raylet_process(test_cluster.worker_node)
    test_cluster.s3.upload_hooks[3] = lambda: kill_processes(servers.find_train_workers(raylet))

    assert test_cluster.run_training("worker") == 0

    assert "resuming at step" in test_cluster.read_log()
    assert "resuming at step 80 " not in test_cluster.read_log()  # the end of the first epoch
    test_cluster.assert_equal_to_baseline("worker")


def test_train_killed_during_checkpoint_upload_resumes_from_previous_checkpoint(test_cluster):
    stored_steps = []

    def kill_workers_and_reject_upload():
        kill_processes(servers.find_train_workers(psutil.Process()))
        stored_steps.append(read_last_checkpoint("writer").progress["step"])
        return True

    test_cluster.s3.upload_hooks[3] = kill_workers_and_reject_upload

    assert test_cluster.run_training("writer") == 0

    assert f"resuming at step {stored_steps[0]} " in test_cluster.read_log()
    test_cluster.assert_equal_to_baseline("writer")


def test_train_resubmitted_after_driver_and_head_are_killed_equals_baseline(test_cluster):
    with test_cluster.start_training("head") as driver:
        test_cluster.s3.upload_hooks[4] = driver.kill
        driver.wait(timeout=300)
        test_cluster.kill_ray()
    test_cluster.start_ray()

    assert test_cluster.run_training("head") == 0

    assert "resuming at step" in test_cluster.read_log()
    test_cluster.assert_equal_to_baseline("head")


def test_train_during_s3_outage_continues_without_restart(test_cluster):
    test_cluster.s3.upload_hooks[2] = lambda: test_cluster.s3.start_outage(duration_seconds=15)

    assert test_cluster.run_training("storage") == 0

    assert test_cluster.s3.rejected_request_count > 3
    assert "resuming" not in test_cluster.read_log()
    test_cluster.assert_equal_to_baseline("storage")


def test_train_during_mlflow_outage_continues_and_logs_all_metrics(test_cluster):
    test_cluster.s3.upload_hooks[2] = test_cluster.kill_mlflow
    with test_cluster.start_training("tracking") as driver:
        wait_until(lambda: test_cluster.s3.upload_count >= 2, timeout_seconds=300)
        outage_end_time = time.monotonic() + 60
        wait_until(lambda: filesystem.path_exists(f"{STORAGE_ROOT}/train/tracking/outcome.json"), timeout_seconds=300)
        time.sleep(max(outage_end_time - time.monotonic(), 0))
        test_cluster.start_mlflow()
        assert driver.wait(timeout=120) == 0

    test_cluster.assert_equal_to_baseline("tracking")
    expected_losses = test_cluster.get_metric_history("baseline", "loss/total")
    assert test_cluster.get_metric_history("tracking", "loss/total") == expected_losses


def test_train_with_local_storage_on_two_nodes_fails_and_suggests_s3(test_cluster):
    assert test_cluster.run_training("local", storage=test_cluster.directory / "runs") == 2
    assert "Use --storage s3://" in test_cluster.read_log()


def test_train_with_more_workers_than_cpus_reports_what_it_waits_for(test_cluster):
    assert test_cluster.run_training("oversized", workers=3, wait_minutes=0.1) == 2
    assert "waiting for 3 workers with 1 CPU each; the cluster has 2 CPU" in test_cluster.read_log()


def test_train_after_preemption_notice_and_node_loss_resumes_with_one_worker(test_cluster):
    """The run has one epoch and no periodic checkpoint, so only the notice can cause one."""
    with test_cluster.start_training("node", min_workers=1, checkpoint_minutes=60, batch_size=2, epochs=1) as driver:
        wait_until(lambda: "training on" in test_cluster.read_log(), timeout_seconds=300)
        deadline_ms = round(1000 * (time.time() + 300))
        is_accepted, _ = GcsClient(test_cluster.ray.address).drain_node(
            test_cluster.worker_node.node_id, DRAIN_NODE_REASON_PREEMPTION, "test", deadline_ms
        )
        assert is_accepted
        wait_until(lambda: filesystem.path_exists(get_last_checkpoint_uri("node")))
        test_cluster.ray.remove_node(test_cluster.worker_node, allow_graceful=False)
        assert driver.wait(timeout=400) == 0

    resumed_step = int(re.search(r"resuming at step (\d+) on 1 × cpu", test_cluster.read_log())[1])
    assert 0 < resumed_step < TOTAL_STEPS
    plan = TrainingPlan(image_count=TRAIN_IMAGE_COUNT, global_batch_size=2, epochs=1, seed=0, image_sizes=(64,))
    checksums = test_cluster.get_metric_history("node", "batch_checksum")
    assert TOTAL_STEPS in checksums
    assert checksums == {step: plan.get_batch_indices(step - 1).sum() for step in checksums}
