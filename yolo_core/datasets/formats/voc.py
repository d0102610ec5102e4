"""The layout of Pascal VOC and LabelMe datasets. Splits are listed in ImageSets/Main or inferred from directory names.

Label files are parsed later, so these readers would save no time with `split_name`, and ignore it.
"""

from collections.abc import Mapping, Sequence

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats.label_files import create_label_matcher
from yolo_core.datasets.formats.labelme import parse_labelme_labels
from yolo_core.datasets.formats.voc_xml import parse_voc_labels
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.label_matching import LabelFiles, LabelMatcher
from yolo_core.datasets.paths import (
    ALL_IMAGE_SUFFIXES,
    SPLIT_ALIASES,
    get_basename,
    get_components,
    get_depth,
    get_parent,
    get_stem,
)
from yolo_core.datasets.records import Sample, SourceDataset


def read_voc_dataset(file_index: FileIndex, paths: Sequence[str], split_name: str | None) -> SourceDataset:
    return _read_layout(file_index, create_label_matcher(file_index, LabelFiles(paths, parse_voc_labels), ".xml"))


def read_labelme_dataset(file_index: FileIndex, paths: Sequence[str], split_name: str | None) -> SourceDataset:
    return _read_layout(file_index, create_label_matcher(file_index, LabelFiles(paths, parse_labelme_labels), ".json"))


def _read_layout(file_index: FileIndex, matcher: LabelMatcher) -> SourceDataset:
    split_lists = _find_split_lists(file_index)
    samples = [
        sample._replace(subset=subset_root)
        for subset_root, list_paths in split_lists.items()
        for sample in _read_split_lists(file_index, matcher, subset_root, list_paths)
    ]
    # With an image root, the lists cover all images. Otherwise they cover only their own directory.
    if not (split_lists and file_index.image_root):
        subset_prefixes = tuple(f"{subset_root}/" for subset_root in split_lists)
        unlisted_paths = [path for path in file_index.image_paths if not path.startswith(subset_prefixes)]
        samples += matcher.create_samples_by_directory(unlisted_paths)
    return SourceDataset(samples, issues=matcher.find_unused_files(samples))


def _find_split_lists(file_index: FileIndex) -> dict[str, dict[str, str]]:
    """Map each directory that contains ImageSets (one per year in a devkit) to its list files by name."""
    split_lists: dict[str, dict[str, str]] = {}
    for path in file_index.list_files(".txt"):
        directory = get_parent(path).removesuffix("/Main")
        if get_basename(directory) == "ImageSets" and (list_name := get_stem(path).lower()) in SPLIT_ALIASES:
            split_lists.setdefault(get_parent(directory), {})[list_name] = path
    return split_lists


def _read_split_lists(
    file_index: FileIndex, matcher: LabelMatcher, subset_root: str, list_paths: Mapping[str, str]
) -> list[Sample]:
    samples = []
    listed_images = set()
    # trainval comes last, because it only adds the images that the other lists omit.
    for list_name in sorted(list_paths, key=lambda name: name == "trainval"):
        split, list_path = SPLIT_ALIASES[list_name], list_paths[list_name]
        for line, entry in file_index.read_lines(list_path):
            image_paths = _find_listed_images(file_index, matcher, subset_root, entry, split)
            image_key = image_paths[0] if image_paths else entry
            if entry.startswith("#") or (list_name == "trainval" and image_key in listed_images):
                continue
            listed_images.add(image_key)
            if len(image_paths) == 1:
                samples.append(matcher.create_sample(image_paths[0], split))
            elif image_paths:
                message = f"{entry} matches both {image_paths[0]} and {image_paths[1]}"
                issue = DatasetIssue.from_code("ambiguous-image", list_path, message, line)
                samples.append(Sample.from_rejection(split, issue))
            else:
                message = f"no image is named {entry} under {file_index.image_root or subset_root}"
                issue = DatasetIssue.from_code("missing-image", list_path, message, line)
                samples.append(Sample.from_rejection(split, issue))
    return samples


def _find_listed_images(
    file_index: FileIndex, matcher: LabelMatcher, subset_root: str, entry: str, split: str
) -> list[str]:
    """Return the best matches of a list entry: an image id with an optional directory and an optional suffix."""
    reference = entry if entry.lower().endswith(ALL_IMAGE_SUFFIXES) else f"{entry}.jpg"
    *directory_names, file_name = get_components(reference)
    subset_prefix = f"{subset_root}/"
    same_stem_images = file_index.images_by_stem.get(get_stem(file_name), ())
    candidate_paths = [path for path in same_stem_images if file_index.image_root or path.startswith(subset_prefix)]

    ranks = {}
    for path, shared_count in file_index.match_directories(directory_names, candidate_paths).items():
        has_label_in_subset = matcher.label_path_by_image.get(path, "").startswith(subset_prefix)
        ranks[path] = (shared_count, has_label_in_subset, file_index.infer_split(path) == split, -get_depth(path))
    best_rank = max(ranks.values(), default=None)
    return [path for path, rank in ranks.items() if rank == best_rank]
