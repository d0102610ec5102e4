"""Ending a run cleanly when a disk is full."""

import contextlib
import logging
import os
from collections.abc import Iterator

from pipelines.storage import filesystem
from yolo_core.errors import RunError, UserError

_RESERVE_FILE_NAME = ".reserve"
_RESERVE_BYTES = 2 << 20
_LIBRARY_LOGGER_NAMES = ("mlflow.store.db.utils", "ray.tune.execution.experiment_state")
"""These log a traceback for each failed write."""


@contextlib.contextmanager
def report_full_disk(storage_root: str, run_name: str) -> Iterator[None]:
    """Replace any error that a full disk causes in the block by a one-line `RunError`."""

    def is_about_other_cause(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return error is None or not filesystem.is_disk_full_error(error)

    library_loggers = [logging.getLogger(name) for name in _LIBRARY_LOGGER_NAMES]
    for logger in library_loggers:
        logger.addFilter(is_about_other_cause)
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not filesystem.is_disk_full_error(error):
            raise
        locations = "TMPDIR" if filesystem.is_remote(storage_root) else f"{storage_root} or TMPDIR"
        raise RunError(
            f"no space left on the disk of {locations}; free some, and resume with --name {run_name}"
        ) from None
    finally:
        for logger in library_loggers:
            logger.removeFilter(is_about_other_cause)


@contextlib.contextmanager
def reserve_disk_space(run_directory: str) -> Iterator[None]:
    """Occupy some space until the block exits, so that a database on the same disk can then store the run's status."""
    if filesystem.is_remote(run_directory):
        yield
        return
    path = f"{run_directory}/{_RESERVE_FILE_NAME}"
    filesystem.write_bytes(path, os.urandom(_RESERVE_BYTES))  # a file system may compress zeros
    try:
        yield
    finally:
        filesystem.remove_path(path)
