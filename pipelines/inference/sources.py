"""Expansion of the sources of `predict` (files, directories and globs) into file paths."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from fsspec.utils import glob_translate

from pipelines.inference import tables
from pipelines.storage import filesystem, listing
from yolo_core.errors import UserError
from yolo_core.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

VIDEO_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".h264", ".h265", ".hevc", ".m2t", ".m2ts", ".m2v", ".m4v"),
    *(".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
)
_INPUT_IMAGE_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES  # the latter are reported as failures
_WILDCARD = re.compile(r"[*?\[]")


class SourceFiles(NamedTuple):
    paths: list[str]
    """Images, or one video."""
    skipped_paths: list[str]
    """The other files in the directories and globs."""


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def list_source_files(sources: Sequence[str], output_directory: str, storage_root: str) -> SourceFiles:
    """Return the files in the order of `sources`, without duplicates and without the files that yolo-ray wrote."""
    expanded_sources = [_expand_source(source, storage_root) for source in sources]
    paths = dict.fromkeys(path for files in expanded_sources for path in files.paths)
    video_path = next(filter(is_video, paths), None)
    if video_path and len(paths) > 1:
        raise UserError(f"{video_path} is a video; pass it as the only source, with its own --out")

    skipped_paths = {path for files in expanded_sources for path in files.skipped_paths if path not in paths}
    skipped_paths -= {f"{output_directory}/{name}" for name in tables.OUTPUT_NAMES}
    printable_paths = [os.fsencode(path).decode(errors="backslashreplace") for path in skipped_paths]
    return SourceFiles(list(paths), sorted(printable_paths))


def _expand_source(source: str, storage_root: str) -> SourceFiles:
    try:
        if filesystem.is_file(source):
            return SourceFiles([source], [])
        directory, pattern = (source, "**") if filesystem.path_exists(source) else _split_glob(source)
        paths = _find_files(directory, pattern, storage_root)
        # str.encode raises UnicodeError for a name that Parquet cannot store.
        image_paths = sorted(filter(_is_image, paths), key=str.encode)
    except UnicodeError as error:
        raise UserError(f"a file name in {source} is not UTF-8; rename it: {error.args[1]!a}") from None
    except (OSError, ValueError, re.error) as error:
        raise UserError(f"cannot list {source}: {error}\nCheck the path and its permissions.") from None
    if not image_paths:
        suffixes = ", ".join(IMAGE_SUFFIXES)
        raise UserError(f"no images in {source}. Image suffixes are {suffixes}; pass a video by its file path")
    return SourceFiles(image_paths, [path for path in paths if not _is_image(path)])


def _is_image(path: str) -> bool:
    return path.lower().endswith(_INPUT_IMAGE_SUFFIXES)


def _split_glob(source: str) -> tuple[str, str]:
    """Split `source` into a directory and a pattern. The name of an existing directory is never a pattern."""
    components = source.split("/")
    for index, component in enumerate(components):
        if _WILDCARD.search(component) and not filesystem.path_exists("/".join(components[: index + 1])):
            return "/".join(components[:index]), "/".join(components[index:])
    raise UserError(f"{source} does not exist; check the path")


def _find_files(directory: str, pattern: str, storage_root: str) -> list[str]:
    """Return the files whose path relative to `directory` matches the glob `pattern`. Brackets also match literally."""
    if "/" in pattern or "**" in pattern:
        paths = [entry.path for entry in listing.walk_files(directory, ("",), storage_root)]
    else:
        paths = [f"{directory}/{name}" for name in filesystem.list_files(directory) if not name.startswith(".")]
    pattern_regex = re.compile("|".join(map(glob_translate, {pattern, pattern.replace("[", "[[]")})))
    return [path for path in paths if pattern_regex.match(path, pos=len(directory) + 1)]
