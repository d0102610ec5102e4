"""The table of detection dataset formats. To add a format, write its reader and add a record to `FORMATS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats import coco, cvat, labelme, voc, voc_xml, yolo
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.paths import ALL_IMAGE_SUFFIXES, get_basename, get_depth, get_parent
from yolo_core.datasets.records import SourceDataset, normalize_class_name
from yolo_core.errors import UserError

_LABEL_DIRECTORY_NAMES = ("annotations", "cfg", "labels")


@dataclass(frozen=True, kw_only=True)
class DatasetFormat:
    name: str
    file_hint: str
    """Its characteristic files, for the error that lists the supported formats."""
    find_files: Callable[[FileIndex], list[str]]
    """Returns the files that identify the format, or an empty list."""
    read_dataset: Callable[[FileIndex, Sequence[str], str | None], SourceDataset]
    """Takes the index, those files, and the only split that is needed, if any. It may return other splits too."""
    descriptor_suffixes: tuple[str, ...] = ()
    """The suffixes of files that describe a whole dataset or split, and can be given instead of a directory."""
    other_suffixes: tuple[str, ...] = ()
    """The suffixes of all other files that it reads, except images. A file with an undeclared suffix is not listed."""
    has_file_per_image: bool = False
    """Whether `find_files` returns one label file per image."""
    is_fallback: bool = False
    """Whether it is considered only if no earlier format labels most images."""


FORMATS = (
    DatasetFormat(
        name="YOLO",
        file_hint="data.yaml",
        find_files=yolo.find_yaml_files,
        read_dataset=yolo.read_yaml_dataset,
        descriptor_suffixes=(".yaml", ".yml"),
        other_suffixes=(".txt",),
    ),
    DatasetFormat(
        name="darknet",
        file_hint=".data",
        find_files=yolo.find_darknet_files,
        read_dataset=yolo.read_darknet_dataset,
        descriptor_suffixes=(".data",),
        other_suffixes=(".labels", ".names", ".txt"),
    ),
    DatasetFormat(
        name="COCO",
        file_hint=".json",
        find_files=coco.find_coco_files,
        read_dataset=coco.read_coco_dataset,
        descriptor_suffixes=(".json",),
    ),
    DatasetFormat(
        name="Pascal VOC",
        file_hint=".xml per image",
        find_files=voc_xml.find_voc_files,
        read_dataset=voc.read_voc_dataset,
        other_suffixes=(".txt", ".xml"),
        has_file_per_image=True,
    ),
    DatasetFormat(
        name="plain YOLO",
        file_hint=".txt with classes.txt",
        find_files=yolo.find_plain_files,
        read_dataset=yolo.read_plain_dataset,
        other_suffixes=(".labels", ".names", ".txt"),
        has_file_per_image=True,
        is_fallback=True,
    ),
    DatasetFormat(
        name="CVAT",
        file_hint="annotations.xml",
        find_files=cvat.find_cvat_files,
        read_dataset=cvat.read_cvat_dataset,
        descriptor_suffixes=(".xml",),
        is_fallback=True,
    ),
    DatasetFormat(
        name="LabelMe",
        file_hint=".json per image",
        find_files=labelme.find_labelme_files,
        read_dataset=voc.read_labelme_dataset,
        other_suffixes=(".json", ".txt"),
        has_file_per_image=True,
        is_fallback=True,
    ),
)
"""Of two formats whose files are at the same depth, the earlier one is read."""


class DetectedFormat(NamedTuple):
    format: DatasetFormat
    paths: list[str]
    """The files that identify it."""
    is_sparse: bool = False
    """Whether it has files for fewer than half of the images, which may be leftovers."""

    @property
    def depth(self) -> int:
        return min(map(get_depth, self.paths))


def get_dataset_suffixes() -> tuple[str, ...]:
    """Return the suffixes of all files that a FileIndex must list."""
    suffixes = set(ALL_IMAGE_SUFFIXES)
    for dataset_format in FORMATS:
        suffixes.update(dataset_format.descriptor_suffixes, dataset_format.other_suffixes)
    return tuple(sorted(suffixes))


def get_dataset_root(source_path: str, *, is_file: bool) -> str:
    """Return the directory that the labels of `source_path` may reference, in addition to the image root."""
    if not is_file:
        return source_path
    directory = get_parent(source_path)
    return get_parent(directory) if get_basename(directory).lower() in _LABEL_DIRECTORY_NAMES else directory


def detect_formats(file_index: FileIndex, source_path: str) -> list[DetectedFormat]:
    """Return the formats of the file or directory `source_path`, the one to read first."""
    if source_path in file_index.file_sizes:
        detected_formats = [_detect_descriptor_format(source_path)]
    else:
        detected_formats = _find_formats(file_index)
    if not detected_formats:
        supported = ", ".join(f"{dataset_format.name} ({dataset_format.file_hint})" for dataset_format in FORMATS)
        empty_path = next((path for path, size in file_index.file_sizes.items() if not size), None)
        hint = f"; {empty_path} is empty" if empty_path else ""
        raise UserError(f"found no labels in {source_path}{hint}\nThe supported formats are {supported}.")
    if not file_index.image_paths:
        raise UserError(f"found no images in {file_index.roots[0]}\nPass the image directory as --images.")
    return detected_formats


def read_dataset(file_index: FileIndex, source_path: str, split_name: str | None = None) -> SourceDataset:
    """Read the first detected format, and report any others. With `split_name`, other splits may be omitted."""
    (dataset_format, paths, _), *ignored_formats = detect_formats(file_index, source_path)
    source = dataset_format.read_dataset(file_index, paths, split_name)
    if not source.samples:
        raise UserError(
            f"the {dataset_format.name} labels in {source_path} match none of the images in {file_index.roots[0]}\n"
            "Name each label file after its image, or pass the image directory as --images."
        )
    source.classes = list(dict.fromkeys(map(normalize_class_name, source.classes)))
    source.issues += file_index.find_converted_images()
    mentioned_paths = {issue.file for issue in source.issues} | {sample.label_path for sample in source.samples}
    for ignored in ignored_formats:
        if not ignored.format.is_fallback and mentioned_paths.isdisjoint(ignored.paths):
            message = f"the {dataset_format.name} labels were read, and these {ignored.format.name} labels were ignored"
            source.issues.append(DatasetIssue.from_code("other-format", ignored.paths[0], message))
    return source


def _detect_descriptor_format(path: str) -> DetectedFormat:
    for dataset_format in FORMATS:
        if path.lower().endswith(dataset_format.descriptor_suffixes):
            return DetectedFormat(dataset_format, [path])
    suffixes = ", ".join(suffix for dataset_format in FORMATS for suffix in dataset_format.descriptor_suffixes)
    raise UserError(f"{path} does not describe a dataset; pass its directory, or a file that ends in one of {suffixes}")


def _find_formats(file_index: FileIndex) -> list[DetectedFormat]:
    """Sort the formats by their distance from the root, with the sparse ones last."""
    detected_formats: list[DetectedFormat] = []
    for dataset_format in FORMATS:
        if dataset_format.is_fallback and not all(detected.is_sparse for detected in detected_formats):
            continue
        if paths := dataset_format.find_files(file_index):
            is_sparse = dataset_format.has_file_per_image and 2 * len(paths) < len(file_index.image_paths)
            detected_formats.append(DetectedFormat(dataset_format, paths, is_sparse))
    return sorted(
        detected_formats, key=lambda detected: (detected.is_sparse, detected.format.is_fallback, detected.depth)
    )
