import itertools

import pytest
import torch

from tests.support.model_files import make_untrained_model
from tests.support.models import make_spec
from yolo_core.darknet.cfg_writer import export_darknet, format_cfg
from yolo_core.darknet.weights import get_layer_tensors, load_weights
from yolo_core.errors import UserError
from yolo_core.models import build_network

TRAINING_ONLY_OPTIONS = {"jitter", "ignore_thresh", "truth_thresh", "thresh", "random", "rescore", "absolute"}


def parse_layers(cfg):
    """Return each layer's type and the options that affect its output, with layer references made absolute."""
    sections = []
    for raw_line in cfg.splitlines():
        line = raw_line.partition("#")[0].replace(" ", "")
        key, _, value = line.partition("=")
        if key.startswith("["):
            sections.append({"type": key})
        elif key in ("layers", "from"):
            layer_index = len(sections) - 2  # [net] is not a layer
            sections[-1][key] = [int(reference) % layer_index for reference in value.split(",")]
        elif key == "anchors":
            sections[-1][key] = [round(float(number), 2) for number in value.split(",")]
        elif key and key not in TRAINING_ONLY_OPTIONS and not key.endswith("_scale"):
            sections[-1][key] = value
    return sections[1:]


@pytest.mark.parametrize(
    ("cfg_name", "class_count"),
    [("yolov3", 80), ("yolov3-tiny", 80), ("yolov3-spp", 80), ("yolov2-voc", 20), ("darknet53", 1000)],
)
def test_format_cfg_matches_official_cfg(public_data_directory, cfg_name, class_count):
    spec = make_spec(cfg_name.removesuffix("-voc"), class_count)
    with torch.device("meta"):
        actual_cfg = format_cfg(build_network(spec), spec)
    expected_cfg = (public_data_directory / f"darknet/cfg/{cfg_name}.cfg").read_text()
    assert parse_layers(actual_cfg) == parse_layers(expected_cfg)


@pytest.mark.parametrize("arch", ["yolov2", "yolov3-tiny", "yolov3-spp", "darknet19"])
def test_export_darknet_round_trip_gives_identical_outputs(arch):
    model_file = make_untrained_model(arch, classes=["é", "two words"])

    files, warning = export_darknet(model_file)

    network = build_network(model_file.spec).eval()
    load_weights(network, files[".weights"], "exported")
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(network(images), model_file.build_network()(images), rtol=0, atol=0)
    filter_counts = [int(layer["filters"]) for layer in parse_layers(files[".cfg"].decode()) if "filters" in layer]
    assert filter_counts == [len(tensors[0]) for tensors in get_layer_tensors(network)]
    assert files[".names"].decode() == "é\ntwo words\n"
    assert warning is None


def test_export_darknet_with_modern_recipe_writes_new_coords_and_warning():
    files, warning = export_darknet(make_untrained_model("yolov3-tiny", recipe="modern"), new_coords=True)

    cfg = files[".cfg"].decode()
    head_options = [
        (conv["activation"], head["new_coords"], head["scale_x_y"])
        for conv, head in itertools.pairwise(parse_layers(cfg))
        if head["type"] == "[yolo]"
    ]
    assert head_options == [("logistic", "1", "2")] * 2
    assert cfg.startswith(f"# {warning}\n[net]")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"arch": "yolov1"}, "YOLOv1 head differs"),
        ({"arch": "yolov3-tiny", "recipe": "modern"}, "add --new-coords"),
        ({"arch": "yolov3-tiny", "recipe": "per-scale"}, "--recipe darknet"),
        ({"arch": "yolov3-tiny", "backbone": "resnet10t"}, "no resnet10t backbone"),
        ({"arch": "yolov3-tiny", "classes": ["two\nlines"]}, "one line for each class"),
    ],
)
def test_export_darknet_with_unsupported_model_raises(fields, message):
    with pytest.raises(UserError, match=message):
        export_darknet(make_untrained_model(**fields))
