"""The three formats that use YOLO label files: data.yaml, darknet's .data, and plain directories with classes.txt.

Label files are parsed later, so these readers would save no time with `split_name`, and ignore it.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from yolo_core.datasets.directory_names import has_split_alias, normalize_split_aliases
from yolo_core.datasets.file_index import FileIndex, resolve_reference
from yolo_core.datasets.formats import cvat, labelme, voc_xml, yolo_files, yolo_yaml
from yolo_core.datasets.formats.label_files import create_label_matcher
from yolo_core.datasets.formats.yolo_text import parse_yolo_labels
from yolo_core.datasets.issues import DatasetIssue, InvalidSampleError
from yolo_core.datasets.label_matching import LabelFiles, LabelMatcher
from yolo_core.datasets.paths import (
    ALL_IMAGE_SUFFIXES,
    SPLIT_ALIASES,
    get_basename,
    get_components,
    get_depth,
    get_parent,
    get_stem,
    is_within,
)
from yolo_core.datasets.records import Sample, SourceDataset
from yolo_core.errors import UserError


class _SplitEntry(NamedTuple):
    """A reference to the image directory, the image list or one image of a split."""

    split: str
    reference: str
    referrer_path: str
    line: int | None = None


# data.yaml


def find_yaml_files(file_index: FileIndex) -> list[str]:
    paths = file_index.list_files(".yaml", ".yml")
    return [path for path in paths if re.search(rb"\bnames\W? *:", file_index.read_file(path))]


def read_yaml_dataset(file_index: FileIndex, paths: Sequence[str], split_name: str | None) -> SourceDataset:
    path = _select_descriptor_file(paths)
    settings, line_by_key = yolo_yaml.parse_settings(file_index.read_file(path), path)
    class_names = yolo_yaml.parse_class_names(settings.get("names"), f"{path}:{line_by_key.get('names', 1)}")
    _validate_class_count(settings.get("nc"), class_names, f"{path}:{line_by_key.get('nc')}")

    base_directory = settings.get("path")
    entries = []
    for key, value in settings.items():
        if not (split := SPLIT_ALIASES.get(key.lower())):
            continue
        for reference in value if isinstance(value, list) else [value]:
            if not isinstance(reference, str):
                raise UserError(f"{path}:{line_by_key[key]}: `{key}` must be a path or a list of paths")
            if reference in ("", "~", "null"):
                continue
            if base_directory and not reference.startswith("/"):
                reference = f"{base_directory}/{reference}"
            entries.append(_SplitEntry(split, reference, path, line_by_key[key]))
    return _read_splits(file_index, class_names, entries, has_keypoints="kpt_shape" in settings)


# darknet's .data


def find_darknet_files(file_index: FileIndex) -> list[str]:
    return [path for path in file_index.list_files(".data") if re.search(rb"\bnames\s*=", file_index.read_file(path))]


def read_darknet_dataset(file_index: FileIndex, paths: Sequence[str], split_name: str | None) -> SourceDataset:
    path = _select_descriptor_file(paths)
    settings, line_by_key = {}, {}
    for line, text in file_index.read_lines(path):
        key, _, value = map(str.strip, text.partition("="))
        settings[key], line_by_key[key] = value, line
    if "names" not in settings:
        raise UserError(f"{path} has no line `names = FILE`; add it")

    candidate_paths = file_index.get_candidate_paths(settings["names"], path)
    names_path = next((candidate for candidate in candidate_paths if candidate in file_index.file_sizes), None)
    if not names_path:
        message = file_index.format_not_found_message(settings["names"], path)
        raise UserError(f"{path}:{line_by_key['names']}: {message}\nPut the names file in the same directory.")
    class_names = yolo_files.read_class_names(file_index, names_path)
    _validate_class_count(settings.get("classes"), class_names, f"{path}:{line_by_key.get('classes')}")

    entries = [
        _SplitEntry(split, reference, path, line_by_key[key])
        for key, reference in settings.items()
        if reference and (split := SPLIT_ALIASES.get(key.lower()))
    ]
    return _read_splits(file_index, class_names, entries)


# Plain directories


def find_plain_files(file_index: FileIndex) -> list[str]:
    """Labels without names, or the reverse, count only if there is no other format: reading them raises UserError."""
    label_paths, names_paths = yolo_files.find_label_files(file_index), yolo_files.find_class_names_files(file_index)
    if label_paths and names_paths:
        return label_paths
    other_finders = (voc_xml.find_voc_files, cvat.find_cvat_files, labelme.find_labelme_files)
    return [] if any(find_files(file_index) for find_files in other_finders) else label_paths or names_paths


def read_plain_dataset(file_index: FileIndex, paths: Sequence[str], split_name: str | None) -> SourceDataset:
    """Read labels that have only a class-names file. Splits come from lists in the root, or from directory names."""
    class_names = yolo_files.read_shared_class_names(file_index)
    root_paths = [path for path in file_index.list_files(".txt") if get_parent(path) == file_index.root]
    entries = [
        _SplitEntry(split, get_basename(path), path)
        for alias, split in SPLIT_ALIASES.items()
        for path in root_paths
        if alias != "trainval" and get_stem(path).lower() == alias
    ]
    return _read_splits(file_index, class_names, entries)


# Shared by the three formats


def _select_descriptor_file(paths: Sequence[str]) -> str:
    """Return the only one of `paths` that is nearest to the root."""
    min_depth = min(map(get_depth, paths))
    top_paths = [path for path in paths if get_depth(path) == min_depth]
    if len(top_paths) > 1:
        raise UserError(f"{' and '.join(top_paths)} each describe a dataset; pass the intended files instead")
    return top_paths[0]


def _validate_class_count(declared_count: object, class_names: Mapping[int, str], location: str) -> None:
    if declared_count and declared_count != str(len(class_names)):
        raise UserError(
            f"{location}: {declared_count} classes are declared but {len(class_names)} are named; make them match"
        )


def _read_splits(
    file_index: FileIndex, class_names: Mapping[int, str], entries: Sequence[_SplitEntry], has_keypoints: bool = False
) -> SourceDataset:
    """Create the samples of `entries`. Without entries, the splits are inferred from directory names."""
    parser = functools.partial(parse_yolo_labels, class_names=class_names, has_keypoints=has_keypoints)
    matcher = create_label_matcher(file_index, LabelFiles(yolo_files.find_label_files(file_index), parser), ".txt")
    source = SourceDataset(classes=list(class_names.values()))
    if not entries:
        source.samples = matcher.create_samples_by_directory(file_index.image_paths)
    unresolved_entries = []
    for entry in entries:
        samples = _resolve_entry(file_index, matcher, entry)
        if samples is None:
            unresolved_entries.append(entry)
        else:
            source.samples += samples
    resolved_splits = {sample.split for sample in source.samples}
    source.issues += [
        _report_unresolved_entry(file_index, entry, entries, resolved_splits) for entry in unresolved_entries
    ]
    source.issues += matcher.find_unused_files(source.samples)
    return source


def _report_unresolved_entry(
    file_index: FileIndex, entry: _SplitEntry, entries: Sequence[_SplitEntry], resolved_splits: Collection[str | None]
) -> DatasetIssue:
    """Return an issue if the dataset is complete without `entry`, or raise UserError."""
    # Exporters declare a test split even if there is none, and a placeholder `train` beside `Train`.
    has_other_key = any(other.split == entry.split and other.line != entry.line for other in entries)
    is_optional = entry.split == "test" or (has_other_key and entry.split in resolved_splits)
    if empty_path := _find_empty_path(file_index, entry):
        message = f"{empty_path} contains no images"
        is_optional = entry.split != "train" or entry.split in resolved_splits
    else:
        message = file_index.format_not_found_message(entry.reference, entry.referrer_path)
    issue = DatasetIssue.from_code("skipped-split", entry.referrer_path, message, entry.line)
    if not is_optional:
        raise UserError(
            f"{issue.location}: {message}\n"
            "Correct or remove the path, or pass the directory that contains it as --images."
        )
    return issue


def _find_empty_path(file_index: FileIndex, entry: _SplitEntry) -> str | None:
    """Return the first candidate path that exists, if it is an empty list or a directory without images."""
    for path in file_index.get_candidate_paths(entry.reference, entry.referrer_path):
        if path in file_index.file_sizes or (file_index.contains_path(path) and file_index.path_exists(path)):
            return None if _find_image_directories(file_index, path) else path
    return None


def _resolve_entry(file_index: FileIndex, matcher: LabelMatcher, entry: _SplitEntry) -> list[Sample] | None:
    """Return the samples of the first candidate path that is an image list or contains images, or None."""
    if entry.reference.lower().endswith(ALL_IMAGE_SUFFIXES):
        return [_create_listed_sample(file_index, matcher, entry)]

    literal_path = resolve_reference(entry.reference, entry.referrer_path)
    reference_has_split_name = any(map(has_split_alias, get_components(entry.reference)[-2:]))
    for path in file_index.get_candidate_paths(entry.reference, entry.referrer_path):
        if path in file_index.file_sizes:
            return _read_image_list(file_index, matcher, path, entry.split) or None
        directories = _find_image_directories(file_index, path)
        # A shortened path must not add other splits, as `images` would in place of `val/images`.
        has_other_split = not set(map(file_index.get_directory_split, directories)) <= {None, entry.split}
        has_split_name = has_split_alias(file_index.get_relative_path(path))
        is_too_broad = not has_split_name and (reference_has_split_name or has_other_split)
        if directories and (path == literal_path or not is_too_broad):
            return [
                matcher.create_sample(image_path, entry.split)
                for directory in directories
                for image_path in file_index.images_by_directory[directory]
            ]
    return None


def _find_image_directories(file_index: FileIndex, path: str) -> list[str]:
    """Return the image directories within `path`. If there are none, treat aliases such as val and valid as equal."""
    if not file_index.contains_path(path):
        return []
    directories = file_index.images_by_directory
    if exact_matches := [directory for directory in directories if is_within(directory, path)]:
        return exact_matches
    normalized_path = normalize_split_aliases(path)
    return [directory for directory in directories if is_within(normalize_split_aliases(directory), normalized_path)]


def _read_image_list(file_index: FileIndex, matcher: LabelMatcher, list_path: str, split: str) -> list[Sample]:
    return [
        _create_listed_sample(file_index, matcher, _SplitEntry(split, reference, list_path, line))
        for line, reference in file_index.read_lines(list_path)
        if not reference.startswith("#")
    ]


def _create_listed_sample(file_index: FileIndex, matcher: LabelMatcher, entry: _SplitEntry) -> Sample:
    try:
        image_path = file_index.find_image(entry.reference, entry.referrer_path, entry.split, entry.line)
    except InvalidSampleError as error:
        return Sample.from_rejection(entry.split, error.issue)
    return matcher.create_sample(image_path, entry.split)
