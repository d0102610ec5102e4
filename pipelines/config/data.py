"""The configs of `prepare` and `anchors`."""

from typing import Self

from pydantic import Field, model_validator

from pipelines.config.base import DataConfig
from yolo_core.settings import LossSettings, NetworkSettings, UnitInterval

_IGNORE_THRESHOLD_FIELD = LossSettings.model_fields["ignore_threshold"]


class PrepareConfig(DataConfig):
    """Validate a dataset, pack it for training and report its issues."""

    positional = ("data",)


class AnchorsConfig(NetworkSettings, DataConfig):
    """Fit anchors to a dataset, and draw which of them are assigned to one image's boxes."""

    positional = ("data",)

    ignore_threshold: UnitInterval = Field(
        default_factory=_IGNORE_THRESHOLD_FIELD.default_factory,  # type: ignore[arg-type]
        description=_IGNORE_THRESHOLD_FIELD.description,
    )
    show: str | None = None
    """The file name of the training image to draw. Default: one with a few boxes."""

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        if not self.architecture.has_anchors:
            raise ValueError(f"{self.arch} has no anchors; choose another --arch")
        return self
