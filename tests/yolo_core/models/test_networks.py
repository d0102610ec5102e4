import numpy as np
import pytest
import torch

from tests.support.models import ORACLE_DIRECTORY, make_spec
from yolo_core.darknet.weights import count_values, load_weights, serialize_weights
from yolo_core.models import build_network
from yolo_core.models.aligned_conv import AlignedConv2d


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def make_oracle_weights_file(oracle):
    """Return the random darknet weights file from which darknet computed the oracle's outputs."""
    rng = np.random.RandomState(0)
    values = [rng.uniform(low, high, int(count)).astype("<f4") for count, low, high in oracle["segments"]]
    header = np.array([0, 2, 0, 0, 0], "<i4")
    return header.tobytes() + np.concatenate(values).tobytes()


@pytest.mark.parametrize(
    ("arch", "class_count", "parameter_count", "file_size"),
    [
        ("yolov3", 80, 61_949_149, 248_007_048),
        ("yolov3-tiny", 80, 8_852_366, 35_434_956),
        ("yolov3-spp", 80, 62_998_749, 252_209_544),
        ("yolov2", 20, 50_655_389, 202_704_264),
        ("darknet19", 1000, 20_842_376, 83_427_124),
        ("darknet53", 1000, 41_609_928, 166_582_580),
    ],
)
def test_network_size_matches_darknet(arch, class_count, parameter_count, file_size):
    with torch.device("meta"):
        network = build_network(make_spec(arch, class_count))
    header_size = file_size - 4 * count_values(network)
    assert count_parameters(network) == parameter_count
    assert header_size in (16, 20)


def test_yolov1_size_matches_paper():
    with torch.device("meta"):
        network = build_network(make_spec("yolov1", 20))
        (output,) = network(torch.empty(2, 3, 448, 448))
    assert output.shape == (2, 7, 7, 30)
    assert round(count_parameters(network) / 1e6, 1) == 271.7
    assert sum(isinstance(module, torch.nn.Conv2d) for module in network.modules()) == 24


@pytest.mark.parametrize(
    ("cfg_name", "class_count"),
    [
        ("yolov3", 80),
        ("yolov3-tiny", 80),
        ("yolov3-spp", 80),
        ("yolov2-voc", 20),
        ("darknet19", 1000),
        ("darknet53", 1000),
    ],
)
def test_network_with_darknet_weights_matches_outputs_and_round_trips(cfg_name, class_count):
    oracle = np.load(ORACLE_DIRECTORY / f"forward_{cfg_name}.npz")
    data = make_oracle_weights_file(oracle)
    images = torch.from_numpy(np.random.RandomState(1).rand(1, 3, *oracle["input_hw"])).float()
    network = build_network(make_spec(cfg_name.removesuffix("-voc"), class_count)).eval()
    load_weights(network, data, cfg_name)

    with torch.no_grad():
        outputs = network(images)

    # The SPP oracle has only the coarsest level.
    expected_outputs = [oracle[key] for key in ("out_s8", "out_s16", "out_s32", "out") if key in oracle]
    for actual, expected in zip(outputs[-len(expected_outputs) :], expected_outputs, strict=True):
        assert np.linalg.norm(actual.numpy() - expected) < 2e-4 * np.linalg.norm(expected)
    assert serialize_weights(network) == data


@pytest.mark.parametrize(("in_channels", "out_channels", "has_bias"), [(3, 16, False), (16, 255, True), (3, 5, True)])
def test_convolve_padded_matches_unpadded_convolution(in_channels, out_channels, has_bias):
    conv = AlignedConv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=has_bias).double()
    x = torch.randn(2, in_channels, 9, 7, dtype=torch.float64, requires_grad=True)
    outputs = conv.convolve_padded(x), conv(x)
    gradients = [torch.autograd.grad(output.square().sum(), [x, *conv.parameters()]) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)
