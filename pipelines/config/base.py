"""What all configs share: path types, YAML files, storage and tracking settings, and error formatting."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from pipelines.config.yaml_file import read_yaml_settings
from pipelines.runtime.redaction import has_credentials, redact_credentials
from yolo_core.errors import UserError
from yolo_core.settings import Settings

MLFLOW_SCHEMES = ("models:/", "runs:/")


def to_absolute_path(path: str) -> str:
    """Normalize a local path or s3:// URI. Ray's workers have another working directory than the driver."""
    if path.startswith("s3://"):
        if has_credentials(path):
            raise ValueError("must not contain credentials or a query; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if not re.match(r"s3://[\w.-]+(/|$)", path):
            raise ValueError("must be s3://BUCKET/PREFIX, with letters, digits, dots and hyphens in BUCKET")
        return path.rstrip("/")
    if "://" in path or path.lower().startswith(("s3:/", "http:/", "https:/")):  # pathlib collapses the slashes
        raise ValueError("must be a local path or start with s3://")
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 (resolve() would follow links)


def describe_constraints(message: str) -> WrapValidator:
    """Return a validator that reports `message` for the constraints before it. Pydantic would show a `pattern`."""

    def validate_value(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate_value)


def _normalize_model_uri(uri: str) -> str:
    return uri if uri.startswith(MLFLOW_SCHEMES) else to_absolute_path(uri)


def _convert_path_to_string(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _wrap_in_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


StorageUri = Annotated[str, BeforeValidator(_convert_path_to_string), AfterValidator(to_absolute_path)]
"""A local path or an s3:// URI."""
StorageUris = Annotated[list[StorageUri], BeforeValidator(_wrap_in_list)]
ModelUri = Annotated[str, BeforeValidator(_convert_path_to_string), AfterValidator(_normalize_model_uri)]
"""A `StorageUri` or an MLflow URI."""
SplitName = Literal["train", "val", "test"]


class Config(Settings):
    """The settings that every command takes."""

    positional: ClassVar[tuple[str, ...]] = ()
    """The settings that the command line also takes as positional arguments, in order."""
    yaml_only: ClassVar[tuple[str, ...]] = ()
    """The settings that have no flag."""

    # A field with `exclude=True` is never stored, logged to MLflow or compared when a run resumes.
    config: StorageUri | None = Field(default=None, exclude=True)
    """A YAML file of settings. Flags override it."""
    storage: StorageUri = Field(default="runs", validate_default=True)
    """Where prepared datasets and runs are stored: a directory or s3://BUCKET/PREFIX."""
    tracking_uri: str | None = Field(default=None, exclude=True, repr=False)  # may contain a password
    """The MLflow server or database. Default: MLFLOW_TRACKING_URI, else SQLite in local storage."""
    verbose: bool = Field(default=False, exclude=True)
    """Also show the logs of Ray and its workers, if the command uses Ray."""

    @model_validator(mode="before")
    @classmethod
    def _merge_yaml_file(cls, explicit_settings: dict[str, Any]) -> dict[str, Any]:
        """Add the settings of the `config` file that are not given explicitly, and reject unknown names."""
        yaml_path = explicit_settings.get("config")
        yaml_settings = read_yaml_settings(_normalize_config_path(yaml_path)) if yaml_path else {}
        settings = yaml_settings | explicit_settings

        known_names = [field.alias or name for name, field in cls.model_fields.items()]
        for name in settings:
            if name not in known_names:
                location = "" if name in explicit_settings else f" in {yaml_path}"
                close_names = difflib.get_close_matches(str(name), known_names, n=1)
                suggestion = f" Did you mean {close_names[0]!r}?" if close_names else ""
                raise ValueError(redact_credentials(f"unknown setting {name!r}{location}.{suggestion}"))
        return settings

    @field_validator("*")
    @classmethod
    def _reject_credentials(cls, value: object, info: ValidationInfo) -> object:
        """Every setting but `tracking_uri` is stored with the run, and uploaded with a job."""
        text = str(value)
        if info.field_name != "tracking_uri" and ":/" in text and redact_credentials(text) != text:
            raise ValueError("must not contain a URI with credentials, because settings are stored")
        return value

    def with_changes(self, **changes: object) -> Self:
        """Return a validated copy. Defaults that depend on a changed setting are computed again."""
        explicit_settings = self.model_dump(exclude_unset=True, by_alias=True)
        excluded_settings = {"tracking_uri": self.tracking_uri, "verbose": self.verbose}
        return type(self).model_validate(explicit_settings | excluded_settings | changes)

    def to_redacted_dict(self) -> dict[str, Any]:
        """Return the effective settings as JSON values, without secrets."""
        return self.model_dump(mode="json", by_alias=True)


class DataConfig(Config):
    """The settings of commands that read a dataset."""

    data: StorageUris = []
    """The dataset: a directory, its label file or a zip or tar, local or on S3. Several are merged by class name."""
    images: StorageUri | None = None
    """The image directory or archive, if it cannot be found from the labels."""
    max_side: PositiveInt = 1024
    """Training images with a longer side are downscaled to this size, once, when they are prepared."""
    train_on: Annotated[list[SplitName], BeforeValidator(_wrap_in_list), Field(min_length=1)] = ["train"]
    """The dataset's splits to train on."""
    validate_on: Literal["val", "test"] = "val"
    """The dataset's split to validate on."""
    val_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The fraction of the training images to hold out, if there is no split to validate on."""

    @model_validator(mode="after")
    def _validate_data_and_splits(self) -> Self:
        if not self.data:
            raise ValueError("no dataset: give --data, or `data` in the --config file")
        if "test" in self.train_on and self.validate_on == "test":
            raise ValueError("--validate-on names a split that is in --train-on too")
        return self


def format_validation_error(error: ValidationError) -> str:
    """Return one line per problem, starting with its flag. Values are omitted, because one may be a secret."""
    lines = []
    for problem in error.errors():
        if problem["type"] == "default_factory_not_called":  # a consequence of another problem
            continue
        message = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            flag = str(problem["loc"][0]).replace("_", "-")
            message = f"--{flag}: {message}"
        lines.append(message)
    return "\n".join(lines)


def _normalize_config_path(path: str | os.PathLike[str]) -> str:
    try:
        return to_absolute_path(os.fspath(path))
    except ValueError as error:
        raise UserError(f"--config: {error}") from None
