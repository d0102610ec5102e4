"""Identify a supported architecture and recipe in a darknet `.cfg` file."""

import configparser
from typing import NamedTuple

import torch
from torch import nn

from yolo_core.architectures import ARCHITECTURES
from yolo_core.darknet.cfg_layers import Section, parse_sections, validate_same_layers
from yolo_core.darknet.cfg_writer import format_cfg
from yolo_core.errors import UserError
from yolo_core.images import MAX_STRIDE
from yolo_core.models import Network, build_network
from yolo_core.spec import ModelSpec

_HEAD_TYPES = {"yolo", "region"}
_SECTION_TYPES = {"net", "convolutional", "maxpool", "route", "shortcut", "upsample", "reorg", *_HEAD_TYPES}
_ACTIVATIONS = {"leaky", "linear", "logistic"}
_USES_BOUNDED_DECODING: dict[tuple[float, int], bool] = {(1, 0): False, (2, 1): True}
"""By a head's `scale_x_y` and `new_coords`. No recipe decodes any other combination."""
_DARKNET_NMS_IOU = 0.45
_MAX_FILTERS_AT_FULL_WIDTH = 1024
_ANCHORS_PER_MASK = 3


class _ConvShape(NamedTuple):
    out_channels: int
    kernel_size: int
    stride: int


def read_cfg(text: str, classes: list[str], file_name: str) -> ModelSpec:
    """Return the spec of the network that a cfg describes. `file_name` is for error messages."""
    try:
        return _identify_architecture(parse_sections(text), classes)
    except configparser.Error as error:
        raise UserError(f"{file_name} is not a darknet cfg: {error}") from None
    except KeyError as error:
        raise UserError(f"{file_name} lacks the option {error}") from None
    except ValueError as error:
        raise UserError(f"{file_name}: {error}") from None


def _identify_architecture(sections: list[Section], classes: list[str]) -> ModelSpec:
    """Return the spec whose network has the cfg's layers, and whose recipe decodes like the cfg's heads."""
    heads = [section for section in reversed(sections) if section.type in _HEAD_TYPES]  # finest level first
    convs = [section.options for section in sections if section.type == "convolutional"]
    supported_names = ", ".join(arch for arch, architecture in ARCHITECTURES.items() if architecture.has_anchors)
    mismatch_message = f"the network is none of {supported_names}"

    unsupported_features = {section.type for section in sections} - _SECTION_TYPES
    unsupported_features |= {options["activation"] for options in convs} - _ACTIVATIONS
    candidates = _find_candidates(heads)
    if unsupported_features or not candidates:
        raise ValueError(mismatch_message + "".join(f"; it uses {name}" for name in sorted(unsupported_features)))
    class_count = int(heads[0].options["classes"])
    if class_count != len(classes):
        raise ValueError(f"the network has {class_count} classes, but the names file has {len(classes)}")

    conv_shapes = [_ConvShape(int(conv["filters"]), int(conv["size"]), int(conv.get("stride", 1))) for conv in convs]
    max_filter_count = max(shape.out_channels for shape in conv_shapes if shape.kernel_size == 3)
    net_options = sections[0].options
    fields = {
        "classes": classes,
        "image_size": max(int(net_options["width"]), int(net_options["height"])),
        "anchors": [anchor for head in heads for anchor in _parse_anchors(head.options)],
        "width": max_filter_count / _MAX_FILTERS_AT_FULL_WIDTH,
        "nms_iou": _DARKNET_NMS_IOU,
        "sixteen_bit_rule": "high-byte",  # as darknet loads images
    }
    for arch, recipe_name in candidates:
        spec = ModelSpec.model_validate(fields | {"arch": arch, "recipe": recipe_name})
        with torch.device("meta"):
            network = build_network(spec)
        if _get_conv_shapes(network) == conv_shapes:
            validate_same_layers(sections, parse_sections(format_cfg(network, spec)), arch)
            return spec
    raise ValueError(f"{mismatch_message}; its convolutions differ from theirs")


def _find_candidates(heads: list[Section]) -> list[tuple[str, str]]:
    """Return each (arch, recipe name) that decodes its outputs as all of `heads` do."""
    decodings = set()
    for head in heads:
        box_coding = float(head.options.get("scale_x_y", 1)), int(head.options.get("new_coords", 0))
        decodings.add((head.type, _USES_BOUNDED_DECODING.get(box_coding)))
    return [
        (arch, recipe.name)
        for arch, architecture in ARCHITECTURES.items()
        for recipe in architecture.recipes
        if decodings == {(recipe.darknet_section, recipe.uses_bounded_decoding)}
    ]


def _get_conv_shapes(network: Network) -> list[_ConvShape]:
    convs = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    return [_ConvShape(conv.out_channels, conv.kernel_size[0], conv.stride[0]) for conv in convs]


def _parse_anchors(head_options: dict[str, str]) -> list[tuple[float, float]]:
    """Return a head's anchors as (width, height) in pixels. [yolo] selects them by mask; [region] counts in cells."""
    values = [float(value) for value in head_options["anchors"].split(",")]
    anchors = list(zip(values[::2], values[1::2], strict=True))
    if "mask" not in head_options:
        return [(MAX_STRIDE * width, MAX_STRIDE * height) for width, height in anchors]
    mask = [int(index) for index in head_options["mask"].split(",")]
    if len(mask) != _ANCHORS_PER_MASK or not all(0 <= index < len(anchors) for index in mask):
        raise ValueError(f"mask={head_options['mask']} must select {_ANCHORS_PER_MASK} of the {len(anchors)} anchors")
    return [anchors[index] for index in mask]
