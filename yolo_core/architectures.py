"""The supported architectures and training recipes. No other module compares their names.

To add a network or a loss, write its module and add one record here. Records refer to code by import path
(`module:attribute`), so that configs and `--help` can read them without importing torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a network is trained, and how its outputs are decoded."""

    name: str
    """The value of `--recipe` and `ModelSpec.recipe`. Unique among the recipes of one architecture."""
    loss: str
    """Import path of a `Loss` subclass."""
    assigner: str | None = None
    """Import path of an `Assigner`, if the architecture has anchors."""
    uses_bounded_decoding: bool = False
    """Whether box sizes are squared sigmoids instead of exponentials (darknet: `new_coords=1`, `scale_x_y=2`)."""
    uses_softmax: bool = False
    """Whether class probabilities are a softmax. With one class it is constant, so `lambda_class` has no effect."""
    uses_box_voting: bool = False
    """The `ModelSpec.box_voting` of trained models. It helps if each object has many positive predictions."""
    has_ignore_threshold: bool = True
    """Whether the loss reads `ignore_threshold`."""
    darknet_section: Literal["yolo", "region", "softmax"] | None = None
    """The darknet cfg section that decodes the outputs. None if darknet has no equivalent."""
    darknet_export_error: str = "darknet has no layer that decodes this model's outputs; use --format onnx"
    """The error message of an export if `darknet_section` is None."""
    setting_defaults: Mapping[str, object] = field(default_factory=dict)
    """Overrides of the defaults in `yolo_core.settings`, by setting name."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A network, and the properties of it that code outside `yolo_core.models` depends on."""

    network: str
    """Import path of a `Network` subclass."""
    backbone: str
    """Import path of the `Backbone` subclass that is used unless `--backbone` names a timm model."""
    decoder: str | None = "yolo_core.models.decoding:AnchorDecoder"
    """Import path of a `Decoder` subclass. None for a classifier."""
    recipes: tuple[Recipe, ...]
    """The supported recipes. The first is the default."""
    task: Literal["detection", "classification"] = "detection"
    strides: tuple[int, ...] = ()
    """The stride of each output level that has anchors, finest first."""
    default_anchors: tuple[tuple[float, float], ...] = ()
    """darknet's anchors as (width, height) in input pixels, finest level first. Empty if there are none."""
    box_value_count: int = 5
    """The number of output values that precede the class scores of one anchor or cell."""
    has_fixed_input_size: bool = False
    """Whether the weights' shapes depend on `image_size`, which excludes multi-scale and non-square inputs."""
    has_darknet_weights: bool = True
    """Whether the layers match darknet's, so that its `.weights` files can be loaded."""
    detector_name: str | None = None
    """For a classifier, the default detector architecture for its pretrained backbone."""
    is_in_data_report: bool = False
    """Whether the dataset report evaluates `default_anchors`."""

    @property
    def is_classifier(self) -> bool:
        return self.task == "classification"

    @property
    def has_anchors(self) -> bool:
        return bool(self.default_anchors)

    @property
    def anchors_per_level(self) -> int:
        return len(self.default_anchors) // len(self.strides) if self.has_anchors else 0

    @property
    def recipe_names(self) -> list[str]:
        return [recipe.name for recipe in self.recipes]


_DARKNET_DEFAULTS: dict[str, object] = {"optimizer": "sgd", "learning_rate": 1e-3, "batch_size": 64}

RECIPES: dict[str, Recipe] = {
    "yolov3-modern": Recipe(
        name="modern",
        loss="yolo_core.losses.yolov3:ModernLoss",
        assigner="yolo_core.losses.assignment:assign_by_size_ratio",
        uses_bounded_decoding=True,
        uses_box_voting=True,
        darknet_section="yolo",
    ),
    "yolov3-darknet": Recipe(
        name="darknet",
        loss="yolo_core.losses.yolov3:DarknetLoss",
        assigner="yolo_core.losses.assignment:assign_best_anchor",
        darknet_section="yolo",
        setting_defaults=_DARKNET_DEFAULTS,
    ),
    "yolov3-per-scale": Recipe(
        name="per-scale",
        loss="yolo_core.losses.yolov3:PerScaleLoss",
        assigner="yolo_core.losses.assignment:assign_best_anchor_per_level",
        uses_softmax=True,
        darknet_export_error=(
            "darknet cannot apply the per-scale recipe's softmax; use --format onnx, or train with --recipe darknet"
        ),
        setting_defaults={
            "lambda_coord": 2.0,
            "lambda_noobj": 2.0,
            "ignore_threshold": 0.5,
            "optimizer": "adam",
            "learning_rate": 1e-4,
            "batch_size": 32,
            "warmup": 5 / 80,
            "weight_decay": 0.0,
        },
    ),
    "yolov2-darknet": Recipe(
        name="darknet",
        loss="yolo_core.losses.yolov2:YoloV2Loss",
        assigner="yolo_core.losses.assignment:assign_best_anchor",
        uses_softmax=True,
        darknet_section="region",
        setting_defaults=_DARKNET_DEFAULTS | {"lambda_obj": 5.0, "ignore_threshold": 0.6},
    ),
    "yolov1-darknet": Recipe(
        name="darknet",
        loss="yolo_core.losses.yolov1:YoloV1Loss",
        has_ignore_threshold=False,
        darknet_export_error="darknet's YOLOv1 head differs from the paper's, which this model has; use --format onnx",
        setting_defaults=(
            _DARKNET_DEFAULTS | {"lambda_coord": 5.0, "lambda_noobj": 0.5, "image_size": 448, "multi_scale": False}
        ),
    ),
    "classification": Recipe(
        name="darknet",
        loss="yolo_core.losses.classification:ClassificationLoss",
        uses_softmax=True,
        has_ignore_threshold=False,
        darknet_section="softmax",
    ),
}

_YOLOV3 = Architecture(
    network="yolo_core.models.networks:YoloV3",
    backbone="yolo_core.models.backbones:Darknet53",
    recipes=(RECIPES["yolov3-modern"], RECIPES["yolov3-darknet"], RECIPES["yolov3-per-scale"]),
    strides=(8, 16, 32),
    default_anchors=((10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326)),
    is_in_data_report=True,
)

ARCHITECTURES: dict[str, Architecture] = {
    "yolov3": _YOLOV3,
    "yolov3-tiny": Architecture(
        network="yolo_core.models.networks:YoloV3Tiny",
        backbone="yolo_core.models.backbones:TinyDarknet",
        recipes=_YOLOV3.recipes,
        strides=(16, 32),
        default_anchors=((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319)),
        is_in_data_report=True,
    ),
    "yolov3-spp": replace(_YOLOV3, network="yolo_core.models.networks:YoloV3Spp", is_in_data_report=False),
    "yolov2": Architecture(
        network="yolo_core.models.networks:YoloV2",
        backbone="yolo_core.models.backbones:Darknet19",
        recipes=(RECIPES["yolov2-darknet"],),
        strides=(32,),
        default_anchors=((42.31, 55.41), (102.17, 128.3), (161.79, 259.17), (303.08, 154.9), (359.56, 320.23)),
    ),
    "yolov1": Architecture(
        network="yolo_core.models.networks:YoloV1",
        backbone="yolo_core.models.backbones:YoloV1Backbone",
        decoder="yolo_core.models.decoding:CellDecoder",
        recipes=(RECIPES["yolov1-darknet"],),
        box_value_count=10,
        has_fixed_input_size=True,
        has_darknet_weights=False,
    ),
    "darknet19": Architecture(
        network="yolo_core.models.networks:Classifier",
        backbone="yolo_core.models.backbones:Darknet19",
        decoder=None,
        recipes=(RECIPES["classification"],),
        task="classification",
        detector_name="yolov2",
    ),
    "darknet53": Architecture(
        network="yolo_core.models.networks:Classifier",
        backbone="yolo_core.models.backbones:Darknet53",
        decoder=None,
        recipes=(RECIPES["classification"],),
        task="classification",
        detector_name="yolov3",
    ),
}


def get_architecture(arch: str) -> Architecture:
    """Return the record of an `--arch` value. Raises ValueError if there is none."""
    if arch not in ARCHITECTURES:
        raise ValueError(f"unknown architecture {arch!r}; set --arch to one of {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[arch]


def get_recipe(arch: str, recipe_name: str) -> Recipe:
    """Return the record of a `--recipe` value for `arch`. Raises ValueError if `arch` does not support it."""
    architecture = get_architecture(arch)
    for recipe in architecture.recipes:
        if recipe.name == recipe_name:
            return recipe
    supported_names = " or ".join(architecture.recipe_names)
    raise ValueError(f"{arch} has only the {supported_names} recipe, not {recipe_name}; omit --recipe")
