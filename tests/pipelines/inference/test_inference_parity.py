"""An image gives the same labels, scores and boxes on every path to the model."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import requests
import torch
from PIL import ExifTags, Image

from pipelines import load_detector
from pipelines.config.inference import EvalConfig, ExportConfig
from pipelines.evaluate import evaluate
from pipelines.export import export
from pipelines.tracking import registry
from tests.support.inference import run_mlflow_server, run_predict
from tests.support.servers import ROOT
from yolo_core.datasets.synthetic import generate_sample
from yolo_core.detector import Box, suppress
from yolo_core.errors import UserError
from yolo_core.images import decode
from yolo_core.spec import ModelSpec

MIN_SCORE = 0.2
SCORE_TOLERANCE = 1e-4
PIXEL_TOLERANCE = 0.01

# Only the stored copy of yolo_core is importable, and neither Ray nor pipelines is.
PREDICT_WITH_STORED_CODE = """
import sys
sys.modules.update(ray=None, pipelines=None)
import mlflow, pandas
model = mlflow.pyfunc.load_model(sys.argv[1])
assert sys.modules["yolo_core"].__file__.startswith(sys.argv[1])
images = pandas.DataFrame({"image": [open(path, "rb").read() for path in sys.argv[3:]]})
print(model.predict(images, {"min_score": float(sys.argv[2])}).detections.to_json(orient="values"))
"""


def assert_boxes_match(actual_by_image, expected_by_image):
    for actual_boxes, expected_boxes in zip(actual_by_image, expected_by_image, strict=True):
        assert expected_boxes
        for actual, expected in zip(actual_boxes, expected_boxes, strict=True):
            assert actual.label == expected.label
            assert actual.score == pytest.approx(expected.score, abs=SCORE_TOLERANCE)
            assert actual[2:] == pytest.approx(expected[2:], abs=PIXEL_TOLERANCE)


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """A YOLO dataset: a wide image, a tall image, and the wide image stored with an EXIF rotation."""
    directory = tmp_path_factory.mktemp("images")
    wide_image = Image.fromarray(generate_sample(3, 200)[0][:120])
    tall_image = Image.fromarray(generate_sample(8, 200)[0][:, :110])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    wide_image.save(directory / "a.png")
    tall_image.save(directory / "b.jpg")
    wide_image.transpose(Image.Transpose.ROTATE_90).save(directory / "c.png", exif=exif)
    paths = sorted(directory.iterdir())
    for label, path in enumerate(paths):
        path.with_suffix(".txt").write_text(f"{label} 0.5 0.5 0.2 0.2")
    (directory / "classes.txt").write_text("disc\nsquare\ntriangle\n")
    return paths


@pytest.fixture(scope="module")
def expected_boxes(fp32_detector, image_paths):
    return [fp32_detector.find(path, MIN_SCORE) for path in image_paths]


@pytest.fixture(scope="module")
def expected_served_boxes(model_directory, image_paths):
    """A logged model has no precision setting, so its reference has the default precision and the same batches."""
    detector = load_detector(model_directory)
    return [detector.named(detections) for detections in detector(image_paths, MIN_SCORE)]


@pytest.fixture(scope="module")
def pyfunc_directory(model_directory, register_model, mlflow_client):
    return registry.find_version(mlflow_client, register_model(model_directory, "served")).source


@pytest.fixture(scope="module")
def post_images(pyfunc_directory, tmp_path_factory):
    """A function that sends encoded images to `mlflow models serve`, and returns the response."""
    arguments = "models", "serve", "-m", pyfunc_directory, "--env-manager", "local"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with run_mlflow_server(*arguments, cwd=tmp_path_factory.mktemp("server"), env=environment) as url:

        def post_images(encoded_images, min_score):
            records = [{"image": base64.b64encode(image).decode()} for image in encoded_images]
            body = {"dataframe_records": records, "params": {"min_score": min_score}}
            return requests.post(f"{url}/invocations", json=body, timeout=120)

        yield post_images


@pytest.fixture(scope="module")
def onnx_path(model_directory, tmp_path_factory):
    (path,) = export(ExportConfig(model=model_directory, out=tmp_path_factory.mktemp("onnx") / "shapes.onnx")).files
    return path


def test_detector_with_exif_rotation_matches_unrotated_image(expected_boxes):
    assert expected_boxes[0]
    assert expected_boxes[2] == expected_boxes[0]


def test_evaluate_results_match_detector(model_directory, image_paths, expected_boxes, tmp_path):
    result = evaluate(EvalConfig(model=model_directory, data=image_paths[0].parent, storage=tmp_path, precision="fp32"))
    boxes_by_name = {path.name: [] for path in image_paths}
    for row in json.loads(Path(result.coco_results).read_text()):
        if row["score"] >= MIN_SCORE:
            x, y, width, height = row["bbox"]
            label = result.confusion.classes[row["category_id"]]
            boxes_by_name[row["image_id"]].append(Box(label, row["score"], x, y, x + width, y + height))
    assert_boxes_match(boxes_by_name.values(), expected_boxes)


def test_predict_rows_match_detector(model_directory, image_paths, expected_boxes, tmp_path):
    result = run_predict(model_directory, image_paths, tmp_path, min_score=MIN_SCORE)
    rows_by_image = pd.read_parquet(result.detections).groupby("image")
    actual = [[Box(*row) for row in rows[list(Box._fields)].to_numpy()] for _, rows in rows_by_image]
    assert_boxes_match(actual, expected_boxes)


def test_pyfunc_without_ray_or_pipelines_matches_detector(pyfunc_directory, image_paths, expected_served_boxes):
    arguments = pyfunc_directory, str(MIN_SCORE), *image_paths
    command = [sys.executable, "-I", "-B", "-c", PREDICT_WITH_STORED_CODE, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    actual = [[Box(**box) for box in boxes] for boxes in json.loads(process.stdout)]
    assert_boxes_match(actual, expected_served_boxes)


def test_model_server_response_matches_detector(post_images, image_paths, expected_served_boxes):
    rows = post_images([path.read_bytes() for path in image_paths], MIN_SCORE).json()["predictions"]
    assert_boxes_match([[Box(**box) for box in row["detections"]] for row in rows], expected_served_boxes)


def test_model_server_without_detections_returns_empty_list(post_images, image_paths):
    assert post_images([image_paths[0].read_bytes()], 1.0).json() == {"predictions": [{"detections": []}]}


def test_model_server_with_invalid_image_returns_400_with_row_index(post_images, image_paths):
    response = post_images([image_paths[0].read_bytes(), b"text"], MIN_SCORE)
    assert response.status_code == 400
    assert "the image in row 1" in response.text


def test_onnx_outputs_after_nms_match_detector(onnx_path, image_paths, expected_boxes):
    session = onnxruntime.InferenceSession(onnx_path)
    metadata = session.get_modelmeta().custom_metadata_map
    spec, classes = ModelSpec.model_validate_json(metadata["spec"]), json.loads(metadata["classes"])
    actual = []
    for path in image_paths:
        image = decode(path.read_bytes())
        letterbox = spec.letterbox(image.shape[1], image.shape[0])
        batch = letterbox.paint(image).transpose(2, 0, 1)[None] / np.float32(255)
        boxes, scores = map(torch.from_numpy, session.run(None, {"images": batch}))
        (detections,) = suppress(boxes, scores, [letterbox], spec, MIN_SCORE)
        rows = zip(detections.labels, detections.scores, detections.boxes, strict=True)
        actual.append([Box(classes[label], score, *corners) for label, score, corners in rows])
    assert_boxes_match(actual, expected_boxes)


def test_export_onnx_file_contains_no_source_path(onnx_path):
    assert str(ROOT).encode() not in Path(onnx_path).read_bytes()


def test_export_with_existing_file_requires_overwrite(model_directory, onnx_path):
    with pytest.raises(UserError, match="--overwrite"):
        export(ExportConfig(model=model_directory, out=onnx_path))


def test_export_darknet_names_files_after_out(model_directory, tmp_path):
    settings = {"model": model_directory, "format": "darknet", "out": tmp_path / "shapes.weights"}
    result = export(ExportConfig(**settings, new_coords=True))
    with pytest.raises(UserError, match="--new-coords"):
        export(ExportConfig(**settings, overwrite=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["shapes.cfg", "shapes.names", "shapes.weights"]
    assert "pjreddie's" in result.warning
    assert result.warning in result.format_summary()


def test_export_with_suffix_of_other_format_raises(model_directory, tmp_path):
    with pytest.raises(UserError, match="needs --format darknet"):
        export(ExportConfig(model=model_directory, out=tmp_path / "shapes.weights"))
