"""Shared by the formats in which one file labels many images."""

from collections import defaultdict
from collections.abc import Sequence

from yolo_core.datasets.directory_names import has_split_alias
from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.paths import SPLIT_ALIASES, get_depth, get_stem
from yolo_core.datasets.records import Sample
from yolo_core.errors import UserError

_MAX_PROBED_FILES = 20  # more files without a match indicate a format with one file per image


def probe_descriptor_files(file_index: FileIndex, suffix: str, markers: Sequence[bytes]) -> list[str]:
    """Return the files with `suffix` that contain all `markers`. A file named after an image labels only that one."""

    def has_markers(path: str) -> bool:
        data = file_index.read_file(path)
        is_failed_export = not data and has_split_alias(file_index.get_relative_path(path))  # its split must not vanish
        return is_failed_export or all(marker in data for marker in markers)

    paths = [
        path
        for path in sorted(file_index.list_files(suffix), key=get_depth)
        if get_stem(path) not in file_index.images_by_stem or get_stem(path) in SPLIT_ALIASES
    ]
    matched_paths = list(filter(has_markers, paths[:_MAX_PROBED_FILES]))
    if not any(file_index.file_sizes[path] for path in matched_paths):
        return []
    return matched_paths + list(filter(has_markers, paths[_MAX_PROBED_FILES:]))


def reject_ambiguous_images(samples: Sequence[Sample], image_ids: Sequence[str], path: str) -> list[Sample]:
    """If two ids resolve to one file, either each has only some of its boxes or one means a different image."""
    ids_by_image = defaultdict(set)
    for sample, image_id in zip(samples, image_ids, strict=True):
        if not sample.rejection:
            ids_by_image[sample.image_path].add(image_id)
    checked_samples = list(samples)
    for index, sample in enumerate(samples):
        if len(shared_ids := ids_by_image[sample.image_path]) > 1:
            message = f"the image ids {' and '.join(sorted(shared_ids))} both resolve to {sample.name}"
            issue = DatasetIssue.from_code("ambiguous-image", path, message)
            checked_samples[index] = Sample.from_rejection(sample.split, issue)
    return checked_samples


def validate_disjoint_files(samples: Sequence[Sample]) -> None:
    """Raise UserError if two files label the same image of a split."""
    label_path_by_image: dict[tuple[str | None, str], str | None] = {}
    for sample in samples:
        first_path = label_path_by_image.setdefault((sample.split, sample.image_path), sample.label_path)
        if sample.image_path and first_path != sample.label_path:
            raise UserError(
                f"{first_path} and {sample.label_path} both label {sample.name}; pass one of them as the dataset"
            )
