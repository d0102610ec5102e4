"""darknet's `.weights` format: a short header, then the float32 values of each convolution in order."""

import struct

import numpy as np
import torch
from torch import Tensor, nn

from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile
from yolo_core.models import Network, build_network
from yolo_core.models.blocks import ConvBlock
from yolo_core.models.networks import PredictionConv
from yolo_core.spec import ModelSpec

_HEADER = struct.pack("<3iq", 0, 2, 0, 0)  # version 0.2.0, and 0 images seen
_BYTES_PER_VALUE = 4
_BATCH_NORM_KEYS = ("bias", "weight", "running_mean", "running_var")
_IMAGENET_CLASS_COUNT = 1000
_COCO_CLASS_COUNT = 80


def get_layer_tensors(network: nn.Module) -> list[list[Tensor]]:
    """Return the tensors of each convolution in file order. They share memory with `network`."""
    layers = []
    for module in network.modules():
        if isinstance(module, ConvBlock):
            norm_state = module.norm.state_dict()
            layers.append([*(norm_state[key] for key in _BATCH_NORM_KEYS), module.conv.weight.data])
        elif isinstance(module, nn.Conv2d) and module.bias is not None:
            layers.append([module.bias.data, module.weight.data])
    return layers


def count_values(network: nn.Module) -> int:
    """Return the number of float32 values in the `.weights` file of `network`."""
    return sum(tensor.numel() for tensor in _get_tensors(network))


def get_header_size(data: bytes) -> int:
    """Return the header's size in bytes. From version 0.2 on, the count of images seen takes 8 bytes instead of 4."""
    version = struct.unpack("<2i", data[:8].ljust(8, b"\0"))
    return 20 if version >= (0, 2) else 16


def load_weights(network: nn.Module, data: bytes, file_name: str) -> None:
    """Fill a network or a backbone in place, from a file of exactly its size. `file_name` is for error messages."""
    header_size = get_header_size(data)
    expected_size = header_size + _count_bytes(network)
    if len(data) != expected_size:
        raise UserError(f"{file_name} has {len(data):,} bytes, but this network takes {expected_size:,}")
    values = torch.from_numpy(np.frombuffer(data, "<f4", offset=header_size).astype(np.float32))
    if not values.isfinite().all():
        raise UserError(f"{file_name} contains weights that are not finite (NaN or Inf)")
    tensors = _get_tensors(network)
    chunks = values.split([tensor.numel() for tensor in tensors])
    for tensor, chunk in zip(tensors, chunks, strict=True):
        tensor.copy_(chunk.view(tensor.shape))


def serialize_weights(network: nn.Module) -> bytes:
    return _HEADER + b"".join(tensor.numpy().astype("<f4").tobytes() for tensor in _get_tensors(network))


def read_darknet_weights(data: bytes, file_name: str, spec: ModelSpec) -> tuple[ModelFile, bool]:
    """Load a `.weights` file for the detector in `spec`. Return the model, and whether the file includes the head.

    The format has no metadata, so the size identifies the content: a whole detector with any class count, or a
    backbone. The class names are those of `spec` if the counts are equal, and otherwise empty, so that none matches.
    """
    if not spec.architecture.has_darknet_weights or spec.backbone:
        network_name = f"{spec.arch} with the backbone {spec.backbone}" if spec.backbone else spec.arch
        raise UserError(f"--weights: darknet has no files for {network_name}")
    with torch.device("meta"):
        one_class_network = build_network(spec.model_copy(update={"classes": [""]}))
    header_size = get_header_size(data)
    size_per_class = _count_bytes_per_class(one_class_network)
    size_without_classes = header_size + _count_bytes(one_class_network) - size_per_class

    class_count, remainder = divmod(len(data) - size_without_classes, size_per_class)
    if class_count > 0 and remainder == 0:
        if class_count != len(spec.classes):
            spec = spec.model_copy(update={"classes": [""] * class_count})
        network = build_network(spec)
        load_weights(network, data, file_name)
        return ModelFile(spec, network.state_dict()), True

    backbone_size = header_size + _count_bytes(one_class_network.backbone)
    valid_suffix_sizes = {0, _count_neck_bytes(one_class_network), _count_classifier_bytes(one_class_network)}
    if len(data) - backbone_size not in valid_suffix_sizes:
        coco_size = size_without_classes + _COCO_CLASS_COUNT * size_per_class
        raise UserError(
            f"--weights: {file_name} has {len(data):,} bytes. For {spec.arch}, expected {backbone_size:,} (the "
            f"backbone) or {size_without_classes:,} plus {size_per_class:,} for each class ({coco_size:,} for "
            f"{_COCO_CLASS_COUNT}). It is truncated, or was written for another --arch"
        )
    network = build_network(spec)
    load_weights(network.backbone, data[:backbone_size], file_name)
    return ModelFile(spec, network.state_dict()), False


def _get_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for layer in get_layer_tensors(network) for tensor in layer]


def _count_bytes(network: nn.Module) -> int:
    return _BYTES_PER_VALUE * count_values(network)


def _count_bytes_per_class(network: Network) -> int:
    """Each class adds one filter and one bias for each anchor."""
    convs = [module for module in network.modules() if isinstance(module, PredictionConv)]
    return _BYTES_PER_VALUE * sum(conv.num_anchors * (conv.in_channels + 1) for conv in convs)


def _count_neck_bytes(network: Network) -> int:
    """Count the layers between the backbone and the first `PredictionConv`, where yolov3-tiny.conv.15 ends."""
    byte_count = 0
    for module in network.modules():
        if isinstance(module, PredictionConv):
            break
        if isinstance(module, ConvBlock):
            byte_count += _count_bytes(module)
    return byte_count - _count_bytes(network.backbone)


def _count_classifier_bytes(network: Network) -> int:
    """Count the last layer of darknet's ImageNet classifier on the same backbone."""
    return _BYTES_PER_VALUE * _IMAGENET_CLASS_COUNT * (network.backbone.channels[-1] + 1)
