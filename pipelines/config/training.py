"""The configs of `train`, `pretrain` and `tune`."""

import contextlib
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from pipelines.config.base import (
    Config,
    DataConfig,
    ModelUri,
    StorageUri,
    describe_constraints,
    format_validation_error,
)
from yolo_core.errors import UserError
from yolo_core.settings import (
    AugmentSettings,
    ClassifierArch,
    ImageSize,
    LossSettings,
    NetworkSettings,
    OptimizerSettings,
    PlanSettings,
    Settings,
)

Identifier = Annotated[
    str,
    Field(pattern=r"^\w[\w.-]*$", max_length=100),
    describe_constraints(
        "must be 1 to 100 letters, digits, underscores, dots or hyphens, and not start with a dot or hyphen"
    ),
]
"""The name of a run or of a registered model. It must be usable as a directory name."""
_Zero = Annotated[int, Field(ge=0, le=0), describe_constraints("must be 0, because an image has one class")]

_RESUME_INDEPENDENT_SETTINGS = frozenset(
    {"register", "max_device_batch", "cuda_graphs", "fused_norm", "compile", "trials", "minutes", "concurrent_trials"}
)
"""The settings outside `ExecutionConfig` that may change when a run or sweep resumes."""
_UNSEARCHABLE_SETTINGS = frozenset({"epochs", "validate_every", "anchors"})


class ExecutionConfig(DataConfig):
    """How a training run is named, scheduled and restarted. None of this changes what it computes."""

    name: Identifier | None = None
    """The run's name; the same name again resumes it. Default: a new one each time."""
    experiment: str = "yolo-ray"
    """The MLflow experiment."""
    workers: PositiveInt | None = None
    """DDP workers. Default: the available GPUs, as long as each gets 8 images of a batch; or one CPU worker."""
    min_workers: PositiveInt | None = None
    """Continue with as few workers as this when nodes are lost. Default: --workers."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto selects GPUs if the cluster has any. Use gpu on a cluster that starts with none."""
    gpus_per_worker: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Below 1, the trials of a sweep share a GPU."""
    threads: PositiveInt | None = None
    """Torch threads of a CPU worker. Default: the node's cores, divided among its workers."""
    checkpoint_minutes: PositiveFloat = 5.0
    """Time between checkpoints, besides the one at each epoch's end."""
    retries: NonNegativeInt = 10
    """Restarts after a lost worker or node."""
    wait_minutes: Annotated[float, Field(ge=0)] = 15.0
    """How long to wait for missing resources, and at the end for MLflow."""


class BaseTrainingConfig(AugmentSettings, OptimizerSettings, PlanSettings, ExecutionConfig):
    """The settings that detector and classifier training share."""

    validate_every: PositiveInt = 1
    """Epochs between validations. The last epoch is always validated."""
    sync_batch_norm: bool = False
    """Share batch-norm statistics between workers. GPUs only."""

    def get_resume_invariant_settings(self) -> dict[str, Any]:
        """Return the settings that determine what a run computes, and so must not change when it resumes."""
        independent_names = ExecutionConfig.model_fields.keys() | _RESUME_INDEPENDENT_SETTINGS
        return {name: value for name, value in self.to_redacted_dict().items() if name not in independent_names}

    def check_batch_size(self, batch_size: int | None) -> None:
        """Raise UserError if a global batch of `batch_size` images leaves one of `workers` without any."""
        if self.workers and batch_size and self.workers > batch_size:
            raise UserError(f"--batch-size {batch_size} is global, and too small for {self.workers} workers")

    @model_validator(mode="after")
    def _validate_worker_counts(self) -> Self:
        self.check_batch_size(self.batch_size)
        if self.min_workers and self.min_workers > (self.workers or 0):
            raise ValueError("--min-workers needs --workers, the maximum, and cannot exceed it")
        return self


# Pydantic validates the last base's fields first: `recipe` must precede the defaults that depend on it.
class TrainConfig(BaseTrainingConfig, LossSettings, NetworkSettings):
    """Train a detector, track it in MLflow and register it."""

    weights: ModelUri | None = None
    """Initial weights: a yolo-ray model or a darknet weights file, complete or backbone only."""
    freeze_epochs: NonNegativeInt = 0
    """Freeze the backbone, batch-norm statistics included, for this many epochs."""
    register_as: Identifier | None = Field(default=None, alias="register")
    """Register the best model under this name."""

    @model_validator(mode="after")
    def _validate_multi_scale(self) -> Self:
        if self.architecture.has_fixed_input_size and self.multi_scale:
            raise ValueError(f"{self.arch} has a fixed input size; omit --multi-scale")
        return self


class PretrainConfig(BaseTrainingConfig):
    """Train a backbone as a classifier on one directory per class, for `train --weights`."""

    arch: ClassifierArch = "darknet53"
    """darknet53 for YOLOv3, darknet19 for YOLOv2."""
    width: PositiveFloat = 1.0
    """Multiplies the channels of every layer."""
    image_size: ImageSize = 224
    """The side of the network's input, a multiple of 32."""
    final_size: ImageSize = 448
    """The image size of the last stage."""
    final_epochs: NonNegativeInt = 0
    """How many of the epochs, at the end, run at --final-size."""
    batch_size: PositiveInt = 64
    """Images per step, over all workers together."""
    multi_scale: bool = False
    """Sample a new image size every 10 steps."""
    mosaic: _Zero = 0
    """Always 0, because an image has one class."""
    mixup: _Zero = 0
    """Always 0, because an image has one class."""


class Range(Settings):
    """A continuous search range, sampled uniformly or, with `log`, log-uniformly."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 if log is true")
        return self


def _parse_choice(choice: object) -> object:
    """Convert the text of a YAML scalar to the value that a sweep stores, and compares when it resumes."""
    if isinstance(choice, str):
        with contextlib.suppress(yaml.YAMLError, ValueError):
            return int(choice) if choice.isdecimal() else yaml.safe_load(choice)
    return choice


Choices = Annotated[list[Annotated[bool | int | float | str, BeforeValidator(_parse_choice)]], Field(min_length=1)]


class TuneConfig(TrainConfig):
    """Search the loss weights and the ignore threshold, and write the best config for `train`."""

    yaml_only = ("space",)

    trials: PositiveInt = 20
    """How many trials to run in all. Raise it to extend a sweep of the same --name."""
    minutes: PositiveFloat | None = None
    """After this long no trial starts, and all but the first are pruned. Default: no limit."""
    concurrent_trials: PositiveInt | None = None
    """Trials that run concurrently. Default: as many as fit in the cluster."""
    workers: PositiveInt | None = 1
    """DDP workers in each trial."""
    space: dict[str, Range | Choices | None] = Field(default={})
    """For each setting: {low, high, log}, a list of choices, or null to keep it fixed. YAML only."""

    def build_trial_config(self, **parameters: object) -> TrainConfig:
        """Return the config of the trial that overrides the sweep's settings with `parameters`."""
        explicit_settings = self.model_dump(exclude_unset=True, by_alias=True, include=set(TrainConfig.model_fields))
        inherited_settings = {"workers": self.workers, "verbose": self.verbose}
        return TrainConfig.model_validate(explicit_settings | inherited_settings | parameters)

    @model_validator(mode="after")
    def _validate_search_space(self) -> Self:
        invariant_settings = self.build_trial_config().get_resume_invariant_settings()
        searchable_names = sorted(invariant_settings.keys() - _UNSEARCHABLE_SETTINGS)
        for name, domain in self.space.items():
            if name not in searchable_names:
                raise ValueError(f"space: {name!r} cannot be searched; these can: {', '.join(searchable_names)}")
            if domain is not None:
                self._check_domain(name, domain)
        return self

    def _check_domain(self, name: str, domain: Range | Choices) -> None:
        """Raise ValueError unless each choice, or both ends of the range, is a valid value of the setting `name`."""
        if name == "ignore_threshold" and not self.training_recipe.has_ignore_threshold:
            raise ValueError(f"space: {self.arch} has no ignore threshold")
        values = [domain.low, domain.high] if isinstance(domain, Range) else domain
        if TrainConfig.model_fields[name].annotation is not bool and any(isinstance(value, bool) for value in values):
            raise ValueError(f"space: {name} does not take true, false, yes or no")
        try:
            for value in values:
                self.build_trial_config(**{name: value})
        except ValidationError as error:
            raise ValueError(f"space: {format_validation_error(error)}") from None


class ImportConfig(Config):
    """Convert a model trained with darknet to a yolo-ray model, to evaluate, register or train from."""

    positional = ("cfg", "weights", "names")

    cfg: StorageUri
    """Its .cfg file: yolov3, yolov3-tiny, yolov3-spp or yolov2, with any classes and anchors."""
    weights: StorageUri
    """Its .weights file."""
    names: StorageUri
    """Its class names, one per line."""
    out: StorageUri | None = None
    """The model directory to write. Default: a new one in --storage."""
    overwrite: bool = False
    """Replace an earlier model in --out."""
    experiment: str = "yolo-ray"
    """The MLflow experiment, if the model is registered."""
    register_as: Identifier | None = Field(default=None, alias="register")
    """Register the model under this name."""
