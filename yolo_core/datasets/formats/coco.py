"""COCO and LVIS: one JSON file per split, which lists the images, categories and boxes."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import BeforeValidator, ConfigDict, TypeAdapter, with_config

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats.descriptors import (
    probe_descriptor_files,
    reject_ambiguous_images,
    validate_disjoint_files,
)
from yolo_core.datasets.formats.json_document import parse_json
from yolo_core.datasets.formats.shapes import compute_rotated_bounds
from yolo_core.datasets.issues import DatasetIssue, InvalidSampleError
from yolo_core.datasets.paths import get_basename, get_components
from yolo_core.datasets.records import BoxAnnotation, ImageAnnotations, Sample, SourceDataset, normalize_class_name
from yolo_core.errors import UserError


class _Image(TypedDict):
    id: int | str
    file_name: NotRequired[str | None]
    coco_url: NotRequired[Any]
    width: NotRequired[float | None]
    height: NotRequired[float | None]


class _Annotation(TypedDict):
    image_id: int | str
    category_id: int
    bbox: NotRequired[Any]  # validated later, so that an invalid bbox rejects only its image
    area: NotRequired[float | None]
    iscrowd: NotRequired[bool | None]
    difficult: NotRequired[bool | None]
    ignore: NotRequired[bool | None]
    caption: NotRequired[Any]
    attributes: NotRequired[Any]


class _Category(TypedDict):
    id: int
    name: str
    supercategory: NotRequired[str | None]


@with_config(ConfigDict(coerce_numbers_to_str=True))
class _Document(TypedDict):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: NotRequired[Annotated[list[_Category], BeforeValidator(lambda value: value or [])]]


def find_coco_files(file_index: FileIndex) -> list[str]:
    """Prefer `instances*.json`, which the official release stores beside caption and keypoint files."""
    json_paths = file_index.list_files(".json")
    if instances_paths := [path for path in json_paths if get_basename(path).startswith("instances")]:
        return instances_paths
    return probe_descriptor_files(file_index, ".json", [b'"images"', b'"annotations"'])


def read_coco_dataset(file_index: FileIndex, paths: Sequence[str], split_name: str | None) -> SourceDataset:
    """Read the JSON files `paths`. If `split_name` has files of its own, the others are not parsed."""
    split_by_path = file_index.infer_descriptor_splits(paths)
    required_paths = [path for path in paths if split_name and split_by_path[path] == split_name] or paths
    source = SourceDataset()
    # The train files come first, so that they determine the class order.
    for path in sorted(required_paths, key=lambda path: split_by_path[path] != "train"):
        split = split_by_path[path]
        document = _parse_document(file_index.read_file(path), path)
        category_ids = _get_category_ids(document)
        source.classes += [name for name in category_ids if name not in source.classes]
        if split == "val" or not source.category_ids:  # exported results are evaluated against the val file
            source.category_ids = category_ids
        source.samples += _create_samples(file_index, document, path, split, source.issues)
    validate_disjoint_files(source.samples)
    return source


def _parse_document(data: bytes, path: str) -> _Document:
    try:
        document = parse_json(data, path, TypeAdapter(_Document), _drop_segmentation)
    except InvalidSampleError as error:
        raise UserError(
            f"{error.issue.location}: {error.issue.message}\n"
            "A COCO file is an object with lists of images, annotations and categories. "
            "For LabelMe, pass the directory."
        ) from None
    annotations = document["annotations"]
    if annotations and not any("bbox" in annotation for annotation in annotations):
        content_type = "captions" if "caption" in annotations[0] else "annotations without a bbox"
        raise UserError(f"{path} contains {content_type}, not boxes; pass an instances file")
    return document


def _drop_segmentation(json_object: dict[str, Any]) -> dict[str, Any]:
    """Masks are about 90% of a large file, so each is freed as soon as it is parsed."""
    json_object.pop("segmentation", None)
    return json_object


def _get_category_ids(document: _Document) -> dict[str, int]:
    """Return the id of each class name, sorted by id, without the unused parent category that Roboflow adds."""
    categories = sorted(document.get("categories", []), key=lambda category: category["id"])
    used_ids = {annotation["category_id"] for annotation in document["annotations"]}
    hierarchy = {(category["name"], category.get("supercategory")) for category in categories}
    self_parent_names = {name for name, parent_name in hierarchy if name == parent_name}
    parent_names = {parent_name for _, parent_name in hierarchy} - self_parent_names
    category_ids: dict[str, int] = {}
    for category in categories:
        name = category["name"]
        is_redundant = name in parent_names or name in category_ids
        if category["id"] in used_ids or not is_redundant:
            category_ids[name] = category["id"]
    return {normalize_class_name(name): category_id for name, category_id in category_ids.items()}


def _get_class_names(document: _Document, path: str) -> dict[int, str]:
    class_names: dict[int, str] = {}
    for category in document.get("categories", []):
        if not normalize_class_name(category["name"]):
            raise UserError(f"{path}: the category with the id {category['id']} has an empty name; name it")
        if class_names.setdefault(category["id"], category["name"]) != category["name"]:
            raise UserError(f"{path}: two categories have the id {category['id']}; make the ids unique")
    return class_names


def _create_samples(
    file_index: FileIndex, document: _Document, path: str, split: str | None, issues: list[DatasetIssue]
) -> list[Sample]:
    class_names = _get_class_names(document, path)
    annotations = document["annotations"]
    annotation_indices_by_image = defaultdict(list)
    for index, annotation in enumerate(annotations):
        annotation_indices_by_image[str(annotation["image_id"])].append(index)

    samples = []
    reference_by_id: dict[str, str] = {}
    for image in document["images"]:
        image_id, reference = str(image["id"]), _get_image_reference(image, path)
        first_reference = reference_by_id.setdefault(image_id, reference)
        if first_reference != reference:
            raise UserError(f"{path}: {first_reference} and {reference} share the id {image_id}; make the ids unique")
        try:
            image_path = file_index.find_image(reference, path, split)
            indices = annotation_indices_by_image.get(image_id, ())
            boxes = [_parse_box(annotations[index], index, class_names, path) for index in indices]
        except InvalidSampleError as error:
            samples.append(Sample.from_rejection(split, error.issue))
            continue
        declared_size = (image.get("width") or 0, image.get("height") or 0)
        sample = Sample(
            split=split or file_index.infer_split(image_path),
            image_path=image_path,
            name=file_index.get_relative_path(image_path),
            label_path=path,
            annotations=ImageAnnotations(boxes, declared_size),
            source_id=json.dumps(image["id"]),
        )
        samples.append(sample)

    for image_id in sorted(annotation_indices_by_image.keys() - reference_by_id.keys()):
        first_index = annotation_indices_by_image[image_id][0]
        message = f"annotations[{first_index}] has image_id {image_id}, which is not in `images`"
        issues.append(DatasetIssue.from_code("unused-label", path, message))
    return reject_ambiguous_images(samples, [str(sample.source_id) for sample in samples], path)


def _get_image_reference(image: _Image, path: str) -> str:
    """LVIS has only a URL, which ends in the COCO directory and the file name."""
    if file_name := image.get("file_name"):
        return file_name
    if isinstance(url := image.get("coco_url"), str):
        return "/".join(get_components(url.partition("?")[0])[-2:])
    raise UserError(f"{path}: the image with the id {image['id']} has no file_name or coco_url; add its file_name")


def _parse_box(annotation: _Annotation, index: int, class_names: Mapping[int, str], path: str) -> BoxAnnotation:
    category_id, bbox = annotation["category_id"], annotation.get("bbox")
    if category_id not in class_names:
        message = f"annotations[{index}]: no category has the id {category_id}"
        if category_id - 1 in class_names or category_id + 1 in class_names:
            message += "; the file may mix 0-based and 1-based ids"
        raise InvalidSampleError("unknown-class", path, message)
    try:
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else ())
    except (TypeError, ValueError):
        message = f"annotations[{index}]: bbox is {bbox}, not [x, y, width, height]"
        if isinstance(bbox, list) and len(bbox) == 5:
            message += "; rotated boxes are not supported"
        raise InvalidSampleError("bad-label", path, message) from None
    return BoxAnnotation(
        class_names[category_id],
        compute_rotated_bounds((x, y, x + width, y + height), _parse_rotation(annotation, index, path)),
        is_crowd=bool(annotation.get("iscrowd")),
        is_difficult=bool(annotation.get("difficult") or annotation.get("ignore")),
        area=annotation.get("area"),
    )


def _parse_rotation(annotation: _Annotation, index: int, path: str) -> float:
    """Return the angle in degrees that CVAT exports beside the unrotated box."""
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    try:
        return float(rotation or 0)
    except (TypeError, ValueError):
        message = f"annotations[{index}]: the rotation is {rotation!r}, not a number"
        raise InvalidSampleError("bad-label", path, message) from None
