"""The version of the code that trains a model."""

import functools
import hashlib
from pathlib import Path

import yolo_core

VERSION = "0.1.0"


@functools.cache
def get_code_version() -> str:
    """Return the release and a digest of the source. Unlike a commit hash, both exist in a wheel or a job's upload."""
    digest = hashlib.sha256()
    for package_directory in (Path(yolo_core.__file__).parent, Path(__file__).parent):
        for path in sorted(package_directory.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{VERSION}+{digest.hexdigest()[:12]}"
