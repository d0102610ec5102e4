"""The files that `predict` writes: their names, their schemas and their rows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.storage import filesystem
from yolo_core.images import Letterbox
from yolo_core.structures import Detections

DETECTIONS_FILE_NAME = "detections.parquet"
INPUTS_FILE_NAME = "inputs.parquet"
DRAWN_DIRECTORY_NAME = "drawn"
DRAWN_VIDEO_FILE_NAME = "drawn.mp4"
OUTPUT_NAMES = (DRAWN_DIRECTORY_NAME, DRAWN_VIDEO_FILE_NAME, INPUTS_FILE_NAME, DETECTIONS_FILE_NAME)

_NUMERIC_COLUMNS = ("score", "x1", "y1", "x2", "y2")
DETECTIONS_SCHEMA = pa.schema(
    {"image": pa.string(), "label": pa.string()} | dict.fromkeys(_NUMERIC_COLUMNS, pa.float32())
)
INPUTS_SCHEMA = pa.schema(
    {"image": pa.string(), "width": pa.int32(), "height": pa.int32(), "boxes": pa.int32(), "error": pa.string()}
)
_FRAME_SCHEMA = pa.schema({"frame": pa.int64(), "seconds": pa.float64()})
VIDEO_DETECTIONS_SCHEMA = pa.unify_schemas([DETECTIONS_SCHEMA, _FRAME_SCHEMA])
VIDEO_INPUTS_SCHEMA = pa.unify_schemas([INPUTS_SCHEMA, _FRAME_SCHEMA])

_TABLES_PER_ROW_GROUP = 100


class PredictionChunk(NamedTuple):
    """The result for some consecutive images or video frames."""

    inputs: pa.Table
    """One row per input. An unreadable input has only `image` and `error`."""
    detections: pa.Table
    """One row per box, in pixels of the oriented original."""
    model_seconds: float
    """The time spent in the detector."""


def build_input_row(path: str, letterbox: Letterbox, detections: Detections) -> dict[str, object]:
    width, height = letterbox.original_size
    return {"image": path, "width": width, "height": height, "boxes": len(detections.boxes)}


def build_detections_table(
    inputs: pa.Table, detections: Sequence[Detections], classes: Sequence[str], schema: pa.Schema
) -> pa.Table:
    """Return one row per box. `detections` has one item for each row of `inputs` that has no error."""
    if not detections:
        return schema.empty_table()
    input_indices = np.repeat(np.arange(len(inputs)), inputs["boxes"].fill_null(0))
    columns = {name: inputs[name].take(input_indices) for name in schema.names if name in inputs.column_names}
    labels = np.concatenate([item.labels for item in detections])
    columns["label"] = pa.array(classes).take(labels)
    numeric_rows = np.concatenate([np.column_stack([item.scores, item.boxes]) for item in detections])
    columns.update(zip(_NUMERIC_COLUMNS, numeric_rows.T, strict=True))
    return pa.table(columns, schema)


@contextlib.contextmanager
def open_parquet_writer(uri: str, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows. It buffers one row group. The file appears only if the block succeeds."""
    with filesystem.atomic_write_path(uri) as local_path, pq.ParquetWriter(local_path, schema) as writer:
        buffered_tables: list[pa.Table] = []

        def write_row_group() -> None:
            if buffered_tables:
                writer.write_table(pa.concat_tables(buffered_tables))
                buffered_tables.clear()

        def append_rows(rows: pa.Table) -> None:
            buffered_tables.append(rows)
            if len(buffered_tables) == _TABLES_PER_ROW_GROUP:
                write_row_group()

        yield append_rows
        write_row_group()
