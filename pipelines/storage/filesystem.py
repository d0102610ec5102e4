"""Files on local disk or S3, named by absolute path or s3:// URI."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import tenacity
from pyarrow import fs

from yolo_core.errors import UserError

RETRY_TIMEOUT_SECONDS = 120
"""How long transient S3 errors are retried."""
PARTIAL_PREFIX = ".partial-"
"""The name prefix of a directory that holds incomplete files."""
MARKER_FILE_NAME = ".yolo-ray"
"""A file that marks a directory as written by yolo-ray. It is empty, except in a storage root."""

_JOB_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"  # Ray-internal; test_ray_compat.py checks it
_TRANSIENT_ERROR_SUBSTRINGS = (
    "NETWORK_CONNECTION",
    "SLOW_DOWN",
    "SERVICE_UNAVAILABLE",
    "INTERNAL_FAILURE",
    "TIMEOUT",
    "status 5",
)
_DISK_FULL_SUBSTRINGS = ("No space left on device", "quota exceeded", "File too large", "database or disk is full")
_S3_THREAD_COUNT = 32


def is_remote(uri: str) -> bool:
    return uri.startswith("s3://")


def resolve_uri(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `uri`, and the path within it."""
    if not is_remote(uri):
        return fs.LocalFileSystem(), uri
    path = uri.removeprefix("s3://")
    bucket_name = path.partition("/")[0]
    return _get_s3_filesystem(bucket_name, os.environ.get("AWS_ENDPOINT_URL")), path


@functools.cache
def _get_s3_filesystem(bucket_name: str, endpoint_url: str | None) -> fs.FileSystem:
    # The region lookup always contacts AWS, so it is skipped for a custom endpoint.
    region = None if endpoint_url else fs.resolve_s3_region(bucket_name)
    return fs.S3FileSystem(endpoint_override=endpoint_url, region=region, allow_delayed_open=True)


def retry_transient_errors[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Retry `function` during an S3 outage. A missing file or denied access raises immediately."""
    return tenacity.retry(
        retry=tenacity.retry_if_exception(_is_transient_error),
        wait=tenacity.wait_random_exponential(0.5, max=5),
        stop=tenacity.stop_after_delay(RETRY_TIMEOUT_SECONDS),
        reraise=True,
    )(function)


def _is_transient_error(error: BaseException) -> bool:
    return any(substring in str(error) for substring in _TRANSIENT_ERROR_SUBSTRINGS)


def is_disk_full_error(error: BaseException) -> bool:
    """Compare the message, because safetensors, SQLite, MLflow and Ray each raise a type of their own."""
    if any(substring in str(error) for substring in _DISK_FULL_SUBSTRINGS):
        return True
    return error.__cause__ is not None and is_disk_full_error(error.__cause__)


@retry_transient_errors
def _get_file_info(uri: str) -> fs.FileInfo:
    filesystem, path = resolve_uri(uri)
    return filesystem.get_file_info(path)


def _get_file_type(uri: str) -> fs.FileType:
    return _get_file_info(uri).type


def get_latest_modification_time(uris: Iterable[str]) -> int:
    """Return nanoseconds since the epoch. A missing file and a directory on S3 count as 0."""
    with ThreadPoolExecutor(_S3_THREAD_COUNT) as pool:
        return max((info.mtime_ns or 0 for info in pool.map(_get_file_info, uris)), default=0)


def path_exists(uri: str) -> bool:
    return bool(_get_file_type(uri) != fs.FileType.NotFound)


def is_file(uri: str) -> bool:
    return bool(_get_file_type(uri) == fs.FileType.File)


@retry_transient_errors
def list_files(directory: str) -> list[str]:
    """Return the sorted names of the files directly in `directory`."""
    filesystem, path = resolve_uri(directory)
    entries = filesystem.get_file_info(fs.FileSelector(path))
    return sorted(entry.base_name for entry in entries if entry.is_file)


@retry_transient_errors
def read_bytes(uri: str) -> bytes:
    filesystem, path = resolve_uri(uri)
    with filesystem.open_input_file(path) as file:
        return bytes(file.read())


@retry_transient_errors
def read_range(uri: str, offset: int, length: int) -> bytes:
    """Read `length` bytes at `offset` from an immutable file."""
    return bytes(_open_cached(uri).read_at(length, offset))


@functools.lru_cache(maxsize=256)
def _open_cached(uri: str) -> pa.NativeFile:
    """Keep the file open, because opening it costs a request on S3."""
    filesystem, path = resolve_uri(uri)
    return filesystem.open_input_file(path)


@retry_transient_errors
def write_bytes(uri: str, data: bytes) -> None:
    """Write atomically: a reader sees either all of `data` or the previous content."""
    _write_without_retry(uri, data)


def _write_without_retry(uri: str, data: bytes) -> None:
    if is_remote(uri):  # an S3 object becomes visible only when its upload completes
        filesystem, path = resolve_uri(uri)
        with filesystem.open_output_stream(path, compression=None) as file:
            file.write(data)
    else:
        with atomic_write_path(uri) as temporary_path:
            Path(temporary_path).write_bytes(data)


@contextlib.contextmanager
def atomic_write_path(uri: str) -> Iterator[str]:
    """Yield a local path to write to. The file replaces `uri` atomically unless the block raises."""
    if is_remote(uri):
        with _create_temporary_file(Path(uri).name, parent_directory=None) as path:
            yield str(path)
            upload_file(str(path), uri)
        return

    destination = Path(uri)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _create_temporary_file(destination.name, destination.parent) as path:
        default_mode = path.stat().st_mode
        yield str(path)
        path.chmod(default_mode)  # safetensors writes its files with mode 0600
        with path.open("rb") as file:
            os.fsync(file.fileno())
        path.replace(destination)


@contextlib.contextmanager
def _create_temporary_file(name: str, parent_directory: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent_directory) as directory:
        path = Path(directory, name)
        path.touch()
        yield path


@retry_transient_errors
def upload_file(local_path: str, uri: str) -> None:
    """Copy a local file to `uri` without loading it into memory."""
    filesystem, path = resolve_uri(uri)
    fs.copy_files(local_path, path, source_filesystem=fs.LocalFileSystem(), destination_filesystem=filesystem)


@retry_transient_errors
def move_file(source_uri: str, destination_uri: str) -> None:
    """Move a file within one disk or bucket. The destination appears atomically."""
    filesystem, source_path = resolve_uri(source_uri)
    _, destination_path = resolve_uri(destination_uri)
    if not is_remote(destination_uri):
        Path(destination_uri).parent.mkdir(parents=True, exist_ok=True)
    filesystem.move(source_path, destination_path)


@retry_transient_errors
def remove_path(uri: str) -> None:
    """Remove a file, or a directory recursively. Do nothing if `uri` does not exist."""
    filesystem, path = resolve_uri(uri)
    with contextlib.suppress(FileNotFoundError):
        if filesystem.get_file_info(path).is_file:
            filesystem.delete_file(path)
        else:
            filesystem.delete_dir(path)


def check_writable(storage_root: str) -> None:
    """Raise UserError, without retrying, if results cannot be stored under `storage_root`."""
    reject_job_working_directory(storage_root, "--storage")
    try:
        _write_without_retry(f"{storage_root}/{MARKER_FILE_NAME}", b"storage\n")
    except OSError as error:
        raise UserError(
            f"--storage: cannot write to {storage_root}: {error}\n{format_access_hint(storage_root)}"
        ) from None


def reject_job_working_directory(path: str, flag: str) -> None:
    """Raise UserError if `path` is in a Ray job's working directory, which Ray deletes when the job ends."""
    if _JOB_WORKING_DIRECTORY in path:
        raise UserError(f"{path} would be deleted when this Ray job ends; point {flag} to persistent storage")


def format_access_hint(uri: str) -> str:
    """Return the sentence that tells the user what to check after an OSError on `uri`."""
    if is_remote(uri):
        return "Check the bucket, AWS_ENDPOINT_URL and the credentials."
    return "Check the path and its permissions."


def is_input_file(uri: str, flag: str) -> bool:
    """Return whether the value of `flag` is a file and not a directory. Raise UserError if it is neither."""
    try:
        file_type = _get_file_type(uri)
    except OSError as error:
        raise UserError(f"{flag}: cannot read {uri}: {error}\n{format_access_hint(uri)}") from None
    if file_type == fs.FileType.NotFound:
        raise UserError(f"{flag}: {uri} does not exist; check the path")
    return bool(file_type == fs.FileType.File)


def read_input_file(uri: str) -> bytes:
    """Read a file that the user named. Raise UserError if it is missing."""
    if not is_file(uri):
        raise UserError(f"no file at {uri}")
    return read_bytes(uri)


def read_input_text(uri: str) -> str:
    """Read a UTF-8 file that the user named, with or without a byte order mark."""
    try:
        return read_input_file(uri).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{uri} is not UTF-8 text; save it with that encoding") from None


def read_input_lines(uri: str) -> list[str]:
    """Return the stripped lines of a text file, without leading and trailing blank lines."""
    return [line.strip() for line in read_input_text(uri).strip().splitlines()]
