"""The prepared dataset of a run of format version 1, whose source the current readers may prepare differently.

Another fingerprint then does not show that the source has changed, and such a run recorded nothing else about it.
"""

import contextlib
import json
import posixpath
from collections.abc import Callable
from typing import Any

from pipelines.config.base import DataConfig
from pipelines.data.dataset import PreparedDataset
from pipelines.data.preparation.cache import open_if_prepared, open_stored_dataset
from pipelines.data.preparation.sources import list_source
from pipelines.runtime import console
from pipelines.storage import filesystem
from pipelines.training.state import (
    BEST_CHECKPOINT_PATH,
    LAST_CHECKPOINT_PATH,
    MANIFEST_PATH,
    is_same_location,
    read_manifest,
)
from yolo_core.errors import UserError
from yolo_core.spec import read_header

_PREPARATION_SETTINGS = ("max_side", "train_on", "validate_on", "val_share")
_COMPARED_COLUMNS = ["split", "name", "width", "height", "length", "boxes", "labels", "crowd", "difficult"]

type _Row = dict[str, Any]


def select_dataset(
    config: DataConfig, run_directory: str, prepare: Callable[[DataConfig], PreparedDataset]
) -> PreparedDataset:
    """Return the original dataset of a version 1 run, and `prepare(config)` for any other run.

    Raises `UserError` if the source of the original dataset has changed.
    """
    original = open_original_dataset(config, run_directory)
    if not original:
        return prepare(config)
    if not _is_source_unmodified(config, run_directory, original):
        current = prepare(config)
        old_fingerprint, new_fingerprint = original.manifest.fingerprint, current.manifest.fingerprint
        if new_fingerprint != old_fingerprint and not _lacks_only_duplicates(current, original, config.max_side):
            raise UserError(
                f"{run_directory} contains a different run:\n"
                f"  the dataset was {old_fingerprint} and is now {new_fingerprint}\n"
                f"Resume it with --data {original.directory}, or choose another --name."
            )
    console.print_status(f"using the dataset that the run began with: {original.directory}")
    return original


def open_original_dataset(config: DataConfig, run_directory: str) -> PreparedDataset | None:
    """Return None unless the run has version 1, its prepared dataset exists, and `config.data` is a source."""
    manifest = read_manifest(run_directory)
    if not manifest or manifest.format_version > 1 or open_if_prepared(config):
        return None
    return open_stored_dataset(config.storage, manifest.dataset_fingerprint)


def _is_source_unmodified(config: DataConfig, run_directory: str, original: PreparedDataset) -> bool:
    """Whether the data settings are the same, all images still exist, and no file is newer than the run."""
    if (stored_config := _read_stored_config(run_directory)) and not _has_same_data_settings(config, stored_config):
        return False
    file_sizes = {entry.path: entry.size for source in config.data for entry in list_source(source, config).entries}
    if not _contains_all_images(file_sizes, original, config.max_side):
        return False
    start_time = filesystem.get_latest_modification_time([f"{run_directory}/{MANIFEST_PATH}"])
    directories = {posixpath.dirname(path) for path in file_sizes}  # deleting a file modifies its directory
    return filesystem.get_latest_modification_time([*file_sizes, *directories]) <= start_time


def _read_stored_config(run_directory: str) -> dict[str, Any] | None:
    """Return the config in a checkpoint of the run, or of a sweep's first trial."""
    for directory in (run_directory, f"{run_directory}/trials/0"):
        for path in (f"{directory}/{LAST_CHECKPOINT_PATH}", f"{directory}/{BEST_CHECKPOINT_PATH}"):
            with contextlib.suppress(FileNotFoundError, UserError):
                return dict(json.loads(read_header(filesystem.read_bytes(path), path)["progress"])["config"])
    return None


def _has_same_data_settings(config: DataConfig, stored_config: dict[str, Any]) -> bool:
    old_paths, new_paths = [*stored_config["data"], stored_config["images"]], [*config.data, config.images]
    return (
        all(stored_config[name] == getattr(config, name) for name in _PREPARATION_SETTINGS)
        and len(old_paths) == len(new_paths)
        and all(is_same_location(old, new, config.storage) for old, new in zip(old_paths, new_paths, strict=True))
    )


def _contains_all_images(file_sizes: dict[str, int], dataset: PreparedDataset, max_side: int) -> bool:
    files = {(posixpath.basename(path), size) for path, file_size in file_sizes.items() for size in (file_size, None)}
    rows = _read_rows(dataset)
    return all((posixpath.basename(row["name"]), _get_source_size(row, max_side)) in files for row in rows)


def _lacks_only_duplicates(current: PreparedDataset, original: PreparedDataset, max_side: int) -> bool:
    """Whether `current` is `original` without some copies of its images. Unlike file times, this survives a copy."""
    row_lists = _read_rows(current), _read_rows(original)
    current_rows, original_rows = ({json.dumps(row) for row in rows} for rows in row_lists)
    current_images, original_images = (
        {(row["width"], row["height"], _get_source_size(row, max_side)) for row in rows} for rows in row_lists
    )
    has_same_classes = current.manifest.classes == original.manifest.classes
    return has_same_classes and current_rows < original_rows and current_images == original_images


def _get_source_size(row: _Row, max_side: int) -> int | None:
    """Return the size of the image's source file, or None if the dataset may contain a downscaled copy instead."""
    return row["length"] if max(row["width"], row["height"]) <= max_side else None


def _read_rows(dataset: PreparedDataset) -> list[_Row]:
    indexes = (dataset.load_split(name).index for name in dataset.manifest.splits)
    return [row for index in indexes for row in index.select(_COMPARED_COLUMNS).to_pylist()]
