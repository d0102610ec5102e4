"""String operations on dataset paths, which are absolute paths or URIs with forward slashes.

pathlib is too slow for millions of paths, and collapses the `//` of a URI.
"""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from yolo_core.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

ALL_IMAGE_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
"""The split that each name stands for in paths and descriptor files."""


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def get_stem(path: str) -> str:
    """Return the name that an image and its label file share: `a` for a.JPG, a.xml and a.jpg.xml."""
    stem = path[path.rfind("/") + 1 :].rpartition(".")[0]
    if "." in stem and stem.lower().endswith(ALL_IMAGE_SUFFIXES):
        stem = stem.rpartition(".")[0]
    return unicodedata.normalize("NFC", stem)  # macOS stores é as two code points


def get_depth(path: str) -> int:
    return path.count("/")


def get_components(reference: str) -> list[str]:
    """Split a POSIX or Windows path at its separators."""
    return [component for component in re.split(r"[/\\]", reference) if component not in ("", ".")]


def is_within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or is below it."""
    return f"{path}/".startswith(f"{directory}/")


def count_shared_prefix[T](first: Sequence[T], second: Sequence[T]) -> int:
    """Count the leading items that two sequences share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))


def strip_shared_ends[T](first: Sequence[T], second: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """Remove the leading and trailing items that two sequences share."""
    start = count_shared_prefix(first, second)
    suffix_length = count_shared_prefix(first[start:][::-1], second[start:][::-1])
    return first[start : len(first) - suffix_length], second[start : len(second) - suffix_length]


@functools.lru_cache(maxsize=4096)
def compute_directory_distance(first_directory: str, second_directory: str) -> tuple[int, int]:
    """Return a sort key: the number of components that only one path has, then of those at differing positions."""
    first, second = first_directory.split("/"), second_directory.split("/")
    return len(set(first) ^ set(second)), sum(map(len, strip_shared_ends(first, second)))


def sample_evenly(paths: Sequence[str], max_count: int = 10) -> Sequence[str]:
    """Return up to `max_count` evenly spaced paths, so that a format is detected without reading every file."""
    return paths[:: len(paths) // max_count + 1]


def group_by(values: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    """Group values by key in their original order. Unlike `itertools.groupby`, this needs no sorting."""
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return dict(groups)
