"""List, check and read the files in a zip or tar archive. Their names never become paths on any file system."""

import contextlib
import functools
import io
import lzma
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from pipelines.storage import filesystem
from yolo_core.datasets.paths import get_parent, is_within
from yolo_core.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_COMPRESSION_RATIO = 100
MIN_SIZE_LIMIT_BYTES = 256 * 2**20
"""An archive may expand to this size at any compression ratio."""

_ENTRY_OVERHEAD_BYTES = 512  # counted for each name, so that the size limit also bounds the number of empty files
_MAX_LINK_BYTES = 4096
_READ_BUFFER_BYTES = 2**20  # each read from S3 is a request
_ABSOLUTE_OR_PARENT_PATH = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|$)")
# zipfile raises RuntimeError for an encrypted file or an unsupported compression method.
_READ_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError),
)


class ArchiveMember(NamedTuple):
    name: str
    size: int
    offset: int
    """The position in the archive. A compressed tar can be read quickly only in this order."""
    read: Callable[[], bytes]
    link_target: str | None = None
    """For a link, the name of its target, relative to the root of the archive."""
    is_directory: bool = False


def is_archive_name(path: str) -> bool:
    return path.lower().endswith(ARCHIVE_SUFFIXES)


class Archive:
    """An open archive whose size and paths have been checked."""

    def __init__(self, uri: str, archive_size: int, members: Iterator[ArchiveMember]) -> None:
        self.uri = uri
        self.files: dict[str, ArchiveMember] = {}
        """The files by normalized name. A link has the member that it points to."""
        self.directory_names: set[str] = set()
        self._size_limit = max(MAX_COMPRESSION_RATIO * archive_size, MIN_SIZE_LIMIT_BYTES)
        self._expanded_size = 0
        links = []
        for member in members:
            name = self._normalize_name(member.name)
            self._count_size(member.size)
            if member.is_directory:
                self.directory_names.add(name)
            elif member.link_target is None:
                self.files[name] = member
            else:
                links.append((name, self._normalize_link_target(name, member.link_target)))
        self._resolve_links(links)

    def read_file(self, member: ArchiveMember) -> bytes:
        with _translate_read_errors(self.uri):
            return member.read()

    def _normalize_name(self, name: str) -> str:
        name = name.replace("\\", "/")
        if _ABSOLUTE_OR_PARENT_PATH.search(name):
            raise UserError(f"{self.uri} contains {name!r}, a path outside the archive; pack it with relative paths")
        return posixpath.normpath(name)

    def _normalize_link_target(self, name: str, target: str) -> str:
        target = posixpath.normpath(target)
        if _ABSOLUTE_OR_PARENT_PATH.search(target):
            raise UserError(f"{self.uri} contains {name!r}, a link outside the archive; pack its target instead")
        return target

    def _count_size(self, size: int) -> None:
        self._expanded_size += size + _ENTRY_OVERHEAD_BYTES
        if self._expanded_size > self._size_limit:
            raise UserError(
                f"{self.uri} expands to over {self._size_limit // 2**20:,} MiB, more than {MAX_COMPRESSION_RATIO} "
                "times its size; if you trust it, extract it and pass the directory"
            )

    def _resolve_links(self, links: list[tuple[str, str]]) -> None:
        """Add the files that each name and target in `links` leads to. A link without a target adds none."""
        while links:
            unresolved_links = [(name, target) for name, target in links if not self._add_link(name, target)]
            if len(unresolved_links) == len(links):
                return
            links = unresolved_links  # their targets may be links that have now been added

    def _add_link(self, name: str, target: str) -> bool:
        if target in self.files:
            linked_files = {name: self.files[target]}
        elif is_within(name, target):  # a cycle
            return True
        else:
            linked_files = {
                name + path.removeprefix(target): member
                for path, member in self.files.items()
                if is_within(path, target)
            }
        for member in linked_files.values():
            self._count_size(member.size)
        self.files |= linked_files
        return bool(linked_files)


@contextlib.contextmanager
def open_archive(uri: str, archive_size: int) -> Iterator[Archive]:
    """Raise UserError if the archive is damaged, expands too far, or has a path that leads outside it."""
    with contextlib.ExitStack() as stack:
        with _translate_read_errors(uri):
            file_system, path = filesystem.resolve_uri(uri)
            file = stack.enter_context(io.BufferedReader(file_system.open_input_file(path), _READ_BUFFER_BYTES))
            list_members = _list_zip_members if uri.lower().endswith(".zip") else _list_tar_members
            archive = Archive(uri, archive_size, list_members(file, stack))
        yield archive


def _list_zip_members(file: BinaryIO, stack: contextlib.ExitStack) -> Iterator[ArchiveMember]:
    # macOS and Info-ZIP write UTF-8 names without the flag that declares them.
    zip_file = stack.enter_context(zipfile.ZipFile(file, metadata_encoding="utf-8"))

    def read_member(info: zipfile.ZipInfo, max_size: int) -> bytes:
        with zip_file.open(info) as member_file:
            return member_file.read(max_size)  # an unbounded read would expand a member that understates its size

    for info in zip_file.infolist():
        link_target = None
        if stat.S_ISLNK(info.external_attr >> 16):
            link_target = posixpath.join(get_parent(info.filename), read_member(info, _MAX_LINK_BYTES).decode())
        read = functools.partial(read_member, info, info.file_size)
        is_directory = info.filename.endswith(("/", "\\"))
        yield ArchiveMember(info.filename, info.file_size, info.header_offset, read, link_target, is_directory)


def _list_tar_members(file: BinaryIO, stack: contextlib.ExitStack) -> Iterator[ArchiveMember]:
    tar_file = stack.enter_context(tarfile.TarFile.open(fileobj=file))

    def read_member(info: tarfile.TarInfo) -> bytes:
        member_file = tar_file.extractfile(info)
        return member_file.read() if member_file else b""

    for info in tar_file:
        member = ArchiveMember(info.name, info.size, info.offset, functools.partial(read_member, info))
        if info.isfile() or info.isdir():
            yield member._replace(is_directory=info.isdir())
        elif info.islnk():
            yield member._replace(link_target=info.linkname)
        elif info.issym():
            yield member._replace(link_target=posixpath.join(get_parent(info.name), info.linkname))

    # tarfile also stops without an error at a header that is truncated or corrupt.
    tar_file.fileobj.seek(tar_file.offset)
    if tar_file.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is truncated or corrupt")


@contextlib.contextmanager
def _translate_read_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _READ_ERRORS as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise UserError(
            f"cannot read the archive {uri}: {reason}\nDownload it again, or extract it and pass the directory."
        ) from None
