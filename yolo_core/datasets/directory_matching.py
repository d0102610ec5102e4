"""Pair the label files of one format with images, by their stems and their directories.

A label directory takes the first of these relations that gives it an image:

1. Mirrored: the paths name the same subset, as `labels/a/b` and `images/a/b` do.
2. Nested: one path omits levels of the other, as `labels` does of `images/a`.
3. Sibling: the paths differ in one directory of any name, as `val/marks` and `val/fotos` do.

`labels/a` and `images/b` have no relation, and neither do `labels/a/b` and `images/b/a`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from yolo_core.datasets.directory_names import normalize_directory_name, normalize_split_aliases
from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.paths import (
    compute_directory_distance,
    count_shared_prefix,
    get_basename,
    get_parent,
    get_stem,
    group_by,
    is_within,
    strip_shared_ends,
)

_CONVENTIONAL_DIRECTORY_NAMES = {"annotations", "images", "jpegimages", "labels"}


class LabelPair(NamedTuple):
    label_path: str
    image_path: str


def pair_labels(file_index: FileIndex, label_paths: Sequence[str]) -> list[LabelPair]:
    """Return the best pairs. A file occurs in several only if they are equally good."""
    pairs = _DirectoryMatcher(file_index, label_paths).find_pairs() if label_paths else []
    pairs = _keep_best_pairs(pairs, attrgetter("label_path"))
    return _keep_best_pairs(pairs, attrgetter("image_path"))


class _DirectoryMatcher:
    def __init__(self, file_index: FileIndex, label_paths: Sequence[str]) -> None:
        self._file_index = file_index
        self._labels_by_directory = group_by(label_paths, get_parent)
        self._keys = _compute_directory_keys(file_index, self._labels_by_directory)
        self._mirrored_directories: set[str] = set()
        """The image directories that have mirrored labels."""

    def find_pairs(self) -> list[LabelPair]:
        pairs = self._find_mirrored_pairs()
        self._mirrored_directories = {get_parent(pair.image_path) for pair in pairs}
        paired_directories = {get_parent(pair.label_path) for pair in pairs}
        for directory in self._labels_by_directory:
            if directory not in paired_directories:
                pairs += self._find_pairs(directory, self._is_nested) or self._find_pairs(directory, self._is_sibling)
        return pairs

    def _find_mirrored_pairs(self) -> list[LabelPair]:
        """Look up by key, because every directory of video frames may have the same stems."""
        images_by_key: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for directory, image_paths in self._file_index.images_by_directory.items():
            images_by_key[self._keys[directory]] += image_paths
        pairs = []
        for directory, label_paths in self._labels_by_directory.items():
            images_by_stem = group_by(images_by_key[self._keys[directory]], get_stem)
            pairs += [
                LabelPair(path, image) for path in label_paths for image in images_by_stem.get(get_stem(path), ())
            ]
        return pairs

    def _find_pairs(self, label_directory: str, is_related: Callable[[str, str], bool]) -> list[LabelPair]:
        @functools.cache
        def is_match(image_directory: str) -> bool:
            splits = set(map(self._file_index.get_directory_split, (label_directory, image_directory))) - {None}
            return len(splits) < 2 and is_related(label_directory, image_directory)

        return [
            LabelPair(label_path, image_path)
            for label_path in self._labels_by_directory[label_directory]
            for image_path in self._file_index.images_by_stem.get(get_stem(label_path), ())
            if is_match(get_parent(image_path))
        ]

    def _is_nested(self, label_directory: str, image_directory: str) -> bool:
        label_key, image_key = self._keys[label_directory], self._keys[image_directory]
        if _is_subsequence(label_key, image_key):
            return True
        return _is_subsequence(image_key, label_key) and image_directory not in self._mirrored_directories

    def _is_sibling(self, label_directory: str, image_directory: str) -> bool:
        label_names = normalize_split_aliases(label_directory).split("/")
        image_names = normalize_split_aliases(image_directory).split("/")
        if list(map(len, strip_shared_ends(label_names, image_names))) != [1, 1]:
            return False
        sibling = "/".join(label_directory.split("/")[: count_shared_prefix(label_names, image_names) + 1])
        # Beside directories that have their own labels, or with images of its own, it is a subset like them.
        has_images = any(is_within(directory, sibling) for directory in self._file_index.images_by_directory)
        has_labeled_peer = any(is_within(directory, get_parent(sibling)) for directory in self._mirrored_directories)
        return not has_images and not has_labeled_peer


def _compute_directory_keys(file_index: FileIndex, label_directories: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Return the names that identify the subset of each directory, in order."""
    keys = {
        directory: tuple(
            part
            for name in file_index.get_relative_path(directory).split("/")
            for part in normalize_directory_name(name)
        )
        for directory in (*label_directories, *file_index.images_by_directory)
    }
    if image_root := file_index.image_root:  # its name counts if it selects one of the label directories
        root_key = normalize_directory_name(get_basename(image_root))
        inner_keys = {path: root_key + key for path, key in keys.items() if is_within(path, image_root)}
        if any(_is_subsequence(root_key, key) for path, key in keys.items() if path not in inner_keys):
            keys |= inner_keys
    return keys


def _is_subsequence(shorter: Iterable[str], longer: Iterable[str]) -> bool:
    remaining = iter(longer)
    return all(name in remaining for name in shorter)


def _keep_best_pairs(pairs: list[LabelPair], get_path: Callable[[LabelPair], str]) -> list[LabelPair]:
    if len(set(map(get_path, pairs))) == len(pairs):
        return pairs
    groups = defaultdict(list)
    for pair in pairs:
        groups[get_path(pair)].append(pair)
    best_pairs = []
    for group in groups.values():
        if len(group) > 1:
            best_rank = min(map(_rank_pair, group))
            group[:] = [pair for pair in group if _rank_pair(pair) == best_rank]
        best_pairs += group
    return best_pairs


def _rank_pair(pair: LabelPair) -> tuple[tuple[int, int], int]:
    """Lower is better: the nearest directories, then those with conventional names."""
    label_directory, image_directory = map(get_parent, pair)
    distinct_names = set(label_directory.lower().split("/")) ^ set(image_directory.lower().split("/"))
    conventional_count = len(distinct_names & _CONVENTIONAL_DIRECTORY_NAMES)
    return compute_directory_distance(label_directory, image_directory), -conventional_count
