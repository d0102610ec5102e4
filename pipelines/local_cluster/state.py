"""The record of a running local cluster, which later commands read to find its servers."""

import json
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pipelines.local_cluster.processes import ProcessId
from pipelines.storage import filesystem
from yolo_core.errors import validate_format_version

FORMAT_VERSION = 1


class ClusterState(BaseModel):
    """The content of state.json."""

    model_config = ConfigDict(extra="forbid")

    format_version: int = FORMAT_VERSION
    variables: dict[str, str]
    """The environment variables of the cluster's clients."""
    scratch: str
    """Ray's temporary directory. Its socket paths could exceed the length limit inside the checkout."""
    started: dict[str, list[ProcessId]] = {}
    """By server name: its process, then its descendants, which could not be found once it has died."""
    ready: bool = False
    """Whether all servers have passed their health checks and the bucket is restored."""

    @property
    def jobs_api_address(self) -> str:
        return self.variables["RAY_API_SERVER_ADDRESS"]

    def is_running(self, server_name: str) -> bool:
        return self.ready and self.started[server_name][0].find_process() is not None


def read_state(path: Path) -> ClusterState | None:
    """Return None if `path` does not exist."""
    if not path.exists():
        return None
    fields = json.loads(path.read_bytes())
    validate_format_version(fields.get("format_version", 1), FORMAT_VERSION, str(path))
    return ClusterState.model_validate(fields)


def write_state(path: Path, state: ClusterState) -> None:
    filesystem.write_bytes(str(path), state.model_dump_json().encode())
