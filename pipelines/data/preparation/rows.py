"""The table of accepted images, from which the index of a prepared dataset is built."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.dataset import INDEX_SCHEMA

ROW_SCHEMA = pa.schema(
    [
        *(field for field in INDEX_SCHEMA if field.name != "labels"),
        ("classes", pa.list_(pa.string())),  # converted to labels once all classes are known
        ("source_index", pa.int32()),  # into `--data`
        ("path", pa.string()),
        ("label_path", pa.string()),  # `path`, if there is no label file
        ("digest", pa.binary()),  # SHA-256 of the source file
    ]
)


def filter_splits(rows: pa.Table, *split_names: str) -> pa.Table:
    return rows.filter(pc.field("split").isin(split_names))


def count_boxes_per_image(rows: pa.Table) -> np.ndarray:
    return np.asarray(pc.list_value_length(rows["classes"]), int)


def get_box_flags(rows: pa.Table, flag: str) -> np.ndarray:
    """Return the column `crowd` or `difficult` for the boxes of all rows, concatenated."""
    return np.asarray(pc.list_flatten(rows[flag]), bool)


def match_boxed_rows(rows: pa.Table, *excluded_flags: str) -> np.ndarray:
    """Return the mask of the rows that have a box with none of `excluded_flags`."""
    row_indices = np.repeat(np.arange(len(rows)), count_boxes_per_image(rows))
    is_excluded = np.any([get_box_flags(rows, flag) for flag in excluded_flags], axis=0)
    return np.bincount(row_indices[~is_excluded], minlength=len(rows)) > 0


def count_classes(rows: pa.Table, *, include_crowds: bool = True) -> Counter[str]:
    """Return the number of boxes per class name."""
    class_names = pc.list_flatten(rows["classes"])
    if not include_crowds:
        class_names = class_names.filter(~get_box_flags(rows, "crowd"))
    return Counter({item["values"]: item["counts"] for item in pc.value_counts(class_names).to_pylist()})
