"""Recursive file listings on disk or S3, with tokens that detect a change without reading the file."""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipelines.storage import filesystem
from yolo_core.errors import UserError

_IGNORED_NAME_PREFIXES = (".", "__MACOSX", "@eaDir")
_STORAGE_ONLY_NAMES = ("audits", "prepared", "mlflow.db")
# Both patterns match paths relative to a storage root, which may also hold the user's files, such as train/*.jpg.
_RUN_DIRECTORY = re.compile(r"(train|pretrain|tune)/[^/]+")
_STORED_RESULT = re.compile(
    r"mlflow(\.db.*)?"
    r"|(audits|prepared)/[0-9a-f]{16,32}"
    r"|(eval|export)/[^/]+-\d{8}-\d{6}-[0-9a-f]{4}"
    r"|imported/[^/]+-[0-9a-f]{12}"
    r"|anchors/[^/]+-[0-9a-f]{8}\.png"
)


class FileEntry(NamedTuple):
    path: str
    size: int
    change_token: str
    """Changes whenever the file does."""


def walk_files(
    directory: str, suffixes: tuple[str, ...], storage_root: str, max_files: int | None = None
) -> list[FileEntry]:
    """Return up to `max_files` files under `directory` whose lowercase names end in one of `suffixes`, in any order.

    Hidden files, operating system metadata, virtual environments and yolo-ray's own results are skipped.
    Those are recognized by their marker files, and in `storage_root` also without one.
    """
    if not filesystem.is_remote(directory):
        walker = _Walker(_DiskTree(), suffixes, os.path.realpath(storage_root))
        return list(itertools.islice(walker.walk(directory), max_files))

    # A marker may be listed after the files that it hides, so the listing is filtered as a whole.
    entries: list[FileEntry] = []
    for page in _list_pages(directory):
        entries += page
        if max_files and len(selected_entries := filter_files(entries, directory, suffixes, storage_root)) >= max_files:
            return selected_entries[:max_files]
    return filter_files(entries, directory, suffixes, storage_root)


def filter_files(
    entries: Iterable[FileEntry], directory: str, suffixes: tuple[str, ...], storage_root: str | None = None
) -> list[FileEntry]:
    """Apply the rules of `walk_files` to `entries`, a flat listing of every file under `directory`."""
    return list(_Walker(_FlatTree(entries, directory), suffixes, storage_root).walk(directory))


def get_file_entry(uri: str) -> FileEntry:
    if not filesystem.is_remote(uri):
        return _create_disk_entry(uri)
    bucket_name, _, key = uri.removeprefix("s3://").partition("/")
    with _open_s3_client(f"cannot read {uri}", "s3:GetObject") as client:
        header = client.head_object(Bucket=bucket_name, Key=key)
    return FileEntry(uri, header["ContentLength"], header["ETag"])


class _DiskTree:
    def resolve_links(self, directory: str) -> str:
        return os.path.realpath(directory)

    def list_children(self, directory: str) -> tuple[list[str], list[str]]:
        """Return the names of the files and of the subdirectories."""
        try:
            children = list(os.scandir(directory))
        except PermissionError:
            raise UserError(f"cannot list {directory}; give this user permission to read it") from None
        file_names = [child.name for child in children if child.is_file()]
        return file_names, [child.name for child in children if child.is_dir()]

    def get_entry(self, path: str) -> FileEntry:
        return _create_disk_entry(path)


class _FlatTree:
    """The directories that the paths in a bucket or an archive imply."""

    def __init__(self, entries: Iterable[FileEntry], root: str) -> None:
        self._entries: Mapping[str, FileEntry] = {entry.path: entry for entry in entries}
        self._file_names: dict[str, list[str]] = defaultdict(list)
        self._directory_names: dict[str, set[str]] = defaultdict(set)
        for path in self._entries:
            directory, _, name = path.rpartition("/")
            if name:  # a key that ends in a slash stands for an empty directory
                self._file_names[directory].append(name)
        for directory in self._file_names:
            ancestor = directory
            while len(ancestor) > len(root):
                ancestor, _, name = ancestor.rpartition("/")
                self._directory_names[ancestor].add(name)

    def resolve_links(self, directory: str) -> str:
        return directory

    def list_children(self, directory: str) -> tuple[list[str], list[str]]:
        return self._file_names[directory], sorted(self._directory_names[directory])

    def get_entry(self, path: str) -> FileEntry:
        return self._entries[path]


@dataclass(frozen=True)
class _Walker:
    tree: _DiskTree | _FlatTree
    suffixes: tuple[str, ...]
    storage_root: str | None

    def walk(
        self, directory: str, ancestors: frozenset[str] = frozenset(), storage_prefix: str | None = None
    ) -> Iterator[FileEntry]:
        """Follow symbolic links, except to `ancestors`: the real paths of the directories being walked.

        Within a storage root, `storage_prefix` is the path of `directory` relative to it, with a trailing slash.
        """
        real_path = self.tree.resolve_links(directory)
        if real_path in ancestors:
            return
        file_names, directory_names = self.tree.list_children(directory)
        if real_path == self.storage_root or self._is_storage_root(directory, file_names, directory_names):
            storage_prefix = ""
        elif ancestors and _is_generated_directory(file_names, storage_prefix):
            return

        def is_skipped(name: str) -> bool:
            is_stored_result = storage_prefix is not None and _STORED_RESULT.fullmatch(storage_prefix + name)
            return name.startswith(_IGNORED_NAME_PREFIXES) or bool(is_stored_result)

        parent = directory if directory != "/" else ""
        for name in file_names:
            if name.lower().endswith(self.suffixes) and not is_skipped(name):
                yield self.tree.get_entry(f"{parent}/{name}")
        for name in directory_names:
            if not is_skipped(name):
                child_prefix = None if storage_prefix is None else f"{storage_prefix}{name}/"
                yield from self.walk(f"{parent}/{name}", ancestors | {real_path}, child_prefix)

    def _is_storage_root(self, directory: str, file_names: list[str], directory_names: list[str]) -> bool:
        """The marker of an output directory is empty. So is that of a storage root that release 0.1.0 wrote."""
        if filesystem.MARKER_FILE_NAME not in file_names:
            return False
        marker = self.tree.get_entry(f"{directory}/{filesystem.MARKER_FILE_NAME}")
        return marker.size > 0 or any(name in _STORAGE_ONLY_NAMES for name in file_names + directory_names)


def _is_generated_directory(file_names: list[str], storage_prefix: str | None) -> bool:
    """Whether a directory with `file_names` is a command's output, a virtual environment or a run."""
    if filesystem.MARKER_FILE_NAME in file_names or "pyvenv.cfg" in file_names:
        return True
    return bool(storage_prefix and _RUN_DIRECTORY.fullmatch(storage_prefix[:-1]) and "run.json" in file_names)


def _create_disk_entry(path: str) -> FileEntry:
    status = os.stat(path)  # noqa: PTH116 (pathlib is too slow for millions of files)
    # ctime changes even if mtime is restored after an edit.
    return FileEntry(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")


def _list_pages(directory: str) -> Iterator[list[FileEntry]]:
    bucket_name, _, prefix = f"{directory}/".removeprefix("s3://").partition("/")
    with _open_s3_client(f"cannot list {directory}", "s3:ListBucket") as client:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket_name, Prefix=prefix):
            items = page.get("Contents", ())
            yield [FileEntry(f"s3://{bucket_name}/{item['Key']}", item["Size"], item["ETag"]) for item in items]


@contextlib.contextmanager
def _open_s3_client(failure_message: str, permission: str) -> Iterator[Any]:
    """Use boto3, because pyarrow gives no ETag and rounds times to seconds."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield boto3.client("s3")
    except (BotoCoreError, ClientError) as error:
        raise UserError(f"{failure_message}: {error}\nCheck that the credentials allow {permission}.") from None
