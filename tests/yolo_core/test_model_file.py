import json

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.models import SPEC
from yolo_core.errors import RunError, UserError
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network
from yolo_core.spec import MODEL_FILE_NAME
from yolo_core.training_images import TrainingImages


@pytest.fixture(scope="module")
def weights():
    return build_network(SPEC).state_dict()


def serialize_with_spec_changes(**changes):
    metadata = {"spec": json.dumps(SPEC.model_dump() | changes), "progress": "{}"}
    return safetensors.torch.save({}, metadata)


def test_model_file_round_trip_preserves_contents(weights, tmp_path):
    expected = ModelFile(SPEC, weights, {"loss_scale": torch.tensor(2.0)}, {"step": 7})
    expected.write_file(tmp_path / MODEL_FILE_NAME)

    actual = ModelFile.from_path(tmp_path)

    assert (actual.spec, actual.progress) == (SPEC, {"step": 7})
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    torch.testing.assert_close(actual.training_state, expected.training_state, rtol=0, atol=0)


def test_model_file_stores_eight_bytes_per_training_image(weights):
    training_images = TrainingImages(np.arange(-500, 500), ("0123",))
    data = ModelFile(SPEC, weights, training_images=training_images).without_training_state().to_bytes()

    actual = ModelFile.from_bytes(data, "model-file")

    assert actual.training_images.content_hashes.tolist() == list(range(-500, 500))
    assert actual.training_images.dataset_fingerprints == ("0123",)
    assert actual.weights.keys() == weights.keys()
    assert len(data) - len(ModelFile(SPEC, weights).to_bytes()) < 8 * 1000 + 1000  # the header's offsets grow too


def test_from_bytes_version_1_records_dataset_fingerprint():
    data = serialize_with_spec_changes(format_version=1, dataset_fingerprint="0123")
    assert ModelFile.from_bytes(data, "model-file").training_images.dataset_fingerprints == ("0123",)


def test_build_network_preserves_global_rng(weights):
    rng_state = torch.get_rng_state()
    ModelFile(SPEC, weights).build_network()
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_from_bytes_truncated_file_raises(weights):
    with pytest.raises(UserError, match="model-file is corrupt or truncated"):
        ModelFile.from_bytes(ModelFile(SPEC, weights).to_bytes()[:-1], "model-file")


def test_from_bytes_other_format_raises():
    with pytest.raises(UserError, match="not a yolo-ray model"):
        ModelFile.from_bytes(b"PK\3\4 a torch pickle", "model-file")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99, "new_field": 1}, "was written by a newer yolo-ray"),
        ({"voting": True}, r"invalid model spec \(voting: "),
        ({"arch": "yolov9"}, r"invalid model spec \(arch: "),
        ({"arch": "yolov2"}, "yolov2 has only the darknet recipe"),
    ],
)
def test_from_bytes_unsupported_spec_raises(changes, message):
    with pytest.raises(UserError, match=message):
        ModelFile.from_bytes(serialize_with_spec_changes(**changes), "model-file")


def test_to_bytes_non_finite_tensor_raises(weights):
    with pytest.raises(RunError, match="'training/loss_scale' contains NaN or Inf"):
        ModelFile(SPEC, weights, {"loss_scale": torch.tensor(torch.nan)}).to_bytes()
