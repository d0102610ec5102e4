"""Decide what the fields of a YOLO row mean. Any odd number of fields above five is also a valid polygon."""

import itertools
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from yolo_core.datasets.formats.shapes import compute_corners

BOX_FIELD_COUNT = 5  # class id, center x, center y, width, height
_TRIANGLE_FIELD_COUNT = 7
_MIN_UNAMBIGUOUS_ID = 2  # 0 and 1 are also coordinates
_IMAGE_MARGIN = 0.02  # how far a plausible box may exceed the image
_KEYPOINT_MARGIN = 0.1  # how far a keypoint may lie outside its box, relative to the box size

type _Point = tuple[float, float]


class Row(NamedTuple):
    line: int
    fields: Sequence[str]
    values: Sequence[float]


class RowLayout(Enum):
    BOX = auto()
    """With an optional track id."""
    POLYGON = auto()
    SEVERAL_BOXES = auto()
    SCORE = auto()
    SCORED_TRACK = auto()
    TRACK_OR_TRIANGLE = auto()
    DOUBTFUL_TRIANGLE = auto()
    FLAGGED_KEYPOINTS = auto()
    """Each keypoint has a visibility flag, which no polygon resembles."""
    KEYPOINTS = auto()
    UNKNOWN = auto()


def classify_rows(rows: Sequence[Row]) -> list[RowLayout]:
    """Return the layout of each row. A row that is ambiguous by itself follows the other rows of its file."""
    layouts = list(map(_classify_row, rows))
    polygon_rows = [row for row, layout in zip(rows, layouts, strict=True) if layout is RowLayout.POLYGON]
    replacements = {}
    if RowLayout.SCORED_TRACK in layouts:
        replacements[RowLayout.TRACK_OR_TRIANGLE] = RowLayout.SCORED_TRACK
    elif any(len(row.values) > _TRIANGLE_FIELD_COUNT for row in polygon_rows):
        replacements[RowLayout.TRACK_OR_TRIANGLE] = RowLayout.POLYGON

    if len({len(row.values) for row in polygon_rows}) == 1:  # polygons vary in length, and extra columns do not
        if len(polygon_rows[0].values) > _TRIANGLE_FIELD_COUNT:
            if _has_keypoints(polygon_rows):
                replacements[RowLayout.POLYGON] = RowLayout.KEYPOINTS
        elif all(_is_plausible_box(row.values[:BOX_FIELD_COUNT]) for row in polygon_rows):
            replacements[RowLayout.POLYGON] = RowLayout.DOUBTFUL_TRIANGLE
    return [replacements.get(layout, layout) for layout in layouts] if replacements else layouts


def _classify_row(row: Row) -> RowLayout:
    field_count = len(row.values)
    if field_count == BOX_FIELD_COUNT:
        return RowLayout.BOX
    if field_count < BOX_FIELD_COUNT:
        return RowLayout.UNKNOWN
    if field_count == BOX_FIELD_COUNT + 1:
        return RowLayout.BOX if row.values[-1].is_integer() else RowLayout.SCORE
    is_polygon_length = field_count % 2 == 1
    if not _is_plausible_box(row.values[:BOX_FIELD_COUNT]):
        return RowLayout.POLYGON if is_polygon_length else RowLayout.UNKNOWN

    extra_values = row.values[BOX_FIELD_COUNT:]
    if field_count == _TRIANGLE_FIELD_COUNT:
        if any(value.is_integer() and not -1 < value < _MIN_UNAMBIGUOUS_ID for value in extra_values):
            return RowLayout.SCORED_TRACK
        if any(field.isdigit() for field in row.fields[BOX_FIELD_COUNT:]):
            return RowLayout.TRACK_OR_TRIANGLE
    if field_count % BOX_FIELD_COUNT == 0 and all(
        map(_is_plausible_box, itertools.batched(row.values, BOX_FIELD_COUNT))
    ):
        return RowLayout.SEVERAL_BOXES
    flags = set(extra_values[2::3])
    has_flags = len(extra_values) % 3 == 0 and flags <= {0, 1, 2}
    if has_flags and (2 in flags or not is_polygon_length or _encloses_keypoints(row, stride=3)):
        return RowLayout.FLAGGED_KEYPOINTS
    has_only_coordinates = max(extra_values) < _MIN_UNAMBIGUOUS_ID
    return RowLayout.POLYGON if is_polygon_length and has_only_coordinates else RowLayout.UNKNOWN


def _is_plausible_box(values: Sequence[float]) -> bool:
    class_id, *coordinates = values
    x1, y1, x2, y2 = compute_corners(*coordinates)
    return class_id.is_integer() and x1 < x2 and y1 < y2 and max(-x1, -y1, x2 - 1, y2 - 1) <= _IMAGE_MARGIN


def _has_keypoints(rows: Sequence[Row]) -> bool:
    """Whether every row is a box around its points, and one of them would be an implausible polygon."""
    # A stride of 3 skips the score of each keypoint.
    is_enclosed = any(all(_encloses_keypoints(row, stride) for row in rows) for stride in (2, 3))
    return is_enclosed and any(map(_is_implausible_polygon, rows))


def _encloses_keypoints(row: Row, stride: int) -> bool:
    extra_values = row.values[BOX_FIELD_COUNT:]
    if len(extra_values) % stride > 1 or not _is_plausible_box(row.values[:BOX_FIELD_COUNT]):
        return False
    points = zip(extra_values[::stride], extra_values[1::stride], strict=False)
    return all(_is_in_box(point, row) for point in points if max(point) > 0)  # a hidden keypoint is at 0 or -1


def _is_in_box(point: _Point, row: Row) -> bool:
    center_x, center_y, width, height = row.values[1:BOX_FIELD_COUNT]
    max_offset = 0.5 + _KEYPOINT_MARGIN
    return abs(point[0] - center_x) <= max_offset * width and abs(point[1] - center_y) <= max_offset * height


def _is_implausible_polygon(row: Row) -> bool:
    """Read as a vertex, the size of a box lies apart from the other vertices, or its edges cross the outline."""
    vertices = list(zip(row.values[1::2], row.values[2::2], strict=True))
    if not _is_in_box(vertices[1], row):
        return True
    edges = list(itertools.pairwise([*vertices, vertices[0]]))
    return any(_is_crossing(size_edge, edge) for size_edge in edges[:2] for edge in edges)


def _is_crossing(first_edge: tuple[_Point, _Point], second_edge: tuple[_Point, _Point]) -> bool:
    def is_straddling(edge: tuple[_Point, _Point], points: tuple[_Point, _Point]) -> bool:
        (x1, y1), (x2, y2) = edge
        first_side, second_side = ((x2 - x1) * (y - y1) - (y2 - y1) * (x - x1) for x, y in points)
        return first_side * second_side < 0

    return is_straddling(first_edge, second_edge) and is_straddling(second_edge, first_edge)
