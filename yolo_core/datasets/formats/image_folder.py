"""The ImageFolder layout for classification: SPLIT/CLASS/IMAGE or CLASS/IMAGE.

It is not in `FORMATS`, because any directory of images would match it. The task selects it.
"""

import re

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.paths import SPLIT_ALIASES
from yolo_core.datasets.records import BoxAnnotation, ImageAnnotations, Sample, SourceDataset, normalize_class_name
from yolo_core.errors import UserError

_LAYOUT_HINT = "Arrange the images as train/CLASS/* and val/CLASS/*, or as CLASS/*."


def read_image_folder(file_index: FileIndex) -> SourceDataset:
    """Label each image with one box of its class that covers the whole image."""
    components_by_directory = {
        directory: file_index.get_relative_path(directory).split("/") for directory in file_index.images_by_directory
    }
    has_splits = any(
        len(components) > 1 and _parse_split_name(components[0]) for components in components_by_directory.values()
    )
    source = SourceDataset(issues=file_index.find_converted_images())
    classes = set()
    for directory, image_paths in file_index.images_by_directory.items():
        top_name, *nested_names = components_by_directory[directory]
        if has_splits:
            split, class_name = _parse_split_name(top_name), nested_names[0] if nested_names else ""
        else:
            split, class_name = None, top_name
        class_name = normalize_class_name(class_name)
        if split in ("train", "val") and not class_name:
            raise UserError(f"{directory} contains images that are in no class directory\n{_LAYOUT_HINT}")
        if not class_name or (has_splits and not split):
            message = f"images skipped as in no class: {len(image_paths)}"
            source.issues.append(DatasetIssue.from_code("unused-images", directory, message))
            continue
        classes.add(class_name)
        annotations = ImageAnnotations([BoxAnnotation(class_name, (0, 0, 1, 1))], is_normalized=True)
        source.samples += [
            Sample(split, path, file_index.get_relative_path(path), directory, annotations) for path in image_paths
        ]
    if len(classes) < 2:
        raise UserError(
            f"{file_index.root} has {len(classes)} class directories, and a classifier needs at least 2\n{_LAYOUT_HINT}"
        )
    source.classes = sorted(classes)
    return source


def _parse_split_name(directory_name: str) -> str | None:
    """Accept a trailing number, as in `train2017`."""
    return SPLIT_ALIASES.get(re.sub(r"\d+$", "", directory_name.lower()))
