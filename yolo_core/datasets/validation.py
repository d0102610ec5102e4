"""Validate the annotations of one image against that image, and keep, repair or reject them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from yolo_core.datasets.issues import DatasetIssue, InvalidSampleError
from yolo_core.datasets.records import BoxAnnotation, ImageAnnotations, Sample, normalize_class_name
from yolo_core.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, ImageError, ImageGeometry, verify_image

MAX_BOXES_PER_IMAGE = 10_000
_CLIPPING_TOLERANCE_PIXELS = 0.05  # a smaller overshoot is a rounding error, and is clipped without an issue
_MIN_BOX_SIDE_PIXELS = 0.005
_ASPECT_RATIO_TOLERANCE = 0.02  # relative; a larger difference cannot come from resizing


class ValidatedSample(NamedTuple):
    """A decodable image and its valid boxes. `image_size` and `boxes` are in pixels after EXIF orientation."""

    encoded_image: bytes
    image_size: tuple[int, int]
    """Width and height."""
    boxes: list[BoxAnnotation]
    issues: list[DatasetIssue]


def validate_sample(sample: Sample, read_file: Callable[[str], bytes]) -> ValidatedSample | DatasetIssue:
    """Read and validate a sample. Return it, or the reason to reject it."""
    try:
        return sample.rejection or _load_sample(sample, read_file)
    except InvalidSampleError as error:
        return error.issue


def _load_sample(sample: Sample, read_file: Callable[[str], bytes]) -> ValidatedSample:
    if sample.image_path.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES):  # Pillow would decode a raw file's thumbnail
        message = f"this image type is not supported; convert it to one of {', '.join(IMAGE_SUFFIXES)}"
        raise InvalidSampleError("bad-image", sample.image_path, message)
    label_path = sample.label_path or sample.image_path  # where issues are reported
    annotations = sample.annotations
    if not isinstance(annotations, ImageAnnotations):
        parse_label_file = annotations
        annotations = parse_label_file(_read_or_reject(read_file, label_path, "bad-label"), label_path)
    if len(annotations.boxes) > MAX_BOXES_PER_IMAGE:
        message = f"{sample.name} has {len(annotations.boxes):,} boxes, and the limit is {MAX_BOXES_PER_IMAGE:,}"
        raise InvalidSampleError("too-many-boxes", label_path, message)

    encoded_image = _read_or_reject(read_file, sample.image_path, "bad-image")
    try:
        geometry = verify_image(encoded_image)
    except ImageError as error:
        message = str(error) if encoded_image else "the file is empty"
        raise InvalidSampleError("bad-image", sample.image_path, message) from None

    issues = list(annotations.issues)
    if not sample.label_path:
        message = "the image has no label file, so it is used as background"
        issues.append(DatasetIssue.from_code("missing-label", label_path, message))
    boxes = _to_oriented_pixels(annotations, geometry, sample.name, label_path, issues)
    boxes = _sanitize_boxes(boxes, geometry.oriented_size, sample.name, label_path, issues)
    return ValidatedSample(encoded_image, geometry.oriented_size, boxes, issues)


def _read_or_reject(read_file: Callable[[str], bytes], path: str, issue_code: str) -> bytes:
    """Any other OSError propagates: a storage outage must fail the job, not shrink the dataset."""
    try:
        return read_file(path)
    except (FileNotFoundError, PermissionError) as error:
        raise InvalidSampleError(issue_code, path, f"cannot read the file: {error}") from None


def _to_oriented_pixels(
    annotations: ImageAnnotations, geometry: ImageGeometry, image_name: str, label_path: str, issues: list[DatasetIssue]
) -> list[BoxAnnotation]:
    """Convert boxes to pixels of the EXIF-oriented image, which is assumed unless the declared size differs."""
    if not annotations.boxes:
        return []
    width, height = geometry.oriented_size
    declared_size = annotations.declared_size
    if declared_size and not all(0 < side < math.inf for side in declared_size):
        declared_size = None

    is_orientation_ambiguous = not declared_size or geometry.stored_size == geometry.oriented_size
    if geometry.orientation != 1 and is_orientation_ambiguous:
        message = f"{image_name} has EXIF orientation {geometry.orientation}; its boxes are assumed to follow it"
        issues.append(DatasetIssue.from_code("exif-rotation", label_path, message))

    if annotations.is_normalized:
        return [_scale_box(box, width, height) for box in annotations.boxes]
    if not declared_size or declared_size == geometry.oriented_size:
        return list(annotations.boxes)
    if declared_size == geometry.stored_size:
        message = f"{image_name} was labeled before its EXIF rotation, so its boxes were rotated with it"
        issues.append(DatasetIssue.from_code("turned-boxes", label_path, message))
        return [box._replace(corners=geometry.orient_box(box.corners)) for box in annotations.boxes]

    declared_width, declared_height = declared_size
    scale_x, scale_y = width / declared_width, height / declared_height
    message = f"{image_name} is {width}×{height}, but is declared as {declared_width:g}×{declared_height:g}"
    if not math.isclose(scale_x, scale_y, rel_tol=_ASPECT_RATIO_TOLERANCE):
        raise InvalidSampleError("wrong-size", label_path, message)
    issues.append(DatasetIssue.from_code("scaled-boxes", label_path, f"{message}, so its boxes were scaled"))
    return [_scale_box(box, scale_x, scale_y) for box in annotations.boxes]


def _scale_box(box: BoxAnnotation, scale_x: float, scale_y: float) -> BoxAnnotation:
    x1, y1, x2, y2 = box.corners
    corners = x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y
    return box._replace(corners=corners, area=box.area and box.area * scale_x * scale_y)


def _sanitize_boxes(
    boxes: list[BoxAnnotation],
    image_size: tuple[int, int],
    image_name: str,
    label_path: str,
    issues: list[DatasetIssue],
) -> list[BoxAnnotation]:
    """Order the corners, clip to the image, drop empty and duplicate boxes, and fill in missing areas."""
    width, height = image_size

    def format_message(box: BoxAnnotation, problem: str) -> str:
        corners = ", ".join(f"{value:g}" for value in box.corners)
        return f"the {normalize_class_name(box.class_name)} at ({corners}) in {image_name} {problem}"

    def report_repair(code: str, box: BoxAnnotation, problem: str) -> None:
        issues.append(DatasetIssue.from_code(code, label_path, format_message(box, problem), box.line))

    def create_error(code: str, box: BoxAnnotation, problem: str) -> InvalidSampleError:
        return InvalidSampleError(code, label_path, format_message(box, problem), box.line)

    unique_boxes: dict[object, BoxAnnotation] = {}
    for box in boxes:
        x1, y1, x2, y2 = box.corners
        if not math.isfinite(x1 + y1 + x2 + y2):
            raise create_error("not-finite", box, "contains NaN or infinity, likely from a division by 0")
        if x1 > x2 or y1 > y2:
            report_repair("swapped-corners", box, "had its corners swapped")
            x1, x2 = sorted((x1, x2))
            y1, y2 = sorted((y1, y2))
        if min(x2 - x1, y2 - y1) < _MIN_BOX_SIDE_PIXELS:
            report_repair("empty-box", box, "has no area, and was dropped")
            continue
        if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
            raise create_error("box-outside", box, f"is outside the {width}×{height} image")
        if max(-x1, -y1, x2 - width, y2 - height) > _CLIPPING_TOLERANCE_PIXELS:
            report_repair("clipped-box", box, f"was clipped to {width}×{height}")
        corners = x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)

        class_name = normalize_class_name(box.class_name)
        if not class_name:
            raise create_error("bad-label", box._replace(class_name="box"), "has an empty class name")
        key = (class_name, corners, box.is_crowd)
        if key in unique_boxes:
            report_repair("repeated-box", box, "is a duplicate, and was dropped")
            continue
        area = box.area if box.area and 0 < box.area < math.inf else (x2 - x1) * (y2 - y1)
        unique_boxes[key] = box._replace(class_name=class_name, corners=corners, area=area)

    valid_boxes = list(unique_boxes.values())
    if valid_boxes and max(image_size) > 1 and all(max(box.corners) <= 1 for box in valid_boxes):
        raise create_error("bad-label", boxes[0], "has coordinates from 0 to 1, but pixels are expected")
    return valid_boxes
