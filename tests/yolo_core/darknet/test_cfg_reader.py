import numpy as np
import pytest
import torch

from tests.support.models import make_spec
from yolo_core.darknet.cfg_reader import read_cfg
from yolo_core.darknet.cfg_writer import format_cfg
from yolo_core.errors import UserError
from yolo_core.models import build_network


def make_cfg(spec):
    with torch.device("meta"):
        return format_cfg(build_network(spec), spec)


@pytest.mark.parametrize(
    ("cfg_name", "class_count"),
    [("yolov3", 80), ("yolov3-voc", 20), ("yolov3-tiny", 80), ("yolov3-spp", 80), ("yolov2-voc", 20)],
)
def test_read_cfg_identifies_official_cfg(public_data_directory, cfg_name, class_count):
    text = (public_data_directory / f"darknet/cfg/{cfg_name}.cfg").read_text()

    spec = read_cfg(text, [str(label) for label in range(class_count)], cfg_name)

    assert (spec.arch, spec.width, spec.recipe) == (cfg_name.removesuffix("-voc"), 1, "darknet")
    np.testing.assert_allclose(spec.anchors, spec.architecture.default_anchors, atol=0.01)


@pytest.mark.parametrize(("arch", "recipe"), [("yolov3-tiny", "modern"), ("yolov2", "darknet")])
def test_read_cfg_of_exported_cfg_restores_network(arch, recipe):
    expected = make_spec(arch, recipe=recipe, width=0.25, image_size=128)

    actual = read_cfg(make_cfg(expected), expected.classes, "exported.cfg")

    assert (actual.arch, actual.recipe, actual.width, actual.image_size) == (arch, recipe, 0.25, 128)
    np.testing.assert_allclose(actual.anchors, expected.anchors, rtol=1e-6)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("leaky", "mish", "it uses mish"),
        ("filters=64", "filters=48", "convolutions differ"),
        ("classes=80", "classes=3", "3 classes, but the names file has 80"),
        ("[yolo]", "[yolo]\nscale_x_y=1.05", "none of"),
        ("[yolo]", "[region]", "none of"),
        ("mask=3,4,5", "mask=3,4,9", "mask=3,4,9 must select 3 of the 6 anchors"),
        ("filters=32", "filters=32\nxnor=1", r"layer 2, \[convolutional\], has xnor=1"),
        ("filters=32", "filters=32\ngroups=2", "groups=2"),
        ("filters=32", "filters=32\ndilation=2", "dilation=2"),
        ("batch_normalize=1", "", "batch_normalize=0"),
        ("pad=1", "pad=0", "padding=0"),
        ("leaky", "linear", "activation=linear"),
        ("channels=3", "channels=1", "channels=1"),
        ("size=2", "size=3", "size=3"),
        ("layers=-4", "layers=-5", "layers=12"),
        ("[upsample]\nstride=2", "[upsample]\nstride=4", "stride=4"),
        ("[upsample]", "[maxpool]\n[upsample]", "sequence of layers"),
        ("height=", "length=", "lacks the option 'height'"),
        ("[net]", "", "not a darknet cfg"),
    ],
)
def test_read_cfg_with_unsupported_network_raises(original, replacement, message):
    spec = make_spec("yolov3-tiny", 80, width=1)
    with pytest.raises(UserError, match=message):
        read_cfg(make_cfg(spec).replace(original, replacement), spec.classes, "custom.cfg")
