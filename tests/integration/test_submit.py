"""Submitting jobs. The slow tests share one local cluster, in a copy of the checkout that contains secrets."""

import itertools
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import mlflow
import psutil
import pytest
import requests
from ray._private.runtime_env.packaging import create_package

from pipelines.local_cluster.processes import ProcessId, find_process_tree
from pipelines.submit import JobResult
from tests.support.servers import ROOT, find_free_port, wait_until
from yolo_core.datasets.synthetic import write_voc_dataset

SECRET = "secret-" + os.urandom(8).hex()
DATASET_NAME = 'it\'s my "data" $HOME; x'
FAST_FLAGS = "--config configs/shapes.yaml --image-size 64 --batch-size 8"
BIN_DIRECTORY = Path(sys.executable).parent


class Checkout:
    """A copy of the repository, with a home directory of its own, in which commands run."""

    def __init__(self, parent):
        self.directory, self.home = parent / "my checkout", parent / "home"
        self.home.mkdir()
        for name in ("pipelines", "yolo_core", "configs"):
            shutil.copytree(ROOT / name, self.directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("Makefile", ".rayignore", ".gitignore"):
            shutil.copy(ROOT / name, self.directory)
        self.source_paths = {
            str(file.relative_to(self.directory)) for file in self.directory.glob("*/**/*") if file.is_file()
        }
        self.code_paths = {name for name in self.source_paths if not name.startswith("configs/")}
        for name in (DATASET_NAME, "pipelines/photos", "configs/photos"):
            write_voc_dataset(self.directory / name, train_count=16, val_count=8, image_size=64)
        for name in (".env", "mlflow.db", "credentials", "key.pem", "notes.py", "yolo_core/.env", "configs/key.json"):
            (self.directory / name).write_text(SECRET)
        (self.directory / "mine.yaml").write_text(f"# {SECRET}\narch: yolov3-tiny\nwidth: 0.25\nimage_size: 320\n")

    def start_command(self, *command, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MAKE"))}
        credentials = {"AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": SECRET, "MLFLOW_TRACKING_PASSWORD": SECRET}
        return subprocess.Popen(
            command,
            cwd=self.directory,
            env=inherited | credentials | {"HOME": str(self.home)} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )

    def run_command(self, *command, **variables):
        """Return the exit code, and stdout and stderr combined."""
        with self.start_command(*command, **variables) as process:
            output = process.communicate(timeout=600)[0]
        return process.returncode, output

    def run_make(self, *arguments, **variables):
        return self.run_command(*build_make_command(*arguments), **variables)

    def submit_training(self, *arguments, **variables):
        return self.run_command(sys.executable, "-m", "pipelines.submit", "train", *arguments, **variables)

    @property
    def state(self):
        return json.loads((self.directory / ".cluster/state.json").read_text())

    @property
    def address(self):
        return self.state["variables"]["RAY_API_SERVER_ADDRESS"]

    @property
    def token(self):
        return self.state["variables"]["RAY_AUTH_TOKEN"]

    def find_processes(self):
        recorded_ids = itertools.chain.from_iterable(self.state["started"].values())
        return find_process_tree(itertools.starmap(ProcessId, recorded_ids))

    def query_ray_api(self, path):
        return requests.get(f"{self.address}/api/{path}", headers={"Authorization": f"Bearer {self.token}"}).json()

    def create_mlflow_client(self):
        uri = self.state["variables"]["MLFLOW_TRACKING_URI"]
        return mlflow.MlflowClient(uri, uri)

    def get_run_info(self, name):
        (run,) = self.create_mlflow_client().search_runs(["1"], f"run_name = '{name}'")
        return run.info


def build_make_command(*arguments):
    return "make", f"BIN={BIN_DIRECTORY}", "INSTALLED=", *arguments


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("submit"))


@pytest.fixture(scope="module")
def local_cluster(checkout):
    """The checkout, after a first job has started its cluster. Any outbound request would reach `checkout.proxy`."""
    with socket.create_server(("127.0.0.1", 0)) as checkout.proxy:
        proxies = dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{checkout.proxy.getsockname()[1]}")
        flags = "ARGS=--epochs 1 --image-size 64 --name first --register shapes"
        try:
            exit_code, checkout.first_log = checkout.run_make("train-cluster", flags, no_proxy="", **proxies)
            assert exit_code == 0, checkout.first_log
            yield checkout
        finally:
            checkout.run_make("cluster-down")


def test_rayignore_limits_a_plain_submission_to_source_and_configs(checkout, tmp_path):
    create_package(str(checkout.directory), tmp_path / "job.zip", include_gitignore=False)
    names = zipfile.ZipFile(tmp_path / "job.zip").namelist()
    assert {name for name in names if not name.endswith("/")} == checkout.source_paths


def test_make_with_shell_characters_in_data_passes_them_literally(checkout):
    path = f"{DATASET_NAME} $(shell touch made) `touch made` #"
    cluster = {"RAY_ADDRESS": make_unreachable_address(), "RAY_AUTH_TOKEN": SECRET}
    exit_code, output = checkout.run_make("train-cluster", f"DATA={path}", "ARGS=--storage s3://b", **cluster)
    assert exit_code != 0
    assert f"{checkout.directory}/{path} is not uploaded" in output
    assert "Ray is unreachable" in output and "Traceback" not in output
    assert not (checkout.directory / "made").exists()


def make_unreachable_address():
    return f"http://127.0.0.1:{find_free_port()}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --storage s3://"),
        (["--epochs", "0"], "--epochs"),
        (["--tracking-uri", f"https://me:{SECRET}@mlflow.example"], "set MLFLOW_TRACKING_URI on the cluster"),
        (["--tracking-uri", f"postgresql://db.example/runs?password={SECRET}"], "set MLFLOW_TRACKING_URI"),
    ],
)
def test_submit_with_invalid_settings_fails_before_connecting(checkout, flags, message):
    exit_code, output = checkout.submit_training("--data", DATASET_NAME, *flags, RAY_ADDRESS=make_unreachable_address())
    assert exit_code == 2
    assert message in output and SECRET not in output


@pytest.mark.parametrize(
    ("status", "driver_exit_code", "expected"),
    [("SUCCEEDED", 0, 0), ("FAILED", 2, 2), ("FAILED", -9, 137), ("FAILED", None, 1), ("STOPPED", None, 130)],
)
def test_job_result_maps_the_status_to_a_shell_exit_code(status, driver_exit_code, expected):
    assert JobResult(job_id="job", status=status, driver_exit_code=driver_exit_code).exit_code == expected


@pytest.mark.cluster
class TestOnLocalCluster:
    def test_first_job_stores_its_results_on_s3_and_saves_them_to_disk(self, local_cluster):
        assert "Trained first" in local_cluster.first_log and "make cluster-down" in local_cluster.first_log
        assert local_cluster.get_run_info("first").status == "FINISHED"
        bucket_directory = local_cluster.directory / ".cluster/bucket"
        for pattern in ("prepared/*/packs/*", "train/first/checkpoints/last.*", "mlflow/**/MLmodel"):
            assert list(bucket_directory.glob(pattern)), pattern

    def test_first_job_makes_no_outbound_request(self, local_cluster):
        assert select.select([local_cluster.proxy], [], [], 0)[0] == []

    def test_cluster_up_when_running_changes_nothing(self, local_cluster):
        previous_state = local_cluster.state
        assert local_cluster.run_make("cluster-up")[0] == 0
        assert local_cluster.state == previous_state

    def test_submit_without_the_token_is_rejected(self, local_cluster):
        assert requests.get(f"{local_cluster.address}/api/jobs/").status_code == 401
        for token in ({}, {"RAY_AUTH_TOKEN": "0" * 64}):
            exit_code, output = local_cluster.submit_training(
                "--data=s3://b/d", "--storage=s3://b", RAY_ADDRESS=local_cluster.address, **token
            )
            assert exit_code == 2 and "set RAY_AUTH_TOKEN" in output

    def test_submit_to_ray_address_returns_the_exit_code_of_the_job(self, local_cluster):
        exit_code, output = local_cluster.submit_training(
            "--data=missing",
            "--storage=s3://yolo-ray",
            RAY_ADDRESS=local_cluster.address,
            RAY_AUTH_TOKEN=local_cluster.token,
        )
        assert exit_code == 2
        assert re.search(r"^error: .*missing", output, re.MULTILINE) and "failed" in output

    def test_running_job_exposes_no_secret_stays_on_loopback_and_stops_on_sigint(self, local_cluster):
        flags = "ARGS=--config mine.yaml --epochs 10000 --validate-every 10000 --workers 2 --name endless"
        with local_cluster.start_command(
            *build_make_command("train-cluster", f"DATA={DATASET_NAME}", flags)
        ) as process:
            log = ""
            try:
                while "\nstep " not in log:
                    log += (line := process.stdout.readline())
                    assert line, log
                job_id = re.search(r"^job (\S+)", log, re.MULTILINE)[1]
                package = local_cluster.query_ray_api(f"jobs/{job_id}")["runtime_env"]["working_dir"]
                session = Path(local_cluster.state["scratch"]) / "ray/session_latest"
                directory = session / "runtime_resources/working_dir_files" / Path(package).stem
                uploaded_files = {
                    str(file.relative_to(directory)): file.read_text()
                    for file in directory.rglob("*")
                    if file.is_file() and file.suffix != ".pyc"
                }
                cluster_pids = {process_id.pid for process_id in local_cluster.find_processes()}
                connections = [connection for connection in psutil.net_connections() if connection.pid in cluster_pids]
            finally:
                os.killpg(process.pid, signal.SIGINT)
                log += process.communicate(timeout=120)[0]

        assert uploaded_files.keys() == local_cluster.code_paths | {"settings.yaml"}
        job = local_cluster.query_ray_api(f"jobs/{job_id}")
        ray_logs = [file.read_text(errors="replace") for file in (session / "logs").rglob("*") if file.is_file()]
        visible_text = "".join([*uploaded_files.values(), *ray_logs, json.dumps(job), log])
        for secret in (SECRET, local_cluster.token, local_cluster.state["variables"]["AWS_SECRET_ACCESS_KEY"]):
            assert visible_text.count(secret) == 0
        endpoints = [endpoint for connection in connections for endpoint in (connection.laddr, connection.raddr)]
        hosts = {endpoint.ip.removeprefix("::ffff:") for endpoint in endpoints if endpoint}
        assert hosts - {"::1"} == {"127.0.0.1"}
        assert process.returncode != 0
        assert job["status"] == "STOPPED"
        assert local_cluster.get_run_info("endless").status == "KILLED"

    def test_ray_job_submit_with_the_env_file_trains(self, local_cluster):
        train = (
            f'python -m pipelines train {FAST_FLAGS} --data "$PWD/configs/photos" --epochs 1 --storage s3://yolo-ray'
        )
        exit_code, output = local_cluster.run_command(
            "sh", "-c", f'. .cluster/env && "$0" job submit --working-dir . -- {train}', BIN_DIRECTORY / "ray"
        )
        assert exit_code == 0 and "Trained" in output, output

    def test_tune_cluster_runs_a_sweep_on_s3(self, local_cluster):
        exit_code, output = local_cluster.run_make(
            "tune-cluster", f"DATA={DATASET_NAME}", f"ARGS={FAST_FLAGS} --epochs 2 --trials 2 --name sweep"
        )
        assert exit_code == 0 and "--config s3://yolo-ray/tune/sweep/best.yaml" in output, output
        assert [local_cluster.get_run_info(name).status for name in ("sweep", "trial 0")] == ["FINISHED"] * 2
        assert local_cluster.get_run_info("trial 1").status in ("FINISHED", "KILLED")

    def test_restart_after_a_crash_restores_the_runs_and_cluster_down_leaves_nothing(self, local_cluster):
        process_ids, scratch_directory = local_cluster.find_processes(), Path(local_cluster.state["scratch"])
        head = ProcessId(*local_cluster.state["started"]["ray"][0])
        head.find_process().kill()  # its children are now orphans
        wait_until(lambda: not head.find_process())
        exit_code, output = local_cluster.run_make("cluster-up")
        assert exit_code == 0 and "has died" in output
        client = local_cluster.create_mlflow_client()
        model_path = client.get_model_version_download_uri("shapes", "1").removeprefix("mlflow-artifacts:")
        url = f"{client.tracking_uri}/api/2.0/mlflow-artifacts/artifacts{model_path}/MLmodel"
        assert "python_function" in requests.get(url).text

        process_ids += local_cluster.find_processes()
        assert local_cluster.run_make("cluster-down")[0] == 0
        assert [process_id for process_id in process_ids if process_id.find_process()] == []
        assert not scratch_directory.exists()
        assert list(local_cluster.home.iterdir()) == []
        assert local_cluster.run_make("cluster-down")[0] == 0
