"""Export a model to darknet. The cfg is derived from the traced graph, so it matches any width and class count."""

from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from yolo_core.darknet.weights import serialize_weights
from yolo_core.errors import UserError
from yolo_core.images import MAX_STRIDE
from yolo_core.model_file import ModelFile
from yolo_core.models import Network
from yolo_core.models.blocks import ConvBlock, SpatialPyramidPooling, space_to_depth
from yolo_core.models.networks import PredictionConv
from yolo_core.spec import ModelSpec

_NEW_COORDS_WARNING = (
    "This model needs AlexeyAB's darknet, or another reader that supports new_coords and scale_x_y. "
    "pjreddie's ignores them and gives wrong boxes; for it, train with --recipe darknet."
)
_INPUT_LAYER_INDEX = -1
_PYRAMID_POOL_SIZES = (5, 9, 13)


def export_darknet(model_file: ModelFile, *, new_coords: bool = False) -> tuple[dict[str, bytes], str | None]:
    """Return the contents of the three files by suffix, and a warning if only some darknet forks can read them.

    Other forks load such files without an error, so they are written only with `new_coords`.
    """
    spec = model_file.spec
    _validate_exportable(spec)
    warning = _NEW_COORDS_WARNING if spec.training_recipe.uses_bounded_decoding else None
    if warning and not new_coords:
        raise UserError(f"{warning}\nIf your darknet supports them, add --new-coords. Otherwise use --format onnx.")
    network = model_file.build_network()
    cfg_comment = f"# {warning}\n" if warning else ""
    files = {
        ".weights": serialize_weights(network),
        ".cfg": (cfg_comment + format_cfg(network, spec)).encode(),
        ".names": "".join(f"{class_name}\n" for class_name in spec.classes).encode(),
    }
    return files, warning


def format_cfg(network: Network, spec: ModelSpec) -> str:
    net_options: dict[str, object] = {
        "batch": 1,
        "subdivisions": 1,
        "width": spec.image_size,
        "height": spec.image_size,
        "channels": 3,
        "letter_box": 1,
    }
    sections = [("net", net_options), *_CfgBuilder(network, spec).layers]
    return "\n".join(_format_section(section_type, options) for section_type, options in sections)


def _format_section(section_type: str, options: dict[str, object]) -> str:
    return f"[{section_type}]\n" + "".join(f"{key}={value}\n" for key, value in options.items())


def _validate_exportable(spec: ModelSpec) -> None:
    if spec.backbone:
        raise UserError(f"darknet has no {spec.backbone} backbone; use --format onnx, or train without --backbone")
    if spec.training_recipe.darknet_section is None:
        raise UserError(spec.training_recipe.darknet_export_error)
    for class_name in spec.classes:
        if class_name.splitlines() != [class_name]:
            raise UserError(
                f"a names file has one line for each class, but {class_name!r} is not one line; use --format onnx"
            )


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(module, ConvBlock | SpatialPyramidPooling | nn.Conv2d)


class _CfgBuilder:
    """Translates a network into darknet's layers. Each layer reads the previous one, except for `route` layers.

    The `_add_*` methods append layers, and return the index of the last one.
    """

    def __init__(self, network: Network, spec: ModelSpec) -> None:
        self._network, self._spec = network, spec
        self.layers: list[tuple[str, dict[str, object]]] = []
        self._layer_indices: dict[fx.Node, int] = {}
        self._remaining_anchor_count = len(spec.anchors)

        graph = _LayerTracer(autowrap_functions=(space_to_depth,)).trace(network)
        module_nodes = {node.target: node for node in graph.nodes if node.op == "call_module"}
        # The weights file follows the order of registration, which differs from the order of execution.
        for module_name, _ in network.named_modules():
            if module_name in module_nodes:
                self._get_layer_index(module_nodes[module_name])
        if spec.training_recipe.darknet_section == "softmax":
            self._add_layer("softmax", groups=1)

    def _get_layer_index(self, node: Any) -> int:
        """Return the index of the layer that computes `node`, and add that layer if it is missing."""
        if node not in self._layer_indices:
            self._layer_indices[node] = _INPUT_LAYER_INDEX if node.op == "placeholder" else self._add_node(node)
        return self._layer_indices[node]

    def _get_relative_index(self, layer_index: int) -> int:
        """Return the negative offset by which the next layer refers to `layer_index`."""
        return layer_index - len(self.layers)

    def _select_input(self, layer_index: int) -> None:
        """Make `layer_index` the input of the next layer."""
        if layer_index != len(self.layers) - 1:
            self._add_route(layer_index)

    def _add_layer(self, layer_type: str, **options: object) -> int:
        self.layers.append((layer_type, options))
        return len(self.layers) - 1

    def _add_route(self, *layer_indices: int) -> int:
        offsets = map(self._get_relative_index, layer_indices)
        return self._add_layer("route", layers=",".join(map(str, offsets)))

    def _add_node(self, node: Any) -> int:
        if node.target is torch.cat:
            return self._add_route(*map(self._get_layer_index, node.args[0]))
        input_index = self._get_layer_index(node.args[0])
        if node.target is F.pad:  # darknet's maxpool pads its own input
            return input_index

        self._select_input(input_index)
        if node.op == "call_module":
            layer_index = self._add_module(self._network.get_submodule(node.target), input_index)
            residual_node = node.kwargs.get("residual")
            return self._add_shortcut(residual_node) if residual_node else layer_index
        if node.target is F.max_pool2d:
            kernel_size = node.args[1]
            return self._add_layer("maxpool", size=kernel_size, stride=node.kwargs.get("stride") or kernel_size)
        if node.target is F.interpolate:
            return self._add_layer("upsample", stride=node.kwargs["scale_factor"])
        if node.target is space_to_depth:
            return self._add_layer("reorg", stride=2)
        assert node.target == "mean", f"darknet has no layer for {node.target}"
        return self._add_layer("avgpool")

    def _add_shortcut(self, residual_node: fx.Node) -> int:
        offset = self._get_relative_index(self._get_layer_index(residual_node))
        return self._add_layer("shortcut", **{"from": offset}, activation="linear")

    def _add_module(self, module: nn.Module, input_index: int) -> int:
        if isinstance(module, ConvBlock):
            layer_index = self._add_convolution(module.conv, batch_normalize=1, activation="leaky")
            return self._add_layer("maxpool", size=2, stride=2) if module.has_pooling else layer_index
        if isinstance(module, SpatialPyramidPooling):
            branch_indices = [input_index]
            for kernel_size in _PYRAMID_POOL_SIZES:
                self._select_input(input_index)
                branch_indices.append(self._add_layer("maxpool", size=kernel_size, stride=1))
            return self._add_route(*reversed(branch_indices))
        if isinstance(module, PredictionConv):
            return self._add_head(module)
        assert isinstance(module, nn.Conv2d)
        return self._add_convolution(module, activation="linear")

    def _add_convolution(self, conv: nn.Conv2d, **options: object) -> int:
        shape_options = {"filters": conv.out_channels, "size": conv.kernel_size[0], "stride": conv.stride[0], "pad": 1}
        return self._add_layer("convolutional", **shape_options, **options)

    def _add_head(self, conv: PredictionConv) -> int:
        recipe = self._spec.training_recipe
        # With new_coords, the [yolo] layer applies no sigmoid, so the convolution must.
        self._add_convolution(conv, activation="logistic" if recipe.uses_bounded_decoding else "linear")
        if recipe.darknet_section == "region":
            head_options = self._build_head_options(anchor_unit=MAX_STRIDE)
            return self._add_layer("region", **head_options, coords=4, softmax=1, bias_match=1)

        self._remaining_anchor_count -= conv.num_anchors  # the coarsest level comes first, and has the last anchors
        mask = ",".join(str(self._remaining_anchor_count + index) for index in range(conv.num_anchors))
        decoding_options = {"new_coords": 1, "scale_x_y": 2} if recipe.uses_bounded_decoding else {}
        return self._add_layer("yolo", mask=mask, **self._build_head_options(anchor_unit=1), **decoding_options)

    def _build_head_options(self, anchor_unit: int) -> dict[str, object]:
        """Return the options common to [yolo] and [region], with anchors in units of `anchor_unit` pixels."""
        spec = self._spec
        anchors = ", ".join(f"{width / anchor_unit:.7g},{height / anchor_unit:.7g}" for width, height in spec.anchors)
        return {"anchors": anchors, "classes": len(spec.classes), "num": len(spec.anchors)}
