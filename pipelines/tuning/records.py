"""The parameters and results of a sweep's trials."""

import itertools
import json
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel

from pipelines.storage import filesystem
from pipelines.training.state import RunOutcome
from yolo_core.errors import validate_format_version

BASELINE_TRIAL_NUMBER = 0
"""The trial that runs the config unchanged. It is never pruned."""

_PARAMS_FILE_NAME = "params.json"
_PARAMS_FORMAT_VERSION = 1


class TrialRecord(BaseModel):
    """The result of a completed trial."""

    number: int
    params: dict[str, Any]
    status: Literal["finished", "pruned", "failed"]
    ap: float | None
    """The highest validation AP."""
    epochs: int
    """The epoch of the last validation."""
    ap_by_epoch: dict[int, float]
    """The running maximum of the validation AP."""

    @classmethod
    def from_outcome(cls, number: int, params: dict[str, Any], outcome: RunOutcome) -> Self:
        validations = [record.metrics for record in outcome.progress.history if "epoch" in record.metrics]
        ap_by_epoch = {int(metrics["epoch"]): metrics["val/coco_ap"] for metrics in validations}
        running_maximum = itertools.accumulate(ap_by_epoch.values(), max)
        return cls(
            number=number,
            params=params,
            status=outcome.status,
            ap=outcome.progress.best.get("ap"),
            epochs=max(ap_by_epoch, default=0),
            ap_by_epoch=dict(zip(ap_by_epoch, running_maximum, strict=True)),
        )


def rank_trials(records: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Sort best first: finished, then pruned, then failed trials, each by descending AP."""
    status_order = ("finished", "pruned", "failed")
    return sorted(records, key=lambda record: (status_order.index(record.status), -(record.ap or 0), record.number))


def write_trial_params(run_directory: str, params: dict[str, Any]) -> None:
    document = {"format_version": _PARAMS_FORMAT_VERSION} | params
    filesystem.write_bytes(f"{run_directory}/{_PARAMS_FILE_NAME}", json.dumps(document).encode())


def read_trial_params(run_directory: str) -> dict[str, Any] | None:
    """Return the trial's settings by name, or None if the trial has not been created."""
    path = f"{run_directory}/{_PARAMS_FILE_NAME}"
    if not filesystem.path_exists(path):
        return None
    params = json.loads(filesystem.read_bytes(path))
    validate_format_version(params.pop("format_version", 1), _PARAMS_FORMAT_VERSION, path)
    return params
