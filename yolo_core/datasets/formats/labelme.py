"""LabelMe label files: one JSON file of shapes per image."""

import math
from typing import NotRequired, TypedDict

from pydantic import ConfigDict, TypeAdapter, with_config

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats.json_document import parse_json
from yolo_core.datasets.formats.shapes import Corners, Shape, compute_bounds, compute_corners, convert_shapes
from yolo_core.datasets.issues import InvalidSampleError
from yolo_core.datasets.paths import get_parent, get_stem, sample_evenly
from yolo_core.datasets.records import ImageAnnotations

_UNBOUNDED_SHAPE_TYPES = ("line", "linestrip", "point", "points")
_SEGMENT_SHAPE_TYPES = ("mask", "polygon")  # an occluded object may consist of several
_IGNORE_LABEL = "__ignore__"


class _Shape(TypedDict):
    label: str
    points: list[tuple[float, float]]
    shape_type: NotRequired[str | None]
    group_id: NotRequired[int | str | None]
    difficult: NotRequired[bool | None]


@with_config(ConfigDict(coerce_numbers_to_str=True))
class _Document(TypedDict):
    shapes: list[_Shape]
    imageWidth: NotRequired[float | None]
    imageHeight: NotRequired[float | None]


_DOCUMENT_SCHEMA = TypeAdapter(_Document)


def find_labelme_files(file_index: FileIndex) -> list[str]:
    """If a sample of the JSON files named after an image is LabelMe, return all those in their directories."""
    json_paths = file_index.list_files(".json")
    named_paths = [path for path in json_paths if get_stem(path) in file_index.images_by_stem]
    # Without images, the files are still detected, so that the error asks for --images.
    probed_paths = sample_evenly(named_paths if file_index.image_paths else json_paths)
    if not any(b'"shapes"' in file_index.read_file(path) for path in probed_paths):
        return []
    label_directories = set(map(get_parent, named_paths or json_paths))
    return [path for path in json_paths if get_parent(path) in label_directories]


def parse_labelme_labels(data: bytes, path: str) -> ImageAnnotations:
    """Parse one JSON file into boxes in pixels. An empty file has no boxes."""
    if not data.strip():
        return ImageAnnotations()
    document = parse_json(data, path, _DOCUMENT_SCHEMA)
    shapes = [_parse_shape(shape, index, path) for index, shape in enumerate(document["shapes"])]
    declared_size = (document.get("imageWidth") or 0, document.get("imageHeight") or 0)
    return convert_shapes(shapes, declared_size, path)


def _parse_shape(shape: _Shape, index: int, path: str) -> Shape:
    shape_type, points = shape.get("shape_type") or "polygon", shape["points"]
    if shape_type in _UNBOUNDED_SHAPE_TYPES or shape["label"] == _IGNORE_LABEL:
        return Shape(shape_type, shape["label"], corners=None)
    if len(points) < 2:
        message = f"shapes[{index}]: a {shape_type} needs at least 2 points, but has {len(points)}"
        raise InvalidSampleError("bad-label", path, message)
    return Shape(
        shape_type,
        shape["label"],
        _compute_shape_bounds(shape_type, points),
        group_id=shape.get("group_id") if shape_type in _SEGMENT_SHAPE_TYPES else None,
        is_difficult=bool(shape.get("difficult")),
    )


def _compute_shape_bounds(shape_type: str, points: list[tuple[float, float]]) -> Corners:
    if shape_type == "circle":
        center, perimeter_point = points[:2]
        diameter = 2 * math.dist(center, perimeter_point)
        return compute_corners(*center, diameter, diameter)
    return compute_bounds([coordinate for point in points for coordinate in point])
