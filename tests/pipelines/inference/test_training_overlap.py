"""No score comes from an image that a model trained on, unless --split asks for it."""

import shutil
import tarfile
from pathlib import Path

import pytest

from pipelines.compare import compare
from pipelines.config.inference import CompareConfig, EvalConfig
from pipelines.config.training import TrainConfig
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.evaluate import evaluate
from pipelines.evaluation.evaluator import Evaluator
from pipelines.inference.model_loading import read_model_file
from pipelines.training.context import WorkerContext
from pipelines.training.initial_weights import load_initial_weights
from pipelines.training.job import build_detector_job
from pipelines.training.loop import TrainingLoop
from yolo_core.datasets.synthetic import generate_sample, write_voc_dataset
from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile
from yolo_core.training_images import TrainingImages

IMAGE_COUNT = 40


def write_dataset_without_splits(directory, first_seed, image_count=IMAGE_COUNT):
    write_voc_dataset(directory, image_count, 0, 120, lambda seed, size: generate_sample(first_seed + seed, size))
    shutil.rmtree(directory / "ImageSets")
    return directory


def build_evaluator(model_path, data, storage, **settings):
    config = EvalConfig(model=model_path, data=data, storage=storage, **settings)
    return Evaluator(config, {config.model: read_model_file(config.model, config)})


@pytest.fixture(scope="module")
def unsplit_directory(tmp_path_factory):
    return write_dataset_without_splits(tmp_path_factory.mktemp("unsplit"), first_seed=1000)


@pytest.fixture(scope="module")
def job(unsplit_directory, model_directory, tmp_path_factory):
    """A finished run that fine-tuned `model_directory` on downscaled copies of the images in `unsplit_directory`."""
    storage = tmp_path_factory.mktemp("fine-tuned")
    settings = {"epochs": 1, "image_size": 96, "max_side": 100, "multi_scale": False, "precision": "fp32"}
    config = TrainConfig(data=unsplit_directory, storage=storage, weights=model_directory, **settings)
    config, initial_weights = load_initial_weights(config)
    job = build_detector_job(config, prepare_dataset(config), f"{storage}/train/run", initial_weights)
    TrainingLoop(job, WorkerContext()).run()
    return job


@pytest.fixture(scope="module")
def holdout_names(job):
    return job.dataset.load_split("val").image_names


def test_evaluate_without_splits_reproduces_validation_metrics(job, unsplit_directory, holdout_names, tmp_path):
    result = evaluate(EvalConfig(model=job.run_directory, data=unsplit_directory, storage=tmp_path, precision="fp32"))

    assert (result.images, result.left_out) == (len(holdout_names), IMAGE_COUNT - len(holdout_names))
    assert result.metrics == pytest.approx(ModelFile.from_path(f"{job.run_directory}/model").spec.metrics, abs=1e-4)
    assert result.metrics["ap50"] > 0
    assert f"{result.images} val images ({result.left_out} training images left out)" in result.format_summary()


@pytest.mark.parametrize("checkpoint_name", ["best", "last"])
def test_evaluator_with_checkpoint_keeps_holdout_and_new_images(job, holdout_names, tmp_path, checkpoint_name):
    grown_directory = write_dataset_without_splits(tmp_path / "data", first_seed=1000, image_count=IMAGE_COUNT + 3)
    checkpoint_path = f"{job.run_directory}/checkpoints/{checkpoint_name}.safetensors"

    evaluator = build_evaluator(checkpoint_path, grown_directory, tmp_path / "runs")

    assert len(evaluator.split) == len(holdout_names) + 3
    assert set(holdout_names) < set(evaluator.split.image_names)


def test_evaluator_excludes_renamed_training_images_of_ancestor(job, tmp_path):
    data = write_dataset_without_splits(tmp_path / "data", first_seed=155, image_count=8)  # its train split ends at 159
    evaluator = build_evaluator(job.run_directory, data, tmp_path / "runs")
    assert [Path(name).stem for name in evaluator.split.image_names] == ["000005", "000006", "000007"]


def test_evaluator_with_only_training_images_raises(job, tmp_path):
    data = write_dataset_without_splits(tmp_path / "data", first_seed=0, image_count=4)
    with pytest.raises(UserError, match=r"all 4 val images were used to train .*--split all"):
        build_evaluator(job.run_directory, data, tmp_path / "runs")


def test_evaluator_with_explicit_split_keeps_training_images(job, unsplit_directory, tmp_path):
    train_evaluator = build_evaluator(job.run_directory, unsplit_directory, tmp_path, split="train")
    all_evaluator = build_evaluator(job.run_directory, unsplit_directory, tmp_path, split="all")

    assert train_evaluator.split.image_names == job.dataset.load_split("train").image_names
    assert (len(all_evaluator.split), all_evaluator.excluded_image_count) == (IMAGE_COUNT, 0)
    with pytest.raises(UserError, match="no test split"):
        build_evaluator(job.run_directory, unsplit_directory, tmp_path, split="test")


def test_compare_excludes_training_images_of_either_model(
    model_directory, descendant_model_path, dataset_directory, storage_directory
):
    paths = {"data": dataset_directory, "storage": storage_directory}
    result = compare(CompareConfig(first=model_directory, second=descendant_model_path, **paths))

    assert (result.images, result.left_out, result.metrics["ap"].difference) == (19, 5, 0)
    assert "5 training images left out" in result.format_summary()


def test_evaluator_with_only_fingerprint_applies_holdout_rule(job, unsplit_directory, holdout_names, tmp_path, capsys):
    model_file = ModelFile.from_path(f"{job.run_directory}/model")
    training_images = TrainingImages(dataset_fingerprints=(job.dataset.manifest.fingerprint,))
    model_path = tmp_path / "model.safetensors"
    ModelFile(model_file.spec, model_file.weights, training_images=training_images).write_file(model_path)
    other_directory = write_dataset_without_splits(tmp_path / "data", first_seed=2000, image_count=4)

    assert len(build_evaluator(model_path, other_directory, tmp_path / "runs").split) == 4
    assert "cannot be left out" in capsys.readouterr().err
    evaluator = build_evaluator(model_path, unsplit_directory, tmp_path / "runs", max_side=100)
    assert evaluator.split.image_names == holdout_names


@pytest.mark.parametrize("storage_name", ["runs", "other"])
def test_evaluator_with_version_1_model_excludes_its_stored_train_split(tmp_path, storage_name):
    with tarfile.open(Path(__file__).parents[2] / "formats/version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.rmtree(tmp_path / "shapes/ImageSets")

    evaluator = build_evaluator(tmp_path / "runs/train/finished", tmp_path / "shapes", tmp_path / storage_name)

    assert (len(evaluator.split), evaluator.excluded_image_count) == (6, 24)
