"""The files of a run directory, and the records stored in them. Field names are part of the stored format.

run.json                       `RunManifest`, written when the run is created
checkpoints/first.safetensors  the initial weights, if the run starts from pretrained ones
checkpoints/last.safetensors   the checkpoint to resume from; its header contains a `CheckpointProgress`
checkpoints/best.safetensors   the checkpoint with the best validation metric
checkpoints/previous.safetensors
                               the latest checkpoint that follows a successful step, while `last` follows a skipped one
model/model.safetensors        the best checkpoint without its training state
outcome.json                   `RunOutcome`, written when training ends
"""

import json
import posixpath
import secrets
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from pipelines.runtime.redaction import redact_credentials
from pipelines.storage import filesystem
from yolo_core.errors import UserError, validate_format_version
from yolo_core.images import SixteenBitRule
from yolo_core.spec import MODEL_FILE_NAME

FORMAT_VERSION = 2

MODEL_PATH = f"model/{MODEL_FILE_NAME}"
BEST_CHECKPOINT_PATH = "checkpoints/best.safetensors"
LAST_CHECKPOINT_PATH = "checkpoints/last.safetensors"
PREVIOUS_CHECKPOINT_PATH = "checkpoints/previous.safetensors"
INITIAL_WEIGHTS_PATH = "checkpoints/first.safetensors"
MANIFEST_PATH = "run.json"
_OUTCOME_PATH = "outcome.json"


class _StrictRecord(BaseModel):
    """Rejects unknown keys. Otherwise a renamed field would silently load as its default."""

    model_config = ConfigDict(extra="forbid")


class _VersionedRecord(_StrictRecord):
    """The top-level record of a file."""

    format_version: int = FORMAT_VERSION

    @classmethod
    def from_stored(cls, data: bytes | dict[str, Any], path: str) -> Self:
        """Validate `data`, which is JSON or its parsed value. `path` is for error messages."""
        try:
            fields = json.loads(data) if isinstance(data, bytes) else dict(data)
            # The version is validated first, because a newer file is likely to have unknown keys.
            if isinstance(fields, dict) and isinstance(version := fields.setdefault("format_version", 1), int):
                validate_format_version(version, FORMAT_VERSION, path)
            return cls.model_validate(fields)
        except (ValidationError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is invalid; restore it, or choose another --name.\n{error}") from None


class MetricsRecord(_StrictRecord):
    """Metrics after `step` completed steps, by MLflow metric name."""

    step: int
    metrics: dict[str, float]


class TrainingState(_StrictRecord):
    """The progress of a run. Every checkpoint contains it, so the metric history survives the loss of the driver."""

    step: int = 0
    """The number of completed steps."""
    best: dict[str, float] = {}
    """The validation metrics of the best model so far."""
    history: list[MetricsRecord] = []
    timed_images: int = 0
    """The number of images in `timed_seconds`, which excludes validation and the first step after each start."""
    timed_seconds: float = 0.0
    epoch_loss_sum: float = 0.0
    epoch_step_count: int = 0
    """The number of steps in `epoch_loss_sum`: those of the current epoch that had a finite loss."""

    @property
    def images_per_second(self) -> float:
        return self.timed_images / self.timed_seconds if self.timed_seconds else 0.0


class CheckpointProgress(TrainingState, _VersionedRecord):
    """The `progress` entry in the header of a checkpoint."""

    config: dict[str, Any]
    """The run's settings, for reference. Resuming compares those in the `RunManifest`."""

    def to_training_state(self) -> TrainingState:
        return TrainingState(**{name: getattr(self, name) for name in TrainingState.model_fields})


class RunOutcome(_VersionedRecord):
    """How training ended."""

    status: Literal["finished", "pruned", "failed"]
    progress: TrainingState = TrainingState()
    reason: str = ""
    """The error message, if `status` is "failed"."""


class RunManifest(_VersionedRecord):
    """What must stay the same when a run resumes."""

    key: str
    """A random identifier, with which the MLflow run is tagged."""
    dataset_fingerprint: str
    settings: dict[str, Any]
    sixteen_bit_rule: SixteenBitRule = "high-byte"
    """Set when the run is created. The default is the rule of version 1, which lacks the field."""


def read_outcome(run_directory: str) -> RunOutcome | None:
    """Return the outcome of the run, or None if it has not ended."""
    path = f"{run_directory}/{_OUTCOME_PATH}"
    if not filesystem.path_exists(path):
        return None
    return RunOutcome.from_stored(filesystem.read_bytes(path), path)


def write_outcome(run_directory: str, outcome: RunOutcome) -> None:
    outcome = outcome.model_copy(update={"reason": redact_credentials(outcome.reason)})
    filesystem.write_bytes(f"{run_directory}/{_OUTCOME_PATH}", outcome.model_dump_json().encode())


def read_manifest(run_directory: str) -> RunManifest | None:
    """Return the manifest of the run, or None if it has not been created."""
    path = f"{run_directory}/{MANIFEST_PATH}"
    if not filesystem.path_exists(path):
        return None
    return RunManifest.from_stored(filesystem.read_bytes(path), path)


def load_or_create_manifest(
    run_directory: str, dataset_fingerprint: str, settings: dict[str, Any], sixteen_bit_rule: SixteenBitRule = "stretch"
) -> RunManifest:
    """Return the manifest of the run. Raises `UserError` if the stored one has another dataset or other settings."""
    requested = RunManifest(
        key=secrets.token_hex(16),
        dataset_fingerprint=dataset_fingerprint,
        settings=settings,
        sixteen_bit_rule=sixteen_bit_rule,
    )
    stored = read_manifest(run_directory)
    if not stored:
        filesystem.write_bytes(f"{run_directory}/{MANIFEST_PATH}", requested.model_dump_json(indent=2).encode())
        return requested

    if is_same_location(stored.settings.get("weights"), settings.get("weights"), run_directory):
        requested.settings.pop("weights", None)  # the run has its own copy
    if differences := _describe_differences(stored, requested):
        advice = "Revert these changes to resume it, or choose another --name."
        raise UserError("\n".join([f"{run_directory} contains a different run:", *differences, advice]))
    return stored


def is_same_location(old_uri: str | None, new_uri: str | None, storage_path: str) -> bool:
    """Whether the URIs are equal, or `old_uri` became `new_uri` when a parent of it and `storage_path` was moved."""
    if not (old_uri and new_uri and posixpath.isabs(new_uri) and posixpath.isabs(storage_path)):
        return old_uri == new_uri
    relative_path = posixpath.relpath(new_uri, posixpath.commonpath([new_uri, storage_path]))
    return old_uri == new_uri or old_uri.endswith(f"/{relative_path}")


def _describe_differences(stored: RunManifest, requested: RunManifest) -> list[str]:
    """A setting that only one manifest has is ignored, so that a run resumes after an upgrade adds or removes one."""
    old_values = {"the dataset": stored.dataset_fingerprint} | stored.settings
    new_values = {"the dataset": requested.dataset_fingerprint} | requested.settings
    return [
        f"  {name} was {old_value} and is now {new_values[name]}"
        for name, old_value in old_values.items()
        if name in new_values and new_values[name] != old_value
    ]
