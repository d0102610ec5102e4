"""The formats that have one label file per image. Labeling tools switch between them within one directory."""

import functools

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats import labelme, voc_xml, yolo_files
from yolo_core.datasets.formats.yolo_text import parse_yolo_labels
from yolo_core.datasets.issues import InvalidSampleError
from yolo_core.datasets.label_matching import LabelFiles, LabelMatcher
from yolo_core.datasets.paths import get_parent, get_stem
from yolo_core.datasets.records import ImageAnnotations, LabelParser
from yolo_core.errors import UserError


def create_label_matcher(file_index: FileIndex, main_files: LabelFiles, main_suffix: str) -> LabelMatcher:
    """Match `main_files`, and for the images that have none of them, the files of the other formats."""
    finders = {".xml": _find_xml_files, ".json": _find_json_files, ".txt": _find_text_files}
    other_files = [find_files(file_index) for suffix, find_files in finders.items() if suffix != main_suffix]
    return LabelMatcher(file_index, main_files, other_files)


def _find_xml_files(file_index: FileIndex) -> LabelFiles:
    if paths := voc_xml.find_voc_files(file_index):
        return LabelFiles(paths, voc_xml.parse_voc_labels)
    return _find_stray_files(file_index, ".xml")


def _find_json_files(file_index: FileIndex) -> LabelFiles:
    if paths := labelme.find_labelme_files(file_index):
        return LabelFiles(paths, labelme.parse_labelme_labels)
    return _find_stray_files(file_index, ".json")


def _find_text_files(file_index: FileIndex) -> LabelFiles:
    paths = yolo_files.find_label_files(file_index)
    return LabelFiles(paths, _create_yolo_parser(file_index) if paths else None)


def _find_stray_files(file_index: FileIndex, suffix: str) -> LabelFiles:
    """Return the files that are among the images or named after one."""
    paths = [
        path
        for path in file_index.list_files(suffix)
        if get_parent(path) in file_index.images_by_directory or get_stem(path) in file_index.images_by_stem
    ]
    return LabelFiles(paths, parser=None)


def _create_yolo_parser(file_index: FileIndex) -> LabelParser:
    """Missing class names reject only the images that need them, since the main format has its own."""
    try:
        return functools.partial(parse_yolo_labels, class_names=yolo_files.read_shared_class_names(file_index))
    except UserError as error:
        return functools.partial(_reject_unless_empty, message=str(error).replace("\n", ". "))


def _reject_unless_empty(data: bytes, path: str, *, message: str) -> ImageAnnotations:
    if data.strip():
        raise InvalidSampleError("bad-label", path, message)
    return ImageAnnotations()
