"""Validate samples and write their images into packs: on Ray Data, or on local threads if there are few."""

import contextlib
import functools
import hashlib
import itertools
import pickle
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import joblib
import pyarrow as pa

from pipelines.data.preparation.rows import ROW_SCHEMA
from pipelines.data.preparation.source_reader import SourceReader
from pipelines.runtime import cluster, console
from pipelines.storage import filesystem
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.records import Sample
from yolo_core.datasets.splits import SampleSelection, hash_to_fraction
from yolo_core.datasets.validation import validate_sample
from yolo_core.images import configure_image_libraries, decode_downscaled, encode_image

MAX_IMAGES_PER_PACK = 1024
TARGET_PACK_BYTES = 128 * 2**20
"""A pack ends with the source image that reaches this size."""
MAX_LOCAL_PACKS = 4
"""Local threads write this many packs in the time that Ray Data's workers need to start."""
_S3_THREAD_COUNT = 8  # S3 reads are latency-bound


class _Chunk(NamedTuple):
    """The input of one pack."""

    samples: list[Sample]
    source_indices: list[int]
    reader: SourceReader


class Rejection(NamedTuple):
    split: str | None
    issue: DatasetIssue


class PackResult(NamedTuple):
    """The outcome of writing one or more packs."""

    rows: pa.Table
    """One row of `ROW_SCHEMA` per accepted image."""
    issues: list[DatasetIssue]
    """The issues of the accepted images."""
    rejections: list[Rejection]

    def get_rejections(self, split: str) -> list[DatasetIssue]:
        return [rejection.issue for rejection in self.rejections if rejection.split == split]


class _ProcessedSample(NamedTuple):
    row: dict[str, Any]
    """All columns of `ROW_SCHEMA` except source_index, pack, offset and length."""
    encoded_image: bytes
    issues: list[DatasetIssue]


@dataclass(frozen=True)
class PackWriter:
    staging_directory: str
    max_side: int | None
    """Training images with a longer side are downscaled to this."""
    holdout_fraction: float
    """The fraction of the training images to move to val."""

    def write_pack(self, chunk: _Chunk, thread_count: int) -> PackResult:
        """Write the accepted images of `chunk` into one pack, which is named by its hash."""
        rows, encoded_images, issues, rejections = [], [], [], []
        offset = 0
        with ThreadPoolExecutor(thread_count) as pool:
            map_samples = pool.map if thread_count > 1 else map
            outcomes = map_samples(functools.partial(self._process_sample, reader=chunk.reader), chunk.samples)
            for sample, source_index, outcome in zip(chunk.samples, chunk.source_indices, outcomes, strict=True):
                if isinstance(outcome, DatasetIssue):
                    rejections.append(Rejection(sample.split, outcome))
                    continue
                length = len(outcome.encoded_image)
                rows.append(outcome.row | {"source_index": source_index, "offset": offset, "length": length})
                offset += length
                encoded_images.append(outcome.encoded_image)
                issues += outcome.issues
        pack_bytes = b"".join(encoded_images)
        pack_path = f"packs/{hashlib.sha256(pack_bytes).hexdigest()[:32]}"
        filesystem.write_bytes(f"{self.staging_directory}/{pack_path}", pack_bytes)
        table = pa.Table.from_pylist([row | {"pack": pack_path} for row in rows], ROW_SCHEMA)
        return PackResult(table, issues, rejections)

    def _process_sample(self, sample: Sample, reader: SourceReader) -> _ProcessedSample | DatasetIssue:
        validated = validate_sample(sample, reader.read_file)
        if isinstance(validated, DatasetIssue):
            return validated
        encoded_image, (width, height), boxes, issues = validated
        digest = hashlib.sha256(encoded_image).digest()
        is_held_out = sample.split == "train" and hash_to_fraction(digest) < self.holdout_fraction
        split = "val" if is_held_out else sample.split
        if split == "train" and self.max_side and max(width, height) > self.max_side:
            encoded_image = encode_image(decode_downscaled(encoded_image, self.max_side))
        row = {
            "split": split,
            "name": sample.name,
            "source_id": sample.source_id,
            "width": width,
            "height": height,
            "boxes": [value for box in boxes for value in box.corners],
            "classes": [box.class_name for box in boxes],
            "crowd": [box.is_crowd for box in boxes],
            "difficult": [box.is_difficult for box in boxes],
            "areas": [box.area for box in boxes],
            "path": sample.image_path,
            "label_path": sample.label_path or sample.image_path,
            "digest": digest,
        }
        return _ProcessedSample(row, encoded_image, issues)


def pack_samples(
    selection: SampleSelection, file_sizes: Mapping[str, int], reader: SourceReader, writer: PackWriter
) -> PackResult:
    """Write all packs. Their content does not depend on where, or in which order, they are written."""
    samples = selection.samples
    chunks = _split_into_chunks(selection, file_sizes, reader)
    is_remote_by_image = [reader.is_remote(sample.image_path) for sample in samples if not sample.rejection]
    thread_count = _S3_THREAD_COUNT if any(is_remote_by_image) else 1
    if len(chunks) <= MAX_LOCAL_PACKS:
        completed_packs = _pack_locally(chunks, writer, thread_count)
    else:
        uses_local_disk = not (all(is_remote_by_image) and filesystem.is_remote(writer.staging_directory))
        completed_packs = _pack_with_ray(chunks, writer, thread_count, uses_local_disk)

    result_by_chunk: dict[int, PackResult] = {}
    completed_count = 0
    with (
        contextlib.closing(completed_packs),
        console.track_progress("Preparing images", len(samples)) as update_progress,
    ):
        for chunk_index, result in completed_packs:
            result_by_chunk[chunk_index] = result
            completed_count += len(chunks[chunk_index].samples)
            update_progress(completed_count)

    results = [result_by_chunk[chunk_index] for chunk_index in range(len(chunks))]
    return PackResult(
        pa.concat_tables(result.rows for result in results),
        [issue for result in results for issue in result.issues],
        [rejection for result in results for rejection in result.rejections],
    )


def _split_into_chunks(selection: SampleSelection, file_sizes: Mapping[str, int], reader: SourceReader) -> list[_Chunk]:
    start_indices = [0]
    chunk_bytes = 0
    for sample_index, sample in enumerate(selection.samples):
        if sample_index - start_indices[-1] == MAX_IMAGES_PER_PACK or chunk_bytes >= TARGET_PACK_BYTES:
            start_indices.append(sample_index)
            chunk_bytes = 0
        chunk_bytes += file_sizes.get(sample.image_path, 0)

    chunks = []
    for start, end in itertools.pairwise([*start_indices, len(selection.samples)]):
        samples = selection.samples[start:end]
        paths = (path for sample in samples for path in (sample.image_path, sample.label_path))
        chunks.append(_Chunk(samples, selection.source_indices[start:end], reader.select_files(paths)))
    return chunks


def _pack_locally(chunks: list[_Chunk], writer: PackWriter, min_thread_count: int) -> Generator[tuple[int, PackResult]]:
    thread_count = max(min_thread_count, joblib.cpu_count())
    for chunk_index, chunk in enumerate(chunks):
        yield chunk_index, writer.write_pack(chunk, thread_count)


def _pack_with_ray(
    chunks: list[_Chunk], writer: PackWriter, thread_count: int, uses_local_disk: bool
) -> Generator[tuple[int, PackResult]]:
    """Yield the index and result of each chunk as it completes. Only the driver's node can use its local disk."""
    import ray  # a small dataset is prepared without Ray

    from pipelines.runtime import resources

    def pack_chunk(row: dict[str, Any]) -> dict[str, Any]:
        configure_image_libraries()
        outcome: PackResult | OSError
        try:
            outcome = writer.write_pack(pickle.loads(row["chunk"]), thread_count)
        except OSError as error:  # raised again in the driver, without Ray's tracebacks
            outcome = error
        return {"chunk_index": row["chunk_index"], "outcome": pickle.dumps(outcome)}

    with cluster.connect():
        placement = resources.select_nodes(current_node_only=uses_local_disk)
        if placement.excludes_nodes:
            console.print_status("Preparing on this node only. To use all nodes, put the data and --storage on S3.")
        if uses_local_disk and not resources.sum_resources(placement.nodes)["CPU"]:
            yield from _pack_locally(chunks, writer, thread_count)  # Ray cannot schedule a task on this node
            return
        cluster.disable_ray_data_output()
        # Samples contain parser functions, which have no Arrow type, so chunks and results are pickled.
        rows = [{"chunk_index": index, "chunk": pickle.dumps(chunk)} for index, chunk in enumerate(chunks)]
        inputs = ray.data.from_items(rows, override_num_blocks=len(rows))
        for row in inputs.map(pack_chunk, label_selector=placement.label_selector).iter_rows():
            outcome = pickle.loads(row["outcome"])
            if isinstance(outcome, OSError):
                raise outcome
            yield row["chunk_index"], outcome
