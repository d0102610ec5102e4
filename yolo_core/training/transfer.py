"""Initialize a network from the weights of another."""

from torch import Tensor

from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile
from yolo_core.models import Network, build_network
from yolo_core.spec import ModelSpec


def transfer_weights(source: ModelFile, spec: ModelSpec, *, backbone_only: bool = False) -> Network:
    """Build a network for `spec` with the backbone of `source`, and with its head too if `arch` is the same.

    The output layers keep the source's rows for boxes, for objectness and for the classes whose names match.
    """
    network = build_network(spec)
    state = network.state_dict()
    backbone_keys = [key for key in state if key.startswith("backbone.")]
    if any(key not in source.weights or source.weights[key].shape != state[key].shape for key in backbone_keys):
        raise UserError(
            f"--weights: the backbone of {_describe_network(source.spec)} does not fit {_describe_network(spec)}"
        )

    includes_head = source.spec.arch == spec.arch and not backbone_only
    for key in state if includes_head else backbone_keys:
        source_tensor, target_tensor = source.weights[key], state[key]
        module_name = key.rpartition(".")[0]
        if module_name.endswith("output"):
            _copy_output_rows(source_tensor, target_tensor, source.spec.classes, spec)
        elif source_tensor.shape == target_tensor.shape:  # YOLOv1's linear layers depend on the image size
            target_tensor.copy_(source_tensor)
    return network


def _copy_output_rows(source: Tensor, target: Tensor, source_classes: list[str], spec: ModelSpec) -> None:
    """Copy the weight or bias of an output layer in place.

    Dimension 0 has a group of rows for each anchor or cell: `box_value_count` rows, then one for each class.
    """
    box_value_count = spec.architecture.box_value_count
    source_groups = source.unflatten(0, (-1, box_value_count + len(source_classes)))
    target_groups = target.unflatten(0, (-1, box_value_count + len(spec.classes)))
    if len(source_groups) != len(target_groups):  # YOLOv1 at another image size
        return
    target_groups[:, :box_value_count] = source_groups[:, :box_value_count]
    for label, class_name in enumerate(spec.classes):
        if class_name in source_classes:
            source_label = source_classes.index(class_name)
            target_groups[:, box_value_count + label] = source_groups[:, box_value_count + source_label]


def _describe_network(spec: ModelSpec) -> str:
    backbone_suffix = f", {spec.backbone}" if spec.backbone else ""
    return f"{spec.arch} (width {spec.width:g}{backbone_suffix})"
