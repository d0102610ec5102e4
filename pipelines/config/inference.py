"""The configs of the commands that evaluate, release and run a trained model."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pipelines.config.base import Config, DataConfig, ModelUri, StorageUri, StorageUris, describe_constraints
from yolo_core.settings import Settings, UnitInterval

MetricName = Literal["ap", "ap50", "ap75", "ar100", "voc07_ap50", "voc12_ap50"]


class DetectorSettings(Settings):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto selects a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is the fastest that the device supports in hardware."""
    cuda_graphs: bool = False
    """On a GPU, replay the network as a CUDA graph for each input shape that recurs."""
    batch_size: PositiveInt = 16
    """Images per forward pass."""


class OutputSettings(Settings):
    overwrite: bool = False
    """Replace an earlier result in --out."""


class LoadConfig(DetectorSettings, Config):
    model: ModelUri
    """A model directory, a checkpoint or an MLflow URI."""


class ScoringConfig(DetectorSettings, DataConfig):
    split: Literal["train", "val", "test", "all"] = "val"
    """The split to evaluate. val and test exclude the images that a model trained on; train and all do not."""

    @property
    def excludes_training_images(self) -> bool:
        return self.split in ("val", "test")


class EvalConfig(OutputSettings, ScoringConfig):
    """Evaluate a model on labeled images, and draw its errors."""

    positional = ("model",)

    model: ModelUri
    """A model directory, a checkpoint or an MLflow URI."""
    out: StorageUri | None = None
    """The directory for the report. Default: a new one in STORAGE/eval."""
    min_score: UnitInterval | None = None
    """The score threshold of the confusion matrix and the drawn images; AP has none. Default: the model's own."""


class CompareConfig(ScoringConfig):
    """Evaluate two models on the same images, and show the differences."""

    positional = ("first", "second")

    first: ModelUri
    """The model to compare with: a model directory, a checkpoint or an MLflow URI."""
    second: ModelUri
    """The other model. Differences are its metrics minus the first model's."""


class AliasSettings(Settings):
    alias: Annotated[
        str,
        Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=100),
        describe_constraints("must be 1 to 100 ASCII letters, digits, underscores or hyphens"),
    ] = "champion"
    """The alias to move."""
    reason: Annotated[str, Field(max_length=1000)] | None = None
    """A note to store with the record of the change."""

    @model_validator(mode="after")
    def _validate_alias(self) -> Self:
        if re.fullmatch(r"latest|v\d+", self.alias, re.IGNORECASE):
            raise ValueError(f"--alias: MLflow reserves the name {self.alias}; choose another")
        return self


class PromoteConfig(AliasSettings, ScoringConfig):
    """Move an alias to a registered version, unless it is worse than the current one. A refusal exits with 3."""

    positional = ("model",)

    model: ModelUri
    """The candidate, as models:/NAME/VERSION."""
    metric: MetricName = "ap"
    """The metric to compare."""
    margin: UnitInterval = 0.0
    """How far the candidate may fall below the current version, on a scale of 0 to 1."""
    class_margin: UnitInterval = 0.1
    """How far the metric of any one class may fall below the current version's. 1 disables this check."""


class RollbackConfig(AliasSettings, Config):
    """Move an alias back to the version that had it before the last promotion."""

    positional = ("name",)

    name: str
    """The registered model."""


class PredictConfig(OutputSettings, LoadConfig):
    """Detect objects in images or a video."""

    positional = ("model", "source")

    source: StorageUris = []
    """Images, directories or quoted globs, local or on S3; or one video."""
    out: StorageUri
    """The directory for the results."""
    min_score: UnitInterval | None = None
    """The lowest score to keep. Default: the model's own threshold."""
    draw: bool = False
    """Also save each image with its boxes. A video is always drawn."""
    workers: PositiveInt | None = None
    """Ray Data workers for images. Default: one per GPU, if there are many images and a cluster or several GPUs."""

    @property
    def uses_shared_storage(self) -> bool:
        """Whether workers need nothing on the driver's disk. They write to `out` only if they draw images."""
        worker_paths = [*self.source, self.out] if self.draw else self.source
        return all(path.startswith("s3://") for path in worker_paths)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if not self.source:
            raise ValueError("nothing to predict on: give an image, a directory, a glob or a video after the model")
        return self


class ExportConfig(OutputSettings, Config):
    """Write a model as ONNX, or as darknet's weights, cfg and names."""

    positional = ("model",)

    model: ModelUri
    """A model directory, a checkpoint or an MLflow URI."""
    format: Literal["onnx", "darknet"] = "onnx"
    """The format to write."""
    new_coords: bool = False
    """Confirm that the target darknet supports new_coords, as AlexeyAB's does. The modern recipe needs it."""
    out: StorageUri | None = None
    """The directory for the files, or the name of the .onnx or .weights file. Default: a new one in STORAGE/export."""
