"""Everything that release 0.1.0 stored still opens, resumes and predicts."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from pipelines.config.data import PrepareConfig
from pipelines.config.training import TrainConfig, TuneConfig
from pipelines.prepare import prepare
from pipelines.train import train
from pipelines.tune import tune
from yolo_core.detector import Detector
from yolo_core.images import decode
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network

_PREDICT_WITH_LOGGED_MODEL = """
import json, pathlib, sys
import mlflow, pandas
if sys.argv[1] == "current":
    import yolo_core.detector
model = mlflow.pyfunc.load_model("logged_model")
images = pandas.DataFrame({"image": [pathlib.Path("image.png").read_bytes()]})
boxes = model.predict(images, params={"min_score": 0.001})["detections"][0]
print(json.dumps([sys.modules["yolo_core"].__file__, [list(box.values()) for box in boxes]]))
"""


@pytest.fixture
def release_directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def expected(release_directory):
    return json.loads((release_directory / "expected.json").read_text())


@pytest.fixture
def run_settings(release_directory):
    paths = {"data": release_directory / "shapes", "storage": release_directory / "runs"}
    network = {"arch": "yolov3-tiny", "width": 0.01, "image_size": 64, "precision": "fp32"}
    return paths | network | {"batch_size": 8, "threads": 1, "multi_scale": False}


def assert_boxes_match(actual_boxes, expected_boxes, score_tolerance=0.002, pixel_tolerance=0.05):
    for (label, score, *corners), expected_box in zip(actual_boxes[: len(expected_boxes)], expected_boxes, strict=True):
        assert label == expected_box[0]
        assert score == pytest.approx(expected_box[1], rel=score_tolerance)
        assert corners == pytest.approx(expected_box[2:], abs=pixel_tolerance)


@pytest.mark.parametrize("arch", ["yolov3", "yolov3-spp", "yolov3-tiny", "yolov2", "yolov1"])
def test_detector_file_gives_the_same_boxes(release_directory, expected, arch):
    detector = Detector.load(release_directory / f"models/{arch}.safetensors", "cpu", "fp32")
    assert_boxes_match(detector.find(release_directory / "image.png"), expected["models"][arch])


@pytest.mark.parametrize("arch", ["darknet19", "darknet53"])
def test_classifier_file_gives_the_same_logits(release_directory, expected, arch):
    model_file = ModelFile.from_path(release_directory / f"models/{arch}.safetensors")
    network = build_network(model_file.spec).eval()
    network.load_state_dict(model_file.weights)
    pixels = torch.tensor(decode((release_directory / "image.png").read_bytes()))
    (logits,) = network(pixels[None, :64, :64].permute(0, 3, 1, 2) / 255)
    assert logits[0].tolist() == pytest.approx(expected["models"][arch], abs=1e-3)


def test_timm_backbone_keeps_its_weight_keys(release_directory):
    spec = ModelFile.from_path(release_directory / "models/yolov3-tiny.safetensors").spec
    keys = build_network(spec.model_copy(update={"backbone": "resnet10t"})).state_dict().keys()
    assert keys >= {"backbone.mean", "backbone.std", "backbone.body.layer4.0.conv2.weight"}


@pytest.mark.parametrize("code", ["current", "stored"])
def test_logged_model_predicts_with_the_current_or_its_stored_code(release_directory, expected, code):
    command = [sys.executable, "-c", _PREDICT_WITH_LOGGED_MODEL, code]
    output = subprocess.run(command, cwd=release_directory, stdout=subprocess.PIPE, check=True).stdout
    package_path, boxes = json.loads(output.splitlines()[-1])
    assert ("logged_model" in package_path) == (code == "stored")
    assert_boxes_match(boxes, expected["logged_model"][:1], 0.05, 1)  # it may run in 16 bits


def test_prepared_dataset_opens(release_directory, expected):
    directory = release_directory / "runs/prepared" / expected["fingerprint"]
    result = prepare(PrepareConfig(data=directory, storage=release_directory / "other"))
    assert result.classes == ["disc", "square", "triangle"]
    assert (result.splits["train"].images, result.splits["val"].images) == (24, 6)


def test_source_prepared_again_has_the_same_fingerprint(release_directory, expected):
    """Otherwise its runs would refuse to resume."""
    result = prepare(PrepareConfig(data=release_directory / "shapes", storage=release_directory / "other"))
    assert result.fingerprint == expected["fingerprint"]


def test_stopped_run_resumes_at_its_step(release_directory, run_settings, expected, ray_cluster, capfd):
    shutil.rmtree(release_directory / "shapes")
    prepared_directory = release_directory / "runs/prepared" / expected["fingerprint"]

    result = train(TrainConfig(**run_settings | {"data": prepared_directory}, name="stopped", epochs=4))

    history = json.loads(Path(result.folder, "outcome.json").read_text())["progress"]["history"]
    losses = {str(r["step"]): r["metrics"]["loss/total"] for r in history if "loss/total" in r["metrics"]}
    assert "resuming at step 6" in capfd.readouterr().err
    assert result.steps == 12
    assert ModelFile.from_path(f"{result.folder}/checkpoints/last.safetensors").spec.sixteen_bit_rule == "high-byte"
    assert losses.pop("7")  # a run logs its first step, also after resuming
    assert losses == pytest.approx({k: v for k, v in expected["stopped"]["losses"].items() if k != "7"}, rel=0.01)


def test_finished_run_is_registered_without_training(run_settings, expected, ray_cluster):
    result = train(TrainConfig(**run_settings, name="finished", epochs=30, validate_every=15, register="shapes"))
    assert {"steps": result.steps, "metrics": result.metrics} == expected["finished"]
    assert result.model_uri == "models:/shapes/1"


def test_sweep_keeps_its_trials_when_extended(run_settings, expected, ray_cluster):
    result = tune(TuneConfig(**run_settings, name="sweep", epochs=1, trials=3, concurrent_trials=1))
    trials = sorted((trial.model_dump(mode="json") for trial in result.trials), key=lambda trial: trial["number"])
    assert trials[:2] == sorted(expected["sweep"], key=lambda trial: trial["number"])
    assert trials[2]["status"] == "finished"
