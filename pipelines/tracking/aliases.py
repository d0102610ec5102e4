"""An alias of a registered model, with its history and a record of each decision.

The model's tag `holders.ALIAS` is the history: a JSON list of the versions that had the alias, oldest first.
A decision is stored on the version that it concerns, in the tag `promotion.ALIAS.TIME` or `rollback.ALIAS.TIME`.
"""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import mlflow

from pipelines.runtime import console
from pipelines.tracking.model_lock import hold_model_lock
from pipelines.tracking.registry import format_version_uri
from yolo_core.errors import RunError

_MAX_HISTORY_LENGTH = 200  # MLflow limits the length of a tag


@dataclass(frozen=True)
class ModelAlias:
    client: mlflow.MlflowClient
    model_name: str
    name: str

    def get_version_uri(self, version: str) -> str:
        return format_version_uri(self.model_name, version)

    def get_current_version(self) -> str | None:
        version = self.client.get_registered_model(self.model_name).aliases.get(self.name)
        return None if version is None else str(version)

    def get_restorable_history(self, current_version: str) -> list[str]:
        """Return the history up to the version that a rollback would restore, or an empty list if there is none."""
        history, deleted_versions = self._trim_history(current_version)
        for version in deleted_versions:
            console.print_status(f"skipping version {version}, which has been deleted")
        return history

    def promote_version(self, version: str, expected_current_version: str | None) -> None:
        """Move the alias to `version`."""
        with hold_model_lock(self.client, self.model_name, self.name):
            if self.get_current_version() != expected_current_version:
                raise self._build_conflict_error()
            history = self._get_previous_versions(expected_current_version)
            if expected_current_version:
                history.append(expected_current_version)
            # In this order, a rollback is still correct after a crash between any two writes.
            self._write_history(history)
            self.client.set_registered_model_alias(self.model_name, self.name, version)
            self._write_history([*history, version])

    def restore_version(self, history: list[str], expected_current_version: str) -> None:
        """Move the alias to the last version of `history`, which is the result of `get_restorable_history`."""
        with hold_model_lock(self.client, self.model_name, self.name):
            current_history, _ = self._trim_history(expected_current_version)
            if self.get_current_version() != expected_current_version or current_history != history:
                raise self._build_conflict_error()
            self._write_history(history)
            self.client.set_registered_model_alias(self.model_name, self.name, history[-1])

    def record_decision(self, version: str, kind: Literal["promotion", "rollback"], decision_json: str) -> None:
        tag_key = f"{kind}.{self.name}.{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
        self.client.set_model_version_tag(self.model_name, version, tag_key, decision_json)

    @property
    def _history_tag_key(self) -> str:
        return f"holders.{self.name}"

    def _get_previous_versions(self, current_version: str | None) -> list[str]:
        """If the alias was moved outside yolo-ray, the last promoted version is a previous version too."""
        tags = self.client.get_registered_model(self.model_name).tags
        history: list[str] = json.loads(tags.get(self._history_tag_key, "[]"))
        return history[:-1] if history[-1:] == [current_version] else history

    def _trim_history(self, current_version: str) -> tuple[list[str], list[str]]:
        """Return the history up to its last restorable version, and the deleted versions that follow that one."""
        history = self._get_previous_versions(current_version)
        deleted_versions = []
        while history:
            if not self._has_version(history[-1]):
                deleted_versions.append(history[-1])
            elif history[-1] != current_version:
                break
            history.pop()
        return history, deleted_versions

    def _write_history(self, history: list[str]) -> None:
        history_json = json.dumps(history[-_MAX_HISTORY_LENGTH:])
        self.client.set_registered_model_tag(self.model_name, self._history_tag_key, history_json)

    def _build_conflict_error(self) -> RunError:
        return RunError(f"@{self.name} was moved concurrently, so this command did not change it; run it again")

    def _has_version(self, version: str) -> bool:
        try:
            self.client.get_model_version(self.model_name, version)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return True
