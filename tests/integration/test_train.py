"""`train`, `pretrain` and `import-darknet` on real Ray, MLflow and S3."""

import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import boto3
import mlflow
import pytest
import torch

from pipelines.config.training import ImportConfig, PretrainConfig, TrainConfig
from pipelines.data.loader import load_batches_locally
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.evaluation.validation import Validator
from pipelines.import_darknet import import_darknet
from pipelines.inference.model_loading import read_model_file
from pipelines.pretrain import pretrain
from pipelines.storage import filesystem
from pipelines.train import train
from pipelines.training.initial_weights import load_initial_weights
from pipelines.training.run import open_run
from tests.support.models import make_spec
from yolo_core.darknet.weights import serialize_weights
from yolo_core.errors import RunError, UserError
from yolo_core.images import decode, encode_image
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture(scope="module")
def finished_run(ray_cluster, shapes_dataset, tmp_path_factory):
    """A registered two-worker run with its storage on S3. The batch of 7 gives uneven shards."""
    boto3.client("s3").create_bucket(Bucket="finished-run")
    database_path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    tracking_uri = f"sqlite:///{database_path}"
    config = TrainConfig(
        data=shapes_dataset,
        storage="s3://finished-run/a%25b",
        tracking_uri=tracking_uri,
        name="first",
        register="shapes",
        arch="yolov3-tiny",
        width=0.125,
        image_size=64,
        precision="fp32",
        epochs=6,
        batch_size=7,
        freeze_epochs=1,
        workers=2,
    )
    result = train(config)
    client = mlflow.MlflowClient(tracking_uri, tracking_uri)
    return SimpleNamespace(
        config=config,
        result=result,
        dataset=prepare_dataset(config),
        client=client,
        mlflow_run=client.get_run(result.run_id),
        database_path=database_path,
    )


def test_train_with_two_workers_completes_plan_and_learns(finished_run):
    assert finished_run.result.steps == 78
    assert finished_run.result.metrics["ap50"] > 0.1
    assert finished_run.mlflow_run.info.status == "FINISHED"


def test_train_with_register_creates_version_with_class_names(finished_run):
    assert finished_run.result.model_uri == "models:/shapes/1"
    model_file = read_model_file(finished_run.result.model_uri, finished_run.config)
    assert sorted(model_file.spec.classes) == ["=1+1", "café/<b>", "no"]


def test_train_logs_resolved_defaults_as_parameters(finished_run):
    expected = {"optimizer": "muon", "learning_rate": "0.02", "lambda_obj": "1.0"}
    assert finished_run.mlflow_run.data.params.items() >= expected.items()


def test_train_logs_loss_speed_and_validation_metrics(finished_run):
    metric_names = finished_run.mlflow_run.data.metrics.keys()
    assert metric_names >= {"loss/coord", "loss/obj", "loss/noobj", "loss/class", "learning_rate", "image_size"}
    assert metric_names >= {"speed/images_per_second", "speed/data_wait_share", "val/coco_ap", "val/voc07_ap50"}
    assert sum(name.startswith("val_coco_ap_by_class/") for name in metric_names) == 3


def test_train_by_default_uses_several_image_sizes(finished_run):
    history = finished_run.client.get_metric_history(finished_run.result.run_id, "image_size")
    assert len({point.value for point in history}) > 1


def test_train_logs_visualizations_to_storage(finished_run):
    artifacts = finished_run.client.list_artifacts(finished_run.result.run_id, "pictures")
    assert {Path(artifact.path).name for artifact in artifacts} == {"augmented_batch.jpg", "truth_and_predictions.jpg"}
    assert finished_run.mlflow_run.info.artifact_uri.startswith(finished_run.config.storage)


def test_train_logs_dataset_fingerprint(finished_run):
    (dataset_input,) = finished_run.mlflow_run.inputs.dataset_inputs
    assert dataset_input.dataset.digest == finished_run.dataset.manifest.fingerprint


def test_train_on_s3_does_not_log_the_secret_key(finished_run):
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in finished_run.database_path.read_bytes()


def test_validation_with_two_workers_equals_single_process(finished_run):
    model_file = read_model_file(finished_run.result.model_uri, finished_run.config)
    split = finished_run.dataset.load_split("val")
    validator = Validator(split, load_batches_locally, 4, torch.device("cpu"), "fp32", cuda_graphs=False)

    expected = validator.validate(model_file.build_network(), model_file.spec)

    assert finished_run.result.metrics == pytest.approx(expected.metrics, abs=1e-4)
    assert finished_run.mlflow_run.data.metrics["val/images"] == 13


def test_train_repeated_with_other_worker_count_changes_nothing(finished_run):
    client, run_info = finished_run.client, finished_run.mlflow_run.info
    checkpoint_path = f"{finished_run.result.folder}/checkpoints/last.safetensors"
    checkpoint = filesystem.read_bytes(checkpoint_path)

    assert train(finished_run.config.with_changes(workers=1)) == finished_run.result

    assert filesystem.read_bytes(checkpoint_path) == checkpoint
    assert [run.info.end_time for run in client.search_runs([run_info.experiment_id])] == [run_info.end_time]


@pytest.mark.parametrize(
    ("changes", "expected_message"), [({"epochs": 9}, "epochs was 6 and is now 9"), ({"max_side": 64}, "dataset was")]
)
def test_train_repeated_with_other_settings_fails_without_new_run(finished_run, changes, expected_message):
    with pytest.raises(UserError, match=expected_message):
        train(finished_run.config.with_changes(**changes))
    assert len(finished_run.client.search_runs([finished_run.mlflow_run.info.experiment_id])) == 1


def test_train_with_corrupt_images_fails_without_retry(fast_train_settings, capfd):
    config = TrainConfig(**fast_train_settings)
    for pack_path in Path(prepare_dataset(config).directory).glob("packs/*"):
        pack_path.write_bytes(bytes(pack_path.stat().st_size))

    with pytest.raises(RunError, match="not a JPEG"):
        train(config)

    assert capfd.readouterr().err.count("training on") == 1
    client = mlflow.MlflowClient(f"sqlite:///{config.storage}/mlflow.db")
    assert [run.info.status for run in client.search_runs(["1"])] == ["FAILED"]


def test_train_with_name_of_live_run_is_refused(fast_train_settings):
    config = TrainConfig(**fast_train_settings, name="live")
    with (
        open_run(config, "live", f"{config.storage}/train/live"),
        pytest.raises(UserError, match="--name live is in use by another process"),
    ):
        train(config)


def test_train_on_s3_takes_percent_sign_literally(finished_run):
    keys = [item["Key"] for item in boto3.client("s3").list_objects_v2(Bucket="finished-run")["Contents"]]
    assert any("/first/ray/" in key for key in keys)
    assert {key.partition("/")[0] for key in keys} == {"a%25b"}


def test_train_with_too_many_workers_names_the_missing_resources(fast_train_settings):
    config = TrainConfig(**fast_train_settings | {"batch_size": 999}, workers=999, wait_minutes=0)
    with pytest.raises(UserError, match="this machine has"):
        train(config.with_changes(device="gpu"))
    with pytest.raises(UserError, match=r"timed out .* 999 workers with 1 CPU each; the cluster has"):
        train(config.with_changes(device="cpu"))


def write_box_crops(split, classes, output_directory, max_crops_per_class):
    """Write the boxes of a detection split as a classification dataset, with one directory per class."""
    crop_counts = Counter()
    for image_index in range(len(split)):
        image, ground_truth = decode(split.read_image(image_index)), split.get_ground_truth(image_index)
        for (x1, y1, x2, y2), label in zip(ground_truth.boxes.astype(int), ground_truth.labels, strict=True):
            if crop_counts[label] < max_crops_per_class:
                crop_counts[label] += 1
                path = f"{output_directory}/{classes[label]}/{crop_counts[label]}.JPEG"
                filesystem.write_bytes(path, encode_image(image[y1:y2, x1:x2]))


@pytest.fixture(scope="module")
def pretrain_result(ray_cluster, public_data_directory, tmp_path_factory):
    """A classifier of the three blood cell types in BCCD."""
    directory = tmp_path_factory.mktemp("pretrain")
    bccd = prepare_dataset(TrainConfig(data=public_data_directory / "bccd/BCCD", storage=directory))
    for split_name, max_crops_per_class in {"train": 64, "val": 20}.items():
        output_directory = directory / "cells" / split_name
        write_box_crops(bccd.load_split(split_name), bccd.manifest.classes, output_directory, max_crops_per_class)
    plan_settings = {"image_size": 32, "final_size": 64, "epochs": 12, "final_epochs": 4, "batch_size": 16}
    config = PretrainConfig(data=directory / "cells", storage=directory, arch="darknet19", width=0.125, **plan_settings)
    return pretrain(config)


def test_pretrain_on_blood_cells_learns(pretrain_result):
    assert pretrain_result.metrics["top1"] > 0.9


def test_pretrain_with_final_epochs_ends_at_final_size(pretrain_result):
    assert ModelFile.from_path(f"{pretrain_result.folder}/checkpoints/last.safetensors").spec.image_size == 64


def test_initial_weights_from_classifier_initialize_detector_backbone(pretrain_result):
    config, initial_weights = load_initial_weights(TrainConfig(data="unused", weights=pretrain_result.model_uri))
    detector_weights = initial_weights.adapt_to_spec(make_spec(config.arch, width=config.width), seed=0).weights

    assert config.arch == "yolov2"
    classifier_weights = ModelFile.from_path(pretrain_result.model_uri).weights
    backbone_keys = [key for key in classifier_weights if key.startswith("backbone.")]
    assert backbone_keys
    assert all(torch.equal(detector_weights[key], classifier_weights[key]) for key in backbone_keys)


@pytest.fixture(scope="module")
def darknet_network():
    return build_network(make_spec("yolov3-tiny", 80))


@pytest.fixture
def import_config(public_data_directory, darknet_network, tmp_path):
    """Refers to the weights file of `darknet_network`, which has a `.names` file beside it."""
    weights_path, names_path = tmp_path / "custom.weights", tmp_path / "custom.names"
    weights_path.write_bytes(serialize_weights(darknet_network))
    names_path.write_bytes((public_data_directory / "darknet/data/coco.names").read_bytes())
    cfg_path = public_data_directory / "darknet/cfg/yolov3-tiny.cfg"
    return ImportConfig(cfg=cfg_path, weights=weights_path, names=names_path, storage=tmp_path, register="custom")


def test_import_darknet_registers_model_with_same_weights(import_config):
    model_file = read_model_file(import_darknet(import_config).model_uri, import_config)
    assert model_file.spec.classes[16] == "dog"
    assert serialize_weights(model_file.build_network()) == Path(import_config.weights).read_bytes()


def test_import_darknet_with_truncated_weights_reports_both_sizes(import_config):
    os.truncate(import_config.weights, Path(import_config.weights).stat().st_size - 8)
    with pytest.raises(UserError, match=r"35,434,948 bytes.* 35,434,956"):
        import_darknet(import_config)


def test_initial_weights_from_darknet_file_keep_outputs_of_known_classes(import_config, darknet_network):
    _, initial_weights = load_initial_weights(
        TrainConfig(data="unused", arch="yolov3-tiny", weights=import_config.weights)
    )
    network = initial_weights.adapt_to_spec(make_spec("yolov3-tiny", ["dog"]), seed=0).build_network()

    box_value_count, dog_label = 5, 16
    actual = network.levels[0].output.weight[box_value_count]
    assert torch.equal(actual, darknet_network.levels[0].output.weight[box_value_count + dog_label])
