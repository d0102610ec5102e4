"""Read source files by path, including those in archives, whose paths are ARCHIVE/NAME.

A compressed tar has no random access, and Ray's workers may not reach the archive. Its files are therefore first
copied to a few large staging files in storage.
"""

import shutil
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from pipelines.data.dataset import ByteRange
from pipelines.data.preparation.archives import Archive, ArchiveMember
from pipelines.storage import filesystem
from yolo_core.errors import UserError

STAGING_FILE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class SourceReader:
    staged_ranges: dict[str, ByteRange] = field(default_factory=dict)
    """The staged copy of each file that is in an archive."""

    def read_file(self, path: str) -> bytes:
        byte_range = self.staged_ranges.get(path)
        return _read_staged_range(byte_range) if byte_range else filesystem.read_bytes(path)

    def is_remote(self, path: str) -> bool:
        byte_range = self.staged_ranges.get(path)
        return filesystem.is_remote(byte_range.pack_uri if byte_range else path)

    def select_files(self, paths: Iterable[str | None]) -> Self:
        """Return a reader for only `paths`, which is small enough to send to a worker."""
        return type(self)({path: self.staged_ranges[path] for path in paths if path and path in self.staged_ranges})

    def stage_files(self, archive: Archive, members: Mapping[str, ArchiveMember], staging_directory: str) -> None:
        """Copy `members`, which are keyed by path, from `archive` to `staging_directory`."""
        unique_members = {member.offset: member for member in members.values()}  # links share their target's copy
        _check_free_space(archive.uri, sum(member.size for member in unique_members.values()), staging_directory)
        range_by_offset = {}
        for group in _group_by_size(unique_members[offset] for offset in sorted(unique_members)):
            staging_uri = f"{staging_directory}/{uuid.uuid4().hex}"
            contents = []
            staged_size = 0
            for member in group:
                contents.append(archive.read_file(member))
                range_by_offset[member.offset] = ByteRange(staging_uri, staged_size, len(contents[-1]))
                staged_size += len(contents[-1])
            filesystem.write_bytes(staging_uri, b"".join(contents))
        self.staged_ranges.update({path: range_by_offset[member.offset] for path, member in members.items()})


def _group_by_size(members: Iterable[ArchiveMember]) -> list[list[ArchiveMember]]:
    groups: list[list[ArchiveMember]] = []
    group_size = STAGING_FILE_BYTES
    for member in members:
        if group_size >= STAGING_FILE_BYTES:
            groups.append([])
            group_size = 0
        groups[-1].append(member)
        group_size += member.size
    return groups


def _check_free_space(archive_uri: str, size: int, staging_directory: str) -> None:
    if filesystem.is_remote(staging_directory):
        return
    storage_root = staging_directory.rpartition("/")[0]
    free_size = shutil.disk_usage(storage_root).free
    if size > free_size:
        raise UserError(
            f"--storage: {archive_uri} expands to {size // 2**20:,} MiB, but {storage_root} has only "
            f"{free_size // 2**20:,} MiB free; free some space, or choose another --storage"
        )


@filesystem.retry_transient_errors
def _read_staged_range(byte_range: ByteRange) -> bytes:
    """`ByteRange.read` keeps its file open, which would keep a deleted staging file on disk."""
    if not byte_range.length:
        return b""
    file_system, path = filesystem.resolve_uri(byte_range.pack_uri)
    with file_system.open_input_file(path) as file:
        return bytes(file.read_at(byte_range.length, byte_range.offset))
