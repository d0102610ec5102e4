"""YOLO label files: one row per object, with a class id and normalized coordinates."""

import itertools
import math
from collections.abc import Mapping, Sequence

from yolo_core.datasets.file_index import decode_lines
from yolo_core.datasets.formats.shapes import compute_bounds, compute_corners
from yolo_core.datasets.formats.yolo_rows import BOX_FIELD_COUNT, Row, RowLayout, classify_rows
from yolo_core.datasets.issues import DatasetIssue, InvalidSampleError
from yolo_core.datasets.records import BoxAnnotation, ImageAnnotations

_MAX_NORMALIZED_COORDINATE = 2  # labeling tools exceed 1 slightly; a larger value must be in pixels
_DOTA_FIELD_COUNT = 10
_POLYGON_LAYOUTS = (RowLayout.POLYGON, RowLayout.DOUBTFUL_TRIANGLE)
_ISSUE_BY_LAYOUT = {
    RowLayout.SCORED_TRACK: ("extra-fields", "the score and the track id after the box were ignored"),
    RowLayout.FLAGGED_KEYPOINTS: ("extra-fields", "the keypoints after the box were ignored"),
    RowLayout.SEVERAL_BOXES: ("extra-fields", "the line was read as several boxes"),
    RowLayout.DOUBTFUL_TRIANGLE: ("ambiguous-row", "read as a triangle, but it may be a box with scores or a keypoint"),
}
_REJECTION_BY_LAYOUT = {
    RowLayout.SCORE: "6 fields; the sixth is no track id and may be a score, so remove it if these are labels",
    RowLayout.TRACK_OR_TRIANGLE: "7 fields are a triangle, or a box with a score and a track id; keep only the box",
    RowLayout.KEYPOINTS: "the fields after the box look like keypoints, not a polygon; set `kpt_shape` in data.yaml",
    RowLayout.UNKNOWN: "{field_count} fields, not `class x y width height` or a polygon; remove scores or keypoints",
}


def parse_yolo_labels(
    data: bytes, path: str, *, class_names: Mapping[int, str], has_keypoints: bool = False
) -> ImageAnnotations:
    """Parse rows of boxes or polygons. With `has_keypoints`, the fields after each box are ignored."""
    try:
        lines = decode_lines(data)
    except UnicodeDecodeError:
        raise InvalidSampleError("bad-label", path, "not UTF-8 text") from None
    max_field_count = BOX_FIELD_COUNT if has_keypoints else None
    rows = [_parse_row(_split_fields(text)[:max_field_count], path, line) for line, text in lines if text[0] != "#"]
    if all(len(values) == BOX_FIELD_COUNT for _, _, values in rows):
        boxes = [_create_box(values, class_names, path, line) for line, _, values in rows]
        return ImageAnnotations(boxes, is_normalized=True)
    return _convert_mixed_rows(rows, class_names, path)


def _convert_mixed_rows(rows: Sequence[Row], class_names: Mapping[int, str], path: str) -> ImageAnnotations:
    boxes = []
    issues: dict[RowLayout, DatasetIssue] = {}  # one per file is enough
    for row, layout in zip(rows, classify_rows(rows), strict=True):
        if layout in _REJECTION_BY_LAYOUT:
            message = _REJECTION_BY_LAYOUT[layout].format(field_count=len(row.values))
            raise InvalidSampleError("bad-label", path, message, row.line)
        if layout in _ISSUE_BY_LAYOUT:
            code, message = _ISSUE_BY_LAYOUT[layout]
            issues.setdefault(layout, DatasetIssue.from_code(code, path, message, row.line))
        boxes += [_create_box(values, class_names, path, row.line) for values in _split_objects(row, layout)]
    return ImageAnnotations(boxes, is_normalized=True, issues=list(issues.values()))


def _split_fields(text: str) -> list[str]:
    """Commas are decimal separators if the row has enough fields without them, and field separators otherwise."""
    fields = text.replace(";", " ").split()
    if "," not in text:
        return fields
    if len(fields) >= BOX_FIELD_COUNT and not any(field.endswith(",") for field in fields):
        return [field.replace(",", ".") for field in fields]
    return " ".join(fields).replace(",", " ").split()


def _parse_row(fields: list[str], path: str, line: int) -> Row:
    try:
        values = list(map(float, fields))
    except ValueError:
        hint = "; rotated boxes in DOTA format are not supported" if len(fields) == _DOTA_FIELD_COUNT else ""
        message = f"`{' '.join(fields[:9])}` has a non-numeric field{hint}"
        raise InvalidSampleError("bad-label", path, message, line) from None
    if not math.isfinite(sum(values)):
        message = "NaN or infinity, likely from a division by an image size of 0"
        raise InvalidSampleError("not-finite", path, message, line)
    return Row(line, fields, values)


def _split_objects(row: Row, layout: RowLayout) -> list[Sequence[float]]:
    """Return the class id and the coordinates of each object in `row`."""
    if layout in _POLYGON_LAYOUTS:
        return [row.values]
    if layout is RowLayout.SEVERAL_BOXES:
        return list(itertools.batched(row.values, BOX_FIELD_COUNT))
    return [row.values[:BOX_FIELD_COUNT]]


def _create_box(values: Sequence[float], class_names: Mapping[int, str], path: str, line: int) -> BoxAnnotation:
    class_id, *coordinates = values
    if not class_id.is_integer():
        message = f"the first field must be an integer class id, but is {class_id:g}"
        raise InvalidSampleError("bad-label", path, message, line)
    if class_id not in class_names:
        is_one_based = class_id == len(class_names)
        cause = "the ids are likely 1-based, but must start at 0" if is_one_based else "a name is missing"
        message = f"class {class_id:g} is not among the {len(class_names)} names: {cause}"
        raise InvalidSampleError("unknown-class", path, message, line)
    largest_coordinate = max(coordinates, key=abs)
    if abs(largest_coordinate) > _MAX_NORMALIZED_COORDINATE:
        message = f"{largest_coordinate:g} is likely in pixels, but coordinates from 0 to 1 are expected"
        raise InvalidSampleError("pixel-coordinates", path, message, line)

    corners = compute_corners(*coordinates) if len(values) == BOX_FIELD_COUNT else compute_bounds(coordinates)
    return BoxAnnotation(class_names[int(class_id)], corners, line)
