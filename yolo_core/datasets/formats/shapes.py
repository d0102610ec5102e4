"""Convert the shapes that labeling tools draw to axis-aligned boxes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from yolo_core.datasets.issues import DatasetIssue, InvalidSampleError
from yolo_core.datasets.records import BoxAnnotation, ImageAnnotations

type Corners = tuple[float, float, float, float]


class Shape(NamedTuple):
    type_name: str
    class_name: str
    corners: Corners | None
    """None for a shape that encloses no object, such as a point or a line."""
    line: int | None = None
    group_id: int | str | None = None
    """Shared by the parts of one object."""
    is_crowd: bool = False
    is_difficult: bool = False


def compute_bounds(coordinates: Sequence[float]) -> Corners:
    """Return the bounds of the points x, y, x, y and so on."""
    if any(map(math.isnan, coordinates)):  # min and max would skip it
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def compute_corners(center_x: float, center_y: float, width: float, height: float) -> Corners:
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2


def compute_rotated_bounds(corners: Corners, degrees: float, *, is_ellipse: bool = False) -> Corners:
    """Return the bounds of a box, or of the ellipse inscribed in it, after a rotation about its center."""
    if degrees % 180 == 0:
        return corners
    x1, y1, x2, y2 = corners
    width, height = abs(x2 - x1), abs(y2 - y1)
    angle = math.radians(degrees % 180)
    cosine, sine = abs(math.cos(angle)), math.sin(angle)
    if is_ellipse:
        size = math.hypot(width * cosine, height * sine), math.hypot(width * sine, height * cosine)
    else:
        size = width * cosine + height * sine, width * sine + height * cosine
    return compute_corners((x1 + x2) / 2, (y1 + y2) / 2, *size)


def convert_shapes(shapes: Iterable[Shape], declared_size: tuple[float, float], path: str) -> ImageAnnotations:
    """Return one box per object. An image whose shapes all lack a box is rejected, not used as background."""
    boxes: dict[object, BoxAnnotation] = {}
    issues = []
    for index, shape in enumerate(shapes):
        if shape.corners is None:
            message = f"the {shape.type_name} labeled {shape.class_name!r} gives no box"
            issues.append(DatasetIssue.from_code("unused-shape", path, message, shape.line))
            continue
        key = index if shape.group_id is None else (shape.class_name, shape.group_id)
        corners = compute_bounds(boxes[key].corners + shape.corners) if key in boxes else shape.corners
        boxes[key] = BoxAnnotation(shape.class_name, corners, shape.line, shape.is_crowd, shape.is_difficult)
    if issues and not boxes:
        message = f"{issues[0].message}, and the image has no rectangle or polygon"
        raise InvalidSampleError("bad-label", path, message, issues[0].line)
    return ImageAnnotations(list(boxes.values()), declared_size, issues=issues)
