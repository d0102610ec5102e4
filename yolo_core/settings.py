"""The settings of the detector and its training. This module must not import torch, because `--help` imports it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from yolo_core.architectures import ARCHITECTURES, RECIPES, Architecture, Recipe, get_architecture, get_recipe

if TYPE_CHECKING:
    DetectorArch = str
    ClassifierArch = str
    RecipeName = str
else:  # pydantic and `--help` read the valid values from these
    DetectorArch = Literal[*(arch for arch, record in ARCHITECTURES.items() if not record.is_classifier)]
    ClassifierArch = Literal[*(arch for arch, record in ARCHITECTURES.items() if record.is_classifier)]
    RecipeName = Literal[*(recipe.name for recipe in RECIPES.values())]

UnitInterval = Annotated[float, Field(ge=0, le=1)]
ImageSize = Annotated[int, Field(ge=32, multiple_of=32)]

_YOLOV2_CELL_PIXELS = 32


def _get_default_recipe_name(validated_fields: dict[str, Any]) -> str:
    return get_architecture(validated_fields["arch"]).recipe_names[0]


def _make_default_factory(setting_name: str, fallback: object) -> Callable[[dict[str, Any]], Any]:
    """Return a pydantic `default_factory` that gives the selected recipe's default for a setting, or `fallback`."""

    def get_default(validated_fields: dict[str, Any]) -> Any:
        try:
            recipe = get_recipe(validated_fields["arch"], validated_fields["recipe"])
        except (KeyError, ValueError):  # these settings have no recipe, or `NetworkSettings` will reject it
            return fallback
        return recipe.setting_defaults.get(setting_name, fallback)

    return get_default


class Settings(BaseModel):
    """Immutable, and validated on creation. Each field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,  # an input may contain a password
    )


class NetworkSettings(Settings):
    arch: DetectorArch = "yolov3"
    """The network architecture."""
    recipe: RecipeName = Field(default_factory=_get_default_recipe_name)
    """Target assignment, loss and optimizer defaults. Default: modern for YOLOv3; v1 and v2 have only darknet."""
    image_size: ImageSize = Field(default_factory=_make_default_factory("image_size", 416))
    """The longer side of the network's input in pixels, a multiple of 32. Default: 416, or 448 for YOLOv1."""
    width: PositiveFloat = 1.0
    """Multiplier for the channel count of every layer."""
    backbone: str | None = None
    """A pretrained timm model that replaces the Darknet backbone, such as resnet18.a1_in1k."""
    anchors: list[tuple[PositiveFloat, PositiveFloat]] | None = None
    """Width and height in pixels, finest level first. Default: darknet's, or k-means if its IoU is clearly higher."""

    @property
    def architecture(self) -> Architecture:
        return get_architecture(self.arch)

    @property
    def training_recipe(self) -> Recipe:
        return get_recipe(self.arch, self.recipe)

    @field_validator("anchors", mode="before")
    @classmethod
    def _pair_flat_anchors(cls, anchors: object, info: ValidationInfo) -> object:
        """Also accept darknet's `10,13, 16,30`, as text or as a list."""
        values = anchors.replace(",", " ").split() if isinstance(anchors, str) else anchors
        if not isinstance(values, list | tuple) or not all(isinstance(value, str | int | float) for value in values):
            return anchors
        if len(values) % 2:
            raise ValueError(f"needs a width and a height for each anchor, but has {len(values)} values")
        sizes = [float(value) for value in values]
        if info.data.get("arch") == "yolov2" and sizes and max(sizes) < _YOLOV2_CELL_PIXELS:
            raise ValueError(
                f"darknet gives YOLOv2's anchors in grid cells; multiply them by {_YOLOV2_CELL_PIXELS}, "
                "or write [width, height] pairs if these are pixels"
            )
        return list(zip(sizes[::2], sizes[1::2], strict=True))

    @model_validator(mode="after")
    def _validate_recipe(self) -> Self:
        get_recipe(self.arch, self.recipe)
        return self

    @model_validator(mode="after")
    def _validate_anchor_count(self) -> Self:
        expected_count = len(self.architecture.default_anchors)
        if self.anchors is not None and len(self.anchors) != expected_count:
            raise ValueError(f"{self.arch} takes {expected_count} anchors, not {len(self.anchors)}")
        return self


class LossSettings(Settings):
    lambda_coord: NonNegativeFloat = Field(default_factory=_make_default_factory("lambda_coord", 1.0))
    """Weight of the box loss. Default: from the recipe."""
    lambda_obj: NonNegativeFloat = Field(default_factory=_make_default_factory("lambda_obj", 1.0))
    """Weight of the objectness loss of positive predictions. Default: from the recipe."""
    lambda_noobj: NonNegativeFloat = Field(default_factory=_make_default_factory("lambda_noobj", 1.0))
    """Weight of the objectness loss of negative predictions. Default: from the recipe."""
    lambda_class: NonNegativeFloat = 1.0
    """Weight of the class loss."""
    ignore_threshold: UnitInterval = Field(default_factory=_make_default_factory("ignore_threshold", 0.7))
    """A prediction whose IoU with a ground-truth box is above this is not a negative. Default: from the recipe."""


class AugmentSettings(Settings):
    mosaic: UnitInterval = 0.5
    """Probability that an image is a mosaic of four."""
    mixup: UnitInterval = 0.0
    """Probability that an image is blended with another."""
    scale: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """Images are scaled by a random factor from 1 − scale to 1 + scale."""
    shift: UnitInterval = 0.1
    """Maximum translation, as a fraction of the image size."""
    flip: UnitInterval = 0.5
    """Probability of a horizontal flip."""
    hue: UnitInterval = 0.015
    """Maximum hue change, as a fraction of the hue circle."""
    saturation: UnitInterval = 0.4
    """Maximum relative change of saturation."""
    brightness: UnitInterval = 0.3
    """Maximum relative change of brightness."""
    train_on_difficult: bool = True
    """Train on boxes marked difficult. If false, they are ignored like crowd regions."""


class OptimizerSettings(Settings):
    optimizer: Literal["auto", "muon", "adamw", "adam", "sgd", "nesterov"] = Field(
        default_factory=_make_default_factory("optimizer", "auto")
    )
    """auto is Muon for runs under 50,000 steps, else Nesterov SGD. Default: from the recipe."""
    learning_rate: PositiveFloat | None = Field(default_factory=_make_default_factory("learning_rate", None))
    """Peak learning rate. Default: from the recipe, else up to 0.02 (Muon), 0.002 (Adam, AdamW) or 0.01 (SGD)."""
    pretrained_rate: UnitInterval | None = None
    """Learning-rate multiplier for pretrained layers. Default: 0.1 with Muon, else 1."""
    weight_decay: NonNegativeFloat | None = Field(default_factory=_make_default_factory("weight_decay", None))
    """Applies to kernels only. Default: from the recipe, else 0.1 (Muon), 0.05 (AdamW) or 0.0005 (others)."""
    warmup: UnitInterval | None = Field(default_factory=_make_default_factory("warmup", None))
    """Fraction of the run for learning-rate warmup. Default: from the recipe, else 0.1, up to 2,000 steps."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is the fastest precision that the device supports in hardware."""
    cuda_graphs: bool = False
    """On a GPU, replay each step as CUDA graphs, if there is enough free memory."""
    fused_norm: bool = False
    """On Ampere or later GPUs, in 16-bit precision, run batch norm and the activation as fused Triton kernels."""
    compile: bool = False
    """Use torch.compile, once for each image size. Not meant for CPUs, and not yet measured on GPUs."""
    max_device_batch: PositiveInt | None = None
    """Maximum images in one forward pass on a device; gradients accumulate over passes. Default: no limit."""


class PlanSettings(Settings):
    epochs: PositiveInt = 100
    """Number of passes over the training images."""
    batch_size: PositiveInt | None = Field(default_factory=_make_default_factory("batch_size", None))
    """Images per step, summed over all workers. Default: from the recipe, else 8 to 64 by the length of the run."""
    multi_scale: bool = Field(default_factory=_make_default_factory("multi_scale", True))
    """Sample a new image size every 10 steps. Default: on, except for YOLOv1."""
    final_epochs: NonNegativeInt | None = None
    """Number of last epochs that run at --image-size only. Default: half of --epochs, up to 50."""
    plain_epochs: NonNegativeInt | None = None
    """Number of last epochs without mosaic and mixup. Default: a fifth of --epochs, up to 15."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Random seed for the initial weights, the image order and the augmentation."""

    @model_validator(mode="after")
    def _validate_final_stages(self) -> Self:
        longest_stage_epochs = max(self.final_epochs or 0, self.plain_epochs or 0)
        if longest_stage_epochs > self.epochs:
            raise ValueError(
                f"--final-epochs and --plain-epochs count within --epochs, so {longest_stage_epochs} cannot exceed "
                f"--epochs={self.epochs}"
            )
        return self
