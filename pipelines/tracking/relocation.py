"""Updates the absolute artifact paths in an SQLite database after its storage was moved, renamed or copied.

Every command does this when it connects. `make ui` runs `python -m pipelines.tracking.relocation STORAGE`.
"""

import contextlib
import os
import re
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from pipelines.tracking.locations import ARTIFACT_DIRECTORY_NAME, DATABASE_FILE_NAME, format_artifact_location

_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_DEFAULT_EXPERIMENT_ROOT = "mlruns/0"  # MLflow puts its "Default" experiment there, in the working directory
_LOCAL_LOCATION = re.compile(
    rf"(?:file://)?(?P<root>/(?:.*/)?(?:{ARTIFACT_DIRECTORY_NAME}|{_DEFAULT_EXPERIMENT_ROOT}))"
    r"(?:/(?P<relative_path>(?:models/m-)?[0-9a-f]{32}/artifacts))?"
)
"""The location of an experiment, which is a root, or of a run or a logged model in it."""
_BUSY_TIMEOUT_SECONDS = 60


def relocate_artifacts(database_path: Path, storage_directory: Path) -> None:
    """Point the database to the artifacts that are now beside it or in `storage_directory`."""
    current_roots = [
        database_path.with_name(ARTIFACT_DIRECTORY_NAME),
        storage_directory / ARTIFACT_DIRECTORY_NAME,
        Path(_DEFAULT_EXPERIMENT_ROOT).absolute(),
    ]
    is_in_storage = database_path.parent == storage_directory
    with contextlib.closing(sqlite3.connect(database_path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection, connection:
        new_locations: dict[str, str] = {}
        for old_root, relative_paths in _read_locations(connection).items():
            new_root = _find_moved_root(relative_paths.values(), current_roots)
            if not new_root and is_in_storage and not _has_artifacts(old_root, relative_paths.values()):
                new_root = current_roots[0]  # nothing is stored yet, but the next run must not recreate `old_root`
            if new_root:
                new_locations |= _map_locations(relative_paths, old_root, new_root)
        if new_locations:
            _write_locations(connection, new_locations)


def find_moved_artifacts(location: str, database_path: Path) -> str:
    """Return where the artifacts of `location` are now, without writing to the database, which may be read-only."""
    match = _LOCAL_LOCATION.fullmatch(location)
    root = database_path.with_name(ARTIFACT_DIRECTORY_NAME)
    if match and _has_artifacts(root, [match["relative_path"]]):
        return format_artifact_location(root / match["relative_path"])
    return location


def _read_locations(connection: sqlite3.Connection) -> dict[Path, dict[str, str]]:
    """Return, for each local root, its stored locations and their relative paths. An experiment's path is empty."""
    query = " UNION ".join(f"SELECT {column} FROM {table}" for table, column in _LOCATION_COLUMNS)
    locations_by_root: dict[Path, dict[str, str]] = defaultdict(dict)
    for (location,) in connection.execute(query):
        if match := _LOCAL_LOCATION.fullmatch(location or ""):
            locations_by_root[Path(unquote(match["root"]))][location] = match["relative_path"] or ""
    return locations_by_root


def _find_moved_root(relative_paths: Iterable[str], current_roots: Sequence[Path]) -> Path | None:
    """The paths contain random ids, so a root that has one of them is the original or a copy of it."""
    return next((root for root in current_roots if _has_artifacts(root, relative_paths)), None)


def _has_artifacts(root: Path, relative_paths: Iterable[str]) -> bool:
    # Before Python 3.14, Path.exists raises if the old path is in another user's home.
    return any(path and os.path.exists(root / path) for path in relative_paths)  # noqa: PTH110


def _map_locations(relative_paths: dict[str, str], old_root: Path, new_root: Path) -> dict[str, str]:
    """Return the new value of each location that changes. Artifacts that only `old_root` has stay there."""
    new_locations = {}
    for location, relative_path in relative_paths.items():
        new_location = format_artifact_location(new_root / relative_path)
        if new_location == location:
            continue
        if _has_artifacts(new_root, [relative_path]) or not _has_artifacts(old_root, [relative_path]):
            new_locations[location] = new_location
    return new_locations


def _write_locations(connection: sqlite3.Connection, new_locations: dict[str, str]) -> None:
    connection.create_function("relocate", 1, new_locations.get)
    for table, column in _LOCATION_COLUMNS:
        connection.execute(f"UPDATE {table} SET {column} = relocate({column}) WHERE relocate({column}) IS NOT NULL")


def _main(storage_directory: Path) -> None:
    database_path = storage_directory / DATABASE_FILE_NAME
    if os.access(database_path, os.W_OK):
        relocate_artifacts(database_path, storage_directory)


if __name__ == "__main__":
    _main(Path(sys.argv[1]).absolute())
