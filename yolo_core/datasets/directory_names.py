"""What the name of a directory means: a split, the type of its files, or a part of the dataset."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import NamedTuple

from yolo_core.datasets.paths import SPLIT_ALIASES

_CONTENT_WORDS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "jpg", "jpgs", "jpeg", "png", "photos", "pictures", "frames"}
    | {"ann", "anns", "anno", "annos", "annotation", "annotations", "label", "labels", "gt", "gts", "instances"}
    | {"txt", "txts", "xml", "xmls", "json", "jsons", "coco", "labelme", "lvis", "voc", "pascalvoc", "yolo"}
    | {"data", "dataset", "files", "format", "obj"}
)
"""Words that describe the type of the files in a directory, and not which images they belong to."""
_NEUTRAL_WORDS = _CONTENT_WORDS | {"challenge", "dev", "set", "split"}
_UNAMBIGUOUS_ALIASES = ("trainval", "val", "validation")  # the other aliases also occur in class names


class _ParsedName(NamedTuple):
    alias: str
    """The last split alias in the name."""
    qualifiers: tuple[str, ...]
    """The words that may make it a class name, such as `tube` in `test tube`."""

    @property
    def split(self) -> str:
        return SPLIT_ALIASES[self.alias]


class _Evidence(IntEnum):
    """How strongly the siblings of a name indicate that it is a split."""

    SINGLE_SPLIT = 1
    QUALIFIED_SPLITS = 2
    SEVERAL_SPLITS = 3
    SEVERAL_SPLITS_WITH_VAL = 4


class SplitResolver:
    """Finds the component of a path that names its split: `validation` in `validation/Train`.

    A name alone cannot tell `test_hard` from `test_tube`, so each is compared with its siblings.
    """

    def __init__(self, relative_paths: Iterable[str]) -> None:
        names_by_parent = defaultdict(set)
        for path in relative_paths:
            components = tuple(path.split("/"))
            for depth, name in enumerate(components):
                names_by_parent[components[:depth]].add(name)
        self._candidates = {
            (*parent, name): candidate
            for parent, names in names_by_parent.items()
            for name, candidate in _find_split_names(names).items()
        }

    def get_split(self, relative_path: str) -> str | None:
        """Return the split of the component with the strongest evidence, and of the outermost one among equals."""
        components = tuple(relative_path.split("/"))
        prefixes = (components[: depth + 1] for depth in range(len(components)))
        candidates = [self._candidates[prefix] for prefix in prefixes if prefix in self._candidates]
        return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def has_split_alias(path: str) -> bool:
    return not SPLIT_ALIASES.keys().isdisjoint(_split_words(path))


def normalize_split_aliases(path: str) -> str:
    return "/".join(SPLIT_ALIASES.get(component.lower(), component) for component in path.split("/"))


def infer_file_split(stem: str) -> str | None:
    """Return the split that a file name ends in: test for `wheat_test2020`, but None for `test_tubes`."""
    words = _remove_neutral_words(_split_words(stem))
    if not words:
        return None
    is_coco_name = stem.startswith("instances_")  # the split comes next, as in instances_train2017_small
    return SPLIT_ALIASES.get(words[-1]) or (SPLIT_ALIASES.get(words[0]) if is_coco_name else None)


@functools.lru_cache(maxsize=4096)
def normalize_directory_name(name: str) -> tuple[str, ...]:
    """Return the parts of `name` that identify its images: none for `labels`, `val` and `2017` for `Valid2017`."""
    words = [word for word in _split_words(name) if word not in _CONTENT_WORDS]
    splits = [SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES]
    remainder = " ".join(word for word in words if word not in SPLIT_ALIASES)
    return (*splits, remainder) if remainder else tuple(splits)


def _find_split_names(names: Collection[str]) -> dict[str, tuple[_Evidence, str]]:
    """Return the evidence and the split of each of the sibling `names` that may be a split."""
    parsed_names = {name: parsed for name in names if (parsed := _parse_name(name))}
    if any("invalid" in _split_words(name) for name in names):
        parsed_names = {name: parsed for name, parsed in parsed_names.items() if parsed.alias != "valid"}

    splits_by_qualifiers = defaultdict(set)
    for parsed in parsed_names.values():
        splits_by_qualifiers[parsed.qualifiers].add(parsed.split)
    certain_splits = {
        name: parsed.split
        for name, parsed in parsed_names.items()
        if not parsed.qualifiers
        or parsed.alias in _UNAMBIGUOUS_ALIASES
        or len(splits_by_qualifiers[parsed.qualifiers]) > 1  # WIDER_train beside WIDER_test
    }
    possible_splits = {name: parsed.split for name, parsed in parsed_names.items()}
    has_class_name = any(
        " " in name or name not in parsed_names
        for name in names
        if name not in certain_splits and normalize_directory_name(name)
    )

    if len(set(certain_splits.values())) > 1:
        has_val = "val" in certain_splits.values()
        evidence = _Evidence.SEVERAL_SPLITS_WITH_VAL if has_val else _Evidence.SEVERAL_SPLITS
    elif len(set(possible_splits.values())) > 1 and not has_class_name:
        evidence = _Evidence.QUALIFIED_SPLITS
    else:
        evidence, possible_splits = _Evidence.SINGLE_SPLIT, certain_splits
    return {name: (evidence, split) for name, split in possible_splits.items()}


def _parse_name(name: str) -> _ParsedName | None:
    words = _remove_neutral_words(_split_words(name))
    for index in reversed(range(len(words))):
        if words[index] in SPLIT_ALIASES:
            return _ParsedName(words[index], (*words[:index], *words[index + 1 :]))
    return None


def _split_words(name: str) -> list[str]:
    """Split into runs of ASCII letters, of digits, and of other letters."""
    return re.findall(r"[a-z]+|\d+|[^\W\d_a-z]+", unicodedata.normalize("NFC", name).lower())


def _remove_neutral_words(words: Iterable[str]) -> list[str]:
    return [word for word in words if len(word) > 1 and not word.isdigit() and word not in _NEUTRAL_WORDS]
