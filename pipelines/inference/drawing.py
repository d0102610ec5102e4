"""The output of `predict --draw`: one JPEG for each image, at its path relative to the common directory."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence

from yolo_core.images import JPEG_SUFFIXES

_MAX_FILE_NAME_BYTES = 255
_DIGEST_LENGTH = 8


class DrawingPaths:
    """Maps each image to its own valid path in `directory`. It is sent to workers, so it stores only the collisions."""

    def __init__(self, directory: str, image_paths: Sequence[str]) -> None:
        self._directory = directory
        self._source_root = os.path.commonprefix(image_paths).rpartition("/")[0]  # noqa: RUF071 (commonpath turns s3:// into s3:/)
        path_counts = Counter(_append_jpeg_suffix(self._get_relative_path(path)) for path in image_paths)
        self._colliding_paths = {path for path, count in path_counts.items() if count > 1}

    def get_output_path(self, image_path: str) -> str:
        """A JPEG keeps its name. Another image gains `.jpg`, and also a hash if that name is in use or too long."""
        relative_path = self._get_relative_path(image_path)
        jpeg_path = _append_jpeg_suffix(relative_path)
        parent_directory, _, file_name = f"{self._directory}/{jpeg_path}".rpartition("/")
        has_collision = jpeg_path != relative_path and jpeg_path in self._colliding_paths
        if has_collision or len(file_name.encode()) > _MAX_FILE_NAME_BYTES:
            suffix = f"-{hashlib.sha256(relative_path.encode()).hexdigest()[:_DIGEST_LENGTH]}.jpg"
            stem = file_name.removesuffix(".jpg").encode()[: _MAX_FILE_NAME_BYTES - len(suffix)]
            file_name = stem.decode(errors="ignore") + suffix  # the truncation may split a character
        return f"{parent_directory}/{file_name}"

    def _get_relative_path(self, image_path: str) -> str:
        return image_path.removeprefix(self._source_root).replace("://", "/").lstrip("/")


def _append_jpeg_suffix(path: str) -> str:
    return path if path.lower().endswith(JPEG_SUFFIXES) else f"{path}.jpg"
