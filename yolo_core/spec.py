"""A model's metadata, and how to read it from a model file without torch."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from yolo_core.architectures import Architecture, Recipe, get_architecture, get_recipe
from yolo_core.errors import UserError, validate_format_version
from yolo_core.images import Letterbox
from yolo_core.settings import ClassifierArch, DetectorArch, RecipeName
from yolo_core.sixteen_bit import SixteenBitRule

FORMAT_VERSION = 2
MODEL_FILE_NAME = "model.safetensors"
"""The name of the model file in a model directory."""
_HEADER_OFFSET = 8  # a safetensors file starts with the length of its JSON header, as a little-endian uint64


class ModelSpec(BaseModel, frozen=True, extra="forbid"):
    """Everything that defines a model except its weights. The field names are part of the file format."""

    format_version: int = FORMAT_VERSION
    arch: DetectorArch | ClassifierArch
    classes: list[str]
    image_size: int
    recipe: RecipeName = "darknet"
    """Determines how the network's outputs are decoded into boxes and scores."""
    anchors: list[tuple[float, float]] = []
    """Width and height in input pixels, finest level first."""
    width: float = 1.0
    backbone: str | None = None
    """The timm model that replaces the Darknet backbone."""
    preprocessing: Literal["letterbox-rgb-0-1"] = "letterbox-rgb-0-1"
    sixteen_bit_rule: SixteenBitRule = "stretch"
    """How 16-bit pixels were reduced to 8 bits in training."""
    nms_iou: float = 0.5
    box_voting: bool = False
    """Whether NMS replaces each kept box by a weighted mean of the boxes that it suppresses."""
    score_threshold: float = 0.25
    """Training sets this to the score that maximizes F1 on the validation images."""
    metrics: dict[str, float] = {}
    category_ids: list[int] | None = None
    dataset_fingerprint: str | None = None
    code_version: str | None = None

    @property
    def architecture(self) -> Architecture:
        return get_architecture(self.arch)

    @property
    def training_recipe(self) -> Recipe:
        return get_recipe(self.arch, self.recipe)

    @property
    def is_classifier(self) -> bool:
        return self.architecture.is_classifier

    def letterbox(self, width: int, height: int) -> Letterbox:
        """Return the mapping from an image of `width` × `height` pixels to the network's input."""
        is_square = self.architecture.has_fixed_input_size or self.is_classifier
        return Letterbox.fit(width, height, self.image_size, square=is_square)

    @model_validator(mode="before")
    @classmethod
    def _upgrade_version_1(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("format_version") == 1:
            return fields | {"format_version": FORMAT_VERSION, "sixteen_bit_rule": "high-byte"}
        return fields

    @model_validator(mode="after")
    def _validate_recipe(self) -> Self:
        get_recipe(self.arch, self.recipe)
        return self


def read_header(data: bytes, file_name: str) -> dict[str, str]:
    """Return a model file's safetensors metadata, after checking its format version."""
    header_length = int.from_bytes(data[:_HEADER_OFFSET], "little")
    try:
        metadata = json.loads(data[_HEADER_OFFSET : _HEADER_OFFSET + header_length])["__metadata__"]
        format_version = int(json.loads(metadata["spec"])["format_version"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file_name} is not a yolo-ray model or checkpoint") from None
    validate_format_version(format_version, FORMAT_VERSION, file_name)
    return metadata


def read_spec(data: bytes, file_name: str) -> ModelSpec:
    """Return the spec in a model file's header. `file_name` is used in error messages."""
    try:
        return ModelSpec.model_validate_json(read_header(data, file_name)["spec"])
    except ValidationError as error:
        details = "; ".join(
            f"{issue['loc'][0] if issue['loc'] else 'spec'}: {issue['msg']}" for issue in error.errors()
        )
        raise UserError(
            f"{file_name} has an invalid model spec ({details}); if a newer yolo-ray wrote it, upgrade to read it"
        ) from None
