import struct

import pytest
import torch
from torch import nn

from tests.support.models import make_spec
from yolo_core.darknet.weights import load_weights, read_darknet_weights, serialize_weights
from yolo_core.errors import UserError
from yolo_core.models import build_network

HEADER_SIZE = 20


def make_narrow_spec(arch, classes=3):
    return make_spec(arch, classes, width=1 / 16, image_size=128)


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("header", [struct.pack("<3iq", 0, 2, 0, 0), struct.pack("<4i", 0, 1, 0, 0)], ids=len)
def test_read_darknet_weights_of_detector_infers_class_count(header):
    detector = build_network(make_narrow_spec("yolov3", 7))
    data = header + serialize_weights(detector)[HEADER_SIZE:]

    model_file, includes_head = read_darknet_weights(data, "x.weights", make_narrow_spec("yolov3"))

    assert includes_head
    assert model_file.spec.classes == [""] * 7
    assert_same_weights(model_file.build_network(), detector)


def test_read_darknet_weights_with_equal_class_count_keeps_class_names():
    spec = make_narrow_spec("yolov3-tiny", ["cat", "dog"])
    model_file, _ = read_darknet_weights(serialize_weights(build_network(spec)), "x.weights", spec)
    assert model_file.spec.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("source_arch", "target_arch", "select_layers"),
    [
        ("yolov3", "yolov3", lambda network: [network.backbone]),
        ("darknet53", "yolov3", lambda network: [network]),
        (
            "yolov3-tiny",
            "yolov3-tiny",
            lambda network: [network.backbone, network.levels[0].trunk, network.levels[0].head],
        ),
    ],
    ids=["backbone", "imagenet-classifier", "up-to-first-output"],
)
def test_read_darknet_weights_without_head_loads_backbone(source_arch, target_arch, select_layers):
    source = build_network(make_narrow_spec(source_arch, 1000))
    data = serialize_weights(nn.ModuleList(select_layers(source)))

    model_file, includes_head = read_darknet_weights(data, "x.weights", make_narrow_spec(target_arch))

    assert not includes_head
    assert_same_weights(model_file.build_network().backbone, source.backbone)


@pytest.mark.parametrize("size", [0, 10, 1000, 162_482_576, 248_007_044])
def test_read_darknet_weights_of_truncated_file_raises_with_sizes(size):
    data = struct.pack("<2i", 0, 2).ljust(size, b"\0")[:size]
    with pytest.raises(UserError, match=rf"has {size:,} bytes.* 162,482,5\d\d .*248,007,04\d for 80"):
        read_darknet_weights(data, "x.weights", make_spec("yolov3"))


@pytest.mark.parametrize("fields", [{"arch": "yolov1"}, {"arch": "yolov3", "backbone": "resnet10t"}])
def test_read_darknet_weights_for_unsupported_network_raises(fields):
    with pytest.raises(UserError, match="darknet has no files for"):
        read_darknet_weights(b"", "x.weights", make_spec(**fields))


def test_load_weights_with_nan_raises():
    network = build_network(make_narrow_spec("yolov3-tiny"))
    data = serialize_weights(network)[:-4] + struct.pack("<f", float("nan"))
    with pytest.raises(UserError, match="not finite"):
        load_weights(network, data, "x.weights")
