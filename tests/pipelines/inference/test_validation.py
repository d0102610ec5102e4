import pytest
import torch

from pipelines.config.inference import ScoringConfig
from pipelines.data.loader import load_batches_locally
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.evaluation import validation
from pipelines.evaluation.validation import Validator
from yolo_core.detector import Detector
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network


def test_validator_with_new_weights_reuses_its_detector(
    model_directory, model_spec, dataset_directory, storage_directory, monkeypatch
):
    detectors = []

    def record_detector(*arguments, **options):
        detectors.append(Detector(*arguments, **options))
        return detectors[-1]

    monkeypatch.setattr(validation, "Detector", record_detector)
    split = prepare_dataset(ScoringConfig(data=dataset_directory, storage=storage_directory)).load_split("val")
    validator = Validator(split, load_batches_locally, 5, torch.device("cpu"), "fp32", cuda_graphs=False)

    untrained_result = validator.validate(build_network(model_spec), model_spec)
    trained_result = validator.validate(ModelFile.from_path(model_directory).build_network(), model_spec)

    assert len(detectors) == 1
    assert untrained_result.metrics["ap50"] < 0.1
    assert trained_result.metrics == pytest.approx(model_spec.metrics, abs=1e-4)
    assert trained_result.image_count == 24
