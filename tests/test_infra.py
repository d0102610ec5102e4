"""The checks of infra/ that run without Docker, Kubernetes or a cloud."""

import http.server
import runpy
import shlex
import subprocess
import sys
import threading

import botocore.session
import pytest
import ray
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config

from pipelines.version import VERSION
from tests.support.servers import ROOT, find_free_port, run_cli

SPOT_WATCHER_PATH = ROOT / "infra/wait_for_spot_notice.py"


def read_manifest(name):
    return yaml.safe_load((ROOT / "infra" / name).read_text())


def test_launcher_config_matches_the_ray_and_ec2_schemas():
    config = prepare_config(read_manifest("aws-spot.yaml"))
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    request_shape = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node_type in config["available_node_types"].values():
        validate_parameters(node_type["node_config"] | {"MinCount": 1, "MaxCount": 1}, request_shape)


def test_ray_job_names_the_installed_versions():
    cluster = read_manifest("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    images = {group["template"]["spec"]["containers"][0]["image"] for group in groups}
    assert images == {read_manifest("aws-spot.yaml")["docker"]["image"]} == {f"REGISTRY/yolo-ray:{VERSION}"}


def test_ray_job_entrypoint_parses_and_fails_only_on_its_missing_data(tmp_path):
    entrypoint = read_manifest("rayjob.yaml")["spec"]["entrypoint"].removeprefix("python -m pipelines")
    arguments = [
        word.replace("/app", str(ROOT)).replace("s3://BUCKET", str(tmp_path)) for word in shlex.split(entrypoint)
    ]
    process = run_cli(*arguments, cwd=tmp_path)
    assert process.returncode == 2
    assert f"{tmp_path}/coco" in process.stderr


@pytest.fixture
def metadata_service():
    """A mock of EC2's service: it requires a token, and returns a notice on the second request."""
    statuses = [404, 200]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.send_status(200 if self.headers["X-aws-ec2-metadata-token-ttl-seconds"] else 400, b"token")

        def do_GET(self):
            assert self.path == "/latest/meta-data/spot/instance-action"
            self.send_status(statuses.pop(0) if self.headers["X-aws-ec2-metadata-token"] == "token" else 401)

        def send_status(self, status, body=b""):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", statuses
        server.shutdown()


def test_spot_watcher_exits_only_after_the_notice(metadata_service):
    url, pending_statuses = metadata_service
    assert subprocess.run([sys.executable, SPOT_WATCHER_PATH, url], timeout=60).returncode == 0
    assert pending_statuses == []


def test_spot_watcher_with_an_unreachable_service_reports_no_notice():
    assert not runpy.run_path(str(SPOT_WATCHER_PATH))["has_interruption_notice"](f"http://127.0.0.1:{find_free_port()}")
