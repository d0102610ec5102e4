"""List the files of a source dataset, with a token that detects changes without reading any file."""

import contextlib
import hashlib
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pipelines.config.base import DataConfig
from pipelines.data.preparation.archives import is_archive_name, open_archive
from pipelines.data.preparation.source_reader import SourceReader
from pipelines.runtime import console
from pipelines.storage import filesystem
from pipelines.storage.listing import FileEntry, filter_files, get_file_entry, walk_files
from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats import get_dataset_root, get_dataset_suffixes
from yolo_core.datasets.paths import SPLIT_ALIASES, get_parent, is_within
from yolo_core.errors import UserError


class RootListing(NamedTuple):
    """The files under a directory. An archive that has not been opened has one entry: itself."""

    root: str
    entries: list[FileEntry]
    is_archive: bool = False
    archived_directories: frozenset[str] = frozenset()
    """The paths of the directories in an opened archive, which may be empty."""


class SourceListing(NamedTuple):
    source_path: str
    """One value of `--data`: a directory, a label file or an archive."""
    data: RootListing
    images: RootListing | None
    """The listing of `--images`. It has no entries if they are already in `data`."""

    @property
    def entries(self) -> list[FileEntry]:
        return sorted(self.data.entries + (self.images.entries if self.images else []))

    @property
    def has_archive(self) -> bool:
        return self.data.is_archive or bool(self.images and self.images.is_archive)

    def compute_change_token(self) -> str:
        """Return a token that changes when any listed file does."""
        digest = hashlib.sha256()
        for entry in self.entries:
            digest.update(f"{entry.path}\n{entry.size} {entry.change_token}\n".encode())
        return digest.hexdigest()

    def create_file_index(self, reader: SourceReader) -> FileIndex:
        file_sizes = {entry.path: entry.size for entry in self.entries}
        image_root = self.images.root if self.images else None
        return FileIndex(
            self.data.root, file_sizes, reader.read_file, image_root=image_root, path_exists=self._path_exists
        )

    def _path_exists(self, path: str) -> bool:
        is_archived = any(root and path in root.archived_directories for root in (self.data, self.images))
        return is_archived or filesystem.path_exists(path)


def list_source(source_path: str, config: DataConfig, max_files: int | None = None) -> SourceListing:
    """List the root of `source_path` and `config.images`, with at most `max_files` from each."""
    is_file = filesystem.is_input_file(source_path, "--data")
    if is_file and is_archive_name(source_path):
        data = _list_closed_archive(source_path)
    else:
        data = _list_directory(get_dataset_root(source_path, is_file=is_file), config.storage, max_files)
    return SourceListing(source_path, data, _list_images(config, data.root, max_files))


@contextlib.contextmanager
def open_sources(
    listings: Sequence[SourceListing], storage_root: str
) -> Iterator[tuple[list[SourceListing], SourceReader]]:
    """Yield `listings` with each archive replaced by its files, and a reader that is valid within the block."""
    reader = SourceReader()
    root_listings = [root for listing in listings for root in (listing.data, listing.images) if root]
    archives = {root.root: root.entries[0] for root in root_listings if root.is_archive}
    if not archives:
        yield list(listings), reader
        return

    filesystem.check_writable(storage_root)
    staging_directory = f"{storage_root}/{filesystem.PARTIAL_PREFIX}{uuid.uuid4().hex}"
    try:
        contents = {uri: _stage_archive(entry, reader, staging_directory) for uri, entry in archives.items()}
        yield [_replace_archives(listing, contents) for listing in listings], reader
    finally:
        filesystem.remove_path(staging_directory)


def _list_images(config: DataConfig, data_root: str, max_files: int | None) -> RootListing | None:
    if not config.images:
        return None
    if filesystem.is_input_file(config.images, "--images"):
        if not is_archive_name(config.images):
            raise UserError(f"--images: {config.images} is a file; pass the directory or archive of the images")
        return _list_closed_archive(config.images)
    if is_within(config.images, data_root):
        _reject_storage_root(config.images, config.storage)
        return RootListing(config.images, [])
    return _list_directory(config.images, config.storage, max_files)


def _list_directory(directory: str, storage_root: str, max_files: int | None) -> RootListing:
    _reject_storage_root(directory, storage_root)
    entries = walk_files(directory, get_dataset_suffixes(), storage_root, max_files)
    _validate_names(entries)
    return RootListing(directory, entries)


def _list_closed_archive(uri: str) -> RootListing:
    entries = [get_file_entry(uri)]
    _validate_names(entries)
    return RootListing(uri, entries, is_archive=True)


def _stage_archive(archive_entry: FileEntry, reader: SourceReader, staging_directory: str) -> RootListing:
    """Make the dataset files in an archive available to `reader`, and return their listing."""
    uri = archive_entry.path
    console.print_status(f"Reading {uri}")
    with open_archive(uri, archive_entry.size) as archive:
        members = {f"{uri}/{name}": member for name, member in archive.files.items()}
        all_entries = [FileEntry(path, member.size, change_token="") for path, member in members.items()]
        entries = filter_files(all_entries, uri, get_dataset_suffixes())
        _validate_names(entries)
        reader.stage_files(archive, {entry.path: members[entry.path] for entry in entries}, staging_directory)
    directories = frozenset(f"{uri}/{name}" for name in archive.directory_names)
    return RootListing(_find_archive_root(uri, entries), entries, archived_directories=directories)


def _find_archive_root(uri: str, entries: Sequence[FileEntry]) -> str:
    """Skip the directories that only wrap the dataset, so that a name such as `test-run` decides no split."""
    directories = {get_parent(entry.path.removeprefix(f"{uri}/")) for entry in entries}
    root = uri
    for name in filter(None, posixpath.commonpath(directories or {""}).split("/")):
        if name.lower() in SPLIT_ALIASES:
            break
        root += f"/{name}"
    return root


def _replace_archives(listing: SourceListing, contents: dict[str, RootListing]) -> SourceListing:
    data = contents.get(listing.data.root, listing.data)
    images = listing.images and contents.get(listing.images.root, listing.images)
    return SourceListing(data.root if listing.data.is_archive else listing.source_path, data, images)


def _reject_storage_root(directory: str, storage_root: str) -> None:
    if directory == storage_root:
        raise UserError(f"--storage: {storage_root} is the dataset directory, which is never written to")


def _validate_names(entries: Iterable[FileEntry]) -> None:
    for entry in entries:
        try:
            entry.path.encode()
        except UnicodeEncodeError:
            raise UserError(f"the name of {entry.path!a} is not UTF-8; rename it") from None
