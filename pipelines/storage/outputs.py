"""The output directory of a command: its default name, and the replacement of an earlier result by a complete one."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyarrow import fs

from pipelines.storage import filesystem
from yolo_core.errors import RunError, UserError

_S3_THREAD_COUNT = 32  # S3 has no rename, so each object is copied


def make_timestamped_name(prefix: str) -> str:
    """Return PREFIX-DATE-TIME-RANDOM, which is unique and sorts by creation time."""
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def make_output_directory_name(storage_root: str, command: str, arch: str) -> str:
    """Return the URI of a new output directory for `command`, without creating it."""
    return f"{storage_root}/{command}/{make_timestamped_name(arch)}"


def write_output_marker(directory: str) -> None:
    """Mark `directory` as generated, so that later commands do not list its images and may overwrite it."""
    filesystem.write_bytes(f"{directory}/{filesystem.MARKER_FILE_NAME}", b"")


@contextlib.contextmanager
def stage_outputs(directory: str, names: Sequence[str], inputs: Sequence[str], *, overwrite: bool) -> Iterator[str]:
    """Yield a directory to write some of `names` in. If the block succeeds, they replace all `names` in `directory`.

    If it raises, `directory` keeps its content. The last of `names` is removed first and appears last.
    """
    existing_paths = _validate_output_directory(directory, names, inputs, overwrite=overwrite)
    if filesystem.is_remote(directory) and not existing_paths:  # nothing to lose, so no object needs to be copied
        with _remove_on_error([f"{directory}/{name}" for name in names]):
            yield directory
        return

    staging_directory = f"{directory}/{filesystem.PARTIAL_PREFIX}{secrets.token_hex(4)}"
    with _remove_on_error([staging_directory]):
        write_output_marker(staging_directory)  # also creates the directory
        yield staging_directory
        _replace_outputs(directory, staging_directory, names)
    filesystem.remove_path(staging_directory)


@contextlib.contextmanager
def _remove_on_error(paths: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # the original error is the one to report
            for path in paths:
                filesystem.remove_path(path)
        raise


def _replace_outputs(directory: str, staging_directory: str, names: Sequence[str]) -> None:
    """Move the old result to a backup and the new one in, so that they never mix. An error reverts the moves."""
    backup_directory = f"{staging_directory}-previous"
    moves = [(f"{directory}/{name}", f"{backup_directory}/{name}") for name in reversed(names)]
    moves += [(f"{staging_directory}/{name}", f"{directory}/{name}") for name in names]
    started_moves = []
    try:
        for source, destination in moves:
            started_moves.append((source, destination))
            _move_path(source, destination)
    except BaseException:
        try:
            for source, destination in reversed(started_moves):
                _move_path(destination, source)
        except OSError as error:
            raise RunError(f"cannot update {directory}: {error}\nThe earlier result is in {backup_directory}") from None
        filesystem.remove_path(backup_directory)
        raise
    filesystem.remove_path(backup_directory)


def _move_path(source: str, destination: str) -> None:
    """Move a file or a directory. Do nothing if `source` does not exist."""
    if not filesystem.path_exists(source):
        return
    if not filesystem.is_remote(source) or filesystem.is_file(source):
        filesystem.move_file(source, destination)
        return
    with ThreadPoolExecutor(_S3_THREAD_COUNT) as pool:
        keys = _list_relative_keys(source)
        list(pool.map(lambda key: filesystem.move_file(source + key, destination + key), keys))  # raises any error
    filesystem.remove_path(source)  # pyarrow leaves an empty object for each directory


@filesystem.retry_transient_errors
def _list_relative_keys(directory: str) -> list[str]:
    """Return the path of each object under `directory`, hidden ones included, relative to it with a leading slash."""
    bucket_filesystem, path = filesystem.resolve_uri(directory)
    entries = bucket_filesystem.get_file_info(fs.FileSelector(path, recursive=True))
    return [entry.path.removeprefix(path) for entry in entries if entry.is_file]


def _validate_output_directory(
    directory: str, names: Sequence[str], inputs: Sequence[str], *, overwrite: bool
) -> list[str]:
    """Raise UserError unless `names` can be written in `directory` without replacing one of `inputs`.

    Returns the paths of those `names` that already exist, which requires `overwrite`.
    """
    filesystem.reject_job_working_directory(directory, "--out")
    try:
        if filesystem.is_file(directory):
            raise UserError(f"--out: {directory} is a file; give a directory")
        output_paths = [f"{directory}/{name}" for name in names]
        existing_paths = list(filter(filesystem.path_exists, output_paths))
        if existing_paths:
            _reject_replaced_inputs(existing_paths, inputs)
            _reject_unmarked_directories(existing_paths)
            if not overwrite:
                raise UserError(f"--out: {existing_paths[0]} already exists; choose another --out, or add --overwrite")
        probe_path = f"{directory}/.writable"
        filesystem.write_bytes(probe_path, b"")
        filesystem.remove_path(probe_path)
    except OSError as error:
        hint = filesystem.format_access_hint(directory)
        raise UserError(f"--out: cannot write to {directory}: {error}\n{hint}") from None
    return existing_paths


def _reject_replaced_inputs(replaced_paths: Sequence[str], inputs: Sequence[str]) -> None:
    replaced_prefixes = tuple(f"{_resolve_links(path)}/" for path in replaced_paths)
    for path in inputs:
        if f"{_resolve_links(path)}/".startswith(replaced_prefixes):
            raise UserError(f"--out: the results would replace {path}, which is an input; choose another directory")


def _reject_unmarked_directories(replaced_paths: Sequence[str]) -> None:
    for path in replaced_paths:
        if not filesystem.is_file(path) and not filesystem.path_exists(f"{path}/{filesystem.MARKER_FILE_NAME}"):
            raise UserError(f"--out: {path} is a directory that yolo-ray did not create; choose another --out")


def _resolve_links(uri: str) -> str:
    return uri if filesystem.is_remote(uri) else str(Path(uri).resolve())
