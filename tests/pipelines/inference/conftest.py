import hashlib

import pytest

from pipelines import load_detector
from pipelines.config.training import TrainConfig
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.tracking import registry
from pipelines.tracking.client import create_client, get_or_create_experiment
from pipelines.training.context import WorkerContext
from pipelines.training.job import build_detector_job
from pipelines.training.loop import TrainingLoop
from yolo_core.datasets.synthetic import write_voc_dataset
from yolo_core.model_file import ModelFile
from yolo_core.training_images import TrainingImages, truncate_digests


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    """The dataset that `model_directory` was trained on, with the classes disc, square and triangle."""
    return write_voc_dataset(tmp_path_factory.mktemp("shapes"), train_count=160, val_count=24, image_size=120)


@pytest.fixture(scope="session")
def model_directory(dataset_directory, tmp_path_factory):
    """A narrow detector with an AP50 above 0.4."""
    run_directory = tmp_path_factory.mktemp("trained")
    network = {"arch": "yolov3-tiny", "width": 0.125, "image_size": 96, "precision": "fp32"}
    schedule = {"epochs": 14, "validate_every": 14, "multi_scale": False, "mosaic": 0, "learning_rate": 0.01}
    config = TrainConfig(data=dataset_directory, storage=run_directory, **network, **schedule)
    job = build_detector_job(config, prepare_dataset(config), str(run_directory))
    TrainingLoop(job, WorkerContext()).run()
    assert ModelFile.from_path(run_directory / "model").spec.metrics["ap50"] > 0.4
    return run_directory / "model"


@pytest.fixture(scope="session")
def model_spec(model_directory):
    return ModelFile.from_path(model_directory).spec


@pytest.fixture(scope="session")
def fp32_detector(model_directory):
    return load_detector(model_directory, precision="fp32")


@pytest.fixture(scope="session")
def worse_model_path(model_directory, tmp_path_factory):
    """The same weights, with the names of the first two classes swapped."""
    model_file = ModelFile.from_path(model_directory)
    first, second, *others = model_file.spec.classes
    swapped_spec = model_file.spec.model_copy(update={"classes": [second, first, *others]})
    path = tmp_path_factory.mktemp("worse") / "model.safetensors"
    path.write_bytes(ModelFile(swapped_spec, model_file.weights).to_bytes())
    return path


@pytest.fixture(scope="session")
def descendant_model_path(model_directory, dataset_directory, tmp_path_factory):
    """The same weights, with a record of having also trained on five of the val images."""
    model_file = ModelFile.from_path(model_directory)
    image_paths = sorted(dataset_directory.glob("JPEGImages/*"))[-5:]
    content_hashes = truncate_digests(hashlib.sha256(path.read_bytes()).digest() for path in image_paths)
    training_images = model_file.training_images | TrainingImages(content_hashes)
    path = tmp_path_factory.mktemp("descendant") / "model.safetensors"
    ModelFile(model_file.spec, model_file.weights, training_images=training_images).write_file(path)
    return path


@pytest.fixture(scope="session")
def storage_directory(tmp_path_factory):
    """Shared by all tests, because creating its MLflow database takes seconds."""
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="session")
def mlflow_client(storage_directory):
    return create_client(f"sqlite:///{storage_directory}/mlflow.db", str(storage_directory))


@pytest.fixture(scope="session")
def register_model(mlflow_client, storage_directory):
    """A function that publishes a model directory or file in a new run, and returns its URI."""

    def register_model(model_path, name, client=mlflow_client):
        run = client.create_run(get_or_create_experiment(client, "tests", str(storage_directory)))
        file_path = model_path / "model.safetensors" if model_path.is_dir() else model_path
        return registry.publish_model(client, run.info.run_id, str(file_path), name)

    return register_model


@pytest.fixture(autouse=True)
def require_empty_working_directory(tmp_path_factory, monkeypatch):
    """MLflow creates ./mlflow.db if any call falls back to its global tracking URI."""
    working_directory = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(working_directory)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    yield
    assert not list(working_directory.iterdir())
