import logging

import onnx
import pytest

from tests.support.model_files import make_untrained_model
from yolo_core.detector import InferenceModel
from yolo_core.errors import RunError, UserError
from yolo_core.onnx_export import export_onnx, verify_onnx

DYNAMIC_AXIS = 0


@pytest.fixture(
    scope="module",
    params=[{"arch": "yolov1"}, {"arch": "yolov2"}, {"arch": "yolov3-spp", "backbone": "resnet10t"}],
    ids=lambda fields: "-".join(fields.values()),
)
def exported_model(request):
    """A model file, its ONNX file, and the maximum differences between their outputs."""
    model_file = make_untrained_model(**request.param)
    return model_file, *export_onnx(model_file)


def test_export_onnx_input_has_dynamic_size_except_for_yolov1(exported_model):
    model_file, data, _ = exported_model
    axes = onnx.load_from_string(data).graph.input[0].type.tensor_type.shape.dim
    expected_size = 128 if model_file.spec.arch == "yolov1" else DYNAMIC_AXIS
    assert [axis.dim_value for axis in axes] == [DYNAMIC_AXIS, 3, expected_size, expected_size]


def test_export_onnx_scores_match_pytorch(exported_model):
    _, _, max_differences = exported_model
    assert max_differences["scores"] < 0.002


def test_export_onnx_restores_exporter_log_level(exported_model):
    assert logging.getLogger("torch.onnx").level != logging.ERROR


def test_verify_onnx_with_different_weights_raises(exported_model):
    model_file, data, _ = exported_model
    network = model_file.build_network()
    *_, output_bias = network.parameters()
    output_bias.data = output_bias.data + 0.1
    with pytest.raises(RunError, match="differ from PyTorch's"):
        verify_onnx(data, InferenceModel(network, model_file.spec), [(1, 128, 128)])


def test_export_onnx_of_classifier_raises():
    with pytest.raises(UserError, match="classifier"):
        export_onnx(make_untrained_model("darknet19"))
