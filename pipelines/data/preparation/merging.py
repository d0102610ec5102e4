"""Keep one copy of an image that several sources or label files put in the same split."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from yolo_core.datasets.issues import DatasetIssue

_CORNER_TOLERANCE_PIXELS = 2  # formats round differently; this allows 1 pixel in each of the four coordinates

type _Row = dict[str, Any]


class _Box(NamedTuple):
    class_name: str
    corners: list[float]
    is_crowd: bool
    is_difficult: bool
    area: float

    def has_same_corners(self, other: "_Box") -> bool:
        return math.dist(self.corners, other.corners) <= _CORNER_TOLERANCE_PIXELS


def merge_duplicates(rows: pa.Table, *, keep_copies_within_source: bool) -> tuple[pa.Table, list[DatasetIssue]]:
    """Merge each row into the first one of its split with the same bytes.

    With `keep_copies_within_source`, separate files of one source stay: users copy images to oversample them.
    """
    groups = defaultdict(list)
    for row_index, key in enumerate(zip(rows["split"].to_pylist(), rows["digest"].to_pylist(), strict=True)):
        groups[key].append(row_index)
    duplicate_groups = [group for group in groups.values() if len(group) > 1]
    if not duplicate_groups:
        return rows, []

    row_indices = [row_index for group in duplicate_groups for row_index in group]
    row_by_index = dict(zip(row_indices, rows.take(row_indices).to_pylist(), strict=True))
    issues = []
    for group in duplicate_groups:
        first_row = row_by_index[group[0]]
        kept_rows = {first_row["path"]: first_row}
        for row_index in group[1:]:
            row = row_by_index[row_index]
            is_kept_copy = keep_copies_within_source and row["source_index"] == first_row["source_index"]
            if is_kept_copy and row["path"] not in kept_rows:
                kept_rows[row["path"]] = row
            else:
                issues.append(_merge_row(kept_rows.get(row["path"], first_row), row_by_index.pop(row_index)))

    unchanged_indices = np.setdiff1d(np.arange(len(rows)), row_indices)
    merged_rows = pa.Table.from_pylist(list(row_by_index.values()), rows.schema)
    original_order = np.argsort(np.concatenate([unchanged_indices, list(row_by_index)]))
    return pa.concat_tables([rows.take(unchanged_indices), merged_rows]).take(original_order), issues


def _merge_row(kept_row: _Row, duplicate_row: _Row) -> DatasetIssue:
    """Add to `kept_row` the objects of classes that only `duplicate_row` labels, which would else be background."""
    kept_boxes, duplicate_boxes = _get_boxes(kept_row), _get_boxes(duplicate_row)
    if _contains_boxes(kept_boxes, duplicate_boxes) and _contains_boxes(duplicate_boxes, kept_boxes):
        message = f"it has the same bytes and labels as {kept_row['path']}, so one copy was kept"
        return DatasetIssue.from_code("repeated-image", duplicate_row["path"], message)

    added_boxes = [
        box
        for box in duplicate_boxes
        if not any(box.class_name == kept.class_name or box.has_same_corners(kept) for kept in kept_boxes)
    ]
    for box in added_boxes:
        _append_box(kept_row, box)
    message = (
        f"it has conflicting labels in {kept_row['label_path']} and {duplicate_row['label_path']}; "
        "one copy was kept, with the labels of the first"
    )
    if added_boxes:
        message += f" and the {', '.join(sorted({box.class_name for box in added_boxes}))} boxes of the second"
    return DatasetIssue.from_code("labelled-twice", duplicate_row["path"], message)


def _contains_boxes(boxes: list[_Box], other_boxes: list[_Box]) -> bool:
    return boxes == other_boxes or all(
        any(box.class_name == other.class_name and box.has_same_corners(other) for box in boxes)
        for other in other_boxes
    )


def _get_boxes(row: _Row) -> list[_Box]:
    corners = np.reshape(row["boxes"], (-1, 4)).tolist()
    columns = row["classes"], corners, row["crowd"], row["difficult"], row["areas"]
    return [_Box(*values) for values in zip(*columns, strict=True)]


def _append_box(row: _Row, box: _Box) -> None:
    row["classes"].append(box.class_name)
    row["boxes"] += box.corners
    row["crowd"].append(box.is_crowd)
    row["difficult"].append(box.is_difficult)
    row["areas"].append(box.area)
