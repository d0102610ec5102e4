import os
from pathlib import Path

import boto3
import pytest
from hypothesis import settings

from pipelines.runtime import cluster
from pipelines.runtime.environment import MLFLOW_DEFAULTS
from tests.support import servers
from yolo_core.datasets import synthetic

settings.register_profile("fast", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("fast")


def pytest_configure():
    """Tests import and call MLflow directly too, outside any command."""
    for name, value in MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the modules with GPU tests, since a GPU host may lack the others' dependencies."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text()
    return None


@pytest.fixture(scope="session")
def public_data_directory():
    """The directory of public datasets, which the project does not ship."""
    if not os.environ.get("YOLO_RAY_TEST_DATA"):
        pytest.skip("YOLO_RAY_TEST_DATA is not set")
    return Path(os.environ["YOLO_RAY_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def s3_server():
    """A real S3 endpoint. Processes started after it inherit its variables."""
    with servers.run_s3_server() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def bucket(s3_server):
    """The URI of a new, empty bucket."""
    name = f"bucket-{os.urandom(4).hex()}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def ray_cluster(s3_server):
    """One embedded Ray for all tests that call command functions, since each start takes seconds."""
    with cluster.connect(reserved_cpus=6):
        yield


@pytest.fixture(scope="session")
def shapes_dataset(tmp_path_factory):
    """A small VOC dataset, with class names that need escaping in HTML, CSV and YAML."""
    directory = tmp_path_factory.mktemp("shapes")
    synthetic.write_voc_dataset(directory, train_count=90, val_count=13, image_size=96)
    for path in directory.glob("Annotations/*.xml"):
        text = path.read_text().replace("disc", "café/&lt;b&gt;").replace("square", "=1+1").replace("triangle", "no")
        path.write_text(text)
    return directory


@pytest.fixture
def fast_train_settings(shapes_dataset, tmp_path):
    """The settings of a run that takes seconds: 12 steps per epoch."""
    network_settings = {"arch": "yolov3-tiny", "width": 0.125, "image_size": 64, "precision": "fp32"}
    return network_settings | {"data": str(shapes_dataset), "storage": str(tmp_path), "epochs": 2, "batch_size": 8}
