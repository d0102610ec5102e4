"""Create samples for the formats that have one label file per image. One dataset may mix them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from yolo_core.datasets.directory_matching import pair_labels
from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.paths import get_basename, get_parent, get_stem, group_by
from yolo_core.datasets.records import LabelParser, Sample


class LabelFiles(NamedTuple):
    """The label files of one format."""

    paths: Sequence[str]
    parser: LabelParser | None
    """None if the files are in no supported format. They are only reported."""


class LabelMatcher:
    """Assigns each image its label file in the main format, or else in the first other format that has one."""

    def __init__(self, file_index: FileIndex, main_files: LabelFiles, other_files: Sequence[LabelFiles]) -> None:
        self._file_index = file_index
        self._main_files = main_files
        self._other_files = other_files
        self.label_path_by_image: dict[str, str] = {}
        self._parser_by_image: dict[str, LabelParser] = {}
        self._conflict_by_image: dict[str, str] = {}
        self._matched_label_paths: set[str] = set()
        for paths, parser in (main_files, *other_files):
            if parser:
                self._assign_labels(paths, parser)

    def _assign_labels(self, label_paths: Sequence[str], parser: LabelParser) -> None:
        pairs = pair_labels(self._file_index, label_paths)
        image_by_label: dict[str, str] = {}
        for label_path, image_path in [pair for pair in pairs if pair.image_path not in self.label_path_by_image]:
            self._parser_by_image[image_path] = parser
            first_label = self.label_path_by_image.setdefault(image_path, label_path)
            first_image = image_by_label.setdefault(label_path, image_path)
            if first_label != label_path:
                self._conflict_by_image[image_path] = f"both {first_label} and {label_path} match this image"
            if first_image != image_path:
                conflict = f"{first_image} and {image_path} would share {label_path}"
                self._conflict_by_image |= {first_image: conflict, image_path: conflict}
        self._matched_label_paths.update(image_by_label)

    def create_sample(self, image_path: str, split: str | None) -> Sample:
        if conflict := self._conflict_by_image.get(image_path):
            return Sample.from_rejection(split, DatasetIssue.from_code("ambiguous-image", image_path, conflict))
        name = self._file_index.get_relative_path(image_path)
        if label_path := self.label_path_by_image.get(image_path):
            return Sample(split, image_path, name, label_path, self._parser_by_image[image_path])
        return Sample(split, image_path, name)

    def create_samples_by_directory(self, image_paths: Iterable[str]) -> list[Sample]:
        """Infer each split from directory names. A directory with no labeled image is skipped, not background."""
        labeled_directories = set(map(get_parent, self.label_path_by_image))
        samples = []
        for image_path in image_paths:
            if get_parent(image_path) in labeled_directories:
                label_path = self.label_path_by_image.get(image_path, image_path)
                split = self._file_index.infer_split(image_path) or self._file_index.infer_split(label_path)
                samples.append(self.create_sample(image_path, split))
        return samples

    def find_unused_files(self, samples: Iterable[Sample]) -> list[DatasetIssue]:
        """Report the label files that have no image, and the directories with images that no sample uses."""
        issues = [
            DatasetIssue.from_code("unused-label", path, "no image matches this label file")
            for path in self._main_files.paths
            if path not in self._matched_label_paths
        ]
        for label_files in self._other_files:
            issues += self._find_ignored_files(label_files)
        used_paths = {sample.rejection.file if sample.rejection else sample.image_path for sample in samples}
        for directory, image_paths in self._file_index.images_by_directory.items():
            if unused_paths := [path for path in image_paths if path not in used_paths]:
                example = get_basename(unused_paths[0])
                message = f"images skipped as unlabeled or in no split: {len(unused_paths)}, such as {example}"
                issues.append(DatasetIssue.from_code("unused-images", directory, message))
        return issues

    def _find_ignored_files(self, label_files: LabelFiles) -> list[DatasetIssue]:
        """Report one file per directory, since a converted dataset has a second label file for every image."""
        ignored_paths = [path for path in label_files.paths if path not in self._matched_label_paths]
        issues = []
        for first_path, *other_paths in group_by(ignored_paths, get_parent).values():
            if not label_files.parser:
                reason = "it is in no supported label format"
            elif get_stem(first_path) in self._file_index.images_by_stem:
                reason = "its image has a label file in another format"
            else:
                reason = "no image matches it"
            message = f"ignored, because {reason}" + (f" ({len(other_paths)} more are ignored)" if other_paths else "")
            issues.append(DatasetIssue.from_code("other-format", first_path, message))
        return issues
