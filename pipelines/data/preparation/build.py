"""Build a prepared dataset from source datasets.

The name of the dataset is a hash of its content, so packs are first written to a staging directory. They are then
moved, and the manifest is written last. Concurrent jobs write identical bytes to identical paths.
"""

import hashlib
import json
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipelines.config.base import DataConfig
from pipelines.data.dataset import (
    CONTENT_HASH_COLUMN,
    INDEX_FILE_NAME,
    INDEX_SCHEMA,
    MANIFEST_FILE_NAME,
    Manifest,
    PreparedDataset,
    SplitCounts,
)
from pipelines.data.preparation.holdout import find_trained_images, select_holdout_fraction, separate_splits
from pipelines.data.preparation.merging import merge_duplicates
from pipelines.data.preparation.packing import PackResult, PackWriter, pack_samples
from pipelines.data.preparation.rows import (
    count_boxes_per_image,
    count_classes,
    filter_splits,
    get_box_flags,
    match_boxed_rows,
)
from pipelines.data.preparation.source_reader import SourceReader
from pipelines.storage import filesystem
from yolo_core.datasets import audit
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.records import SourceDataset
from yolo_core.datasets.splits import ALL_SPLITS, SPLIT_NAMES, SampleSelection, select_samples
from yolo_core.training_images import truncate_digests

_MOVE_THREAD_COUNT = 16  # on S3, a move is a copy


def build_dataset(
    sources: Sequence[SourceDataset],
    file_sizes: Mapping[str, int],
    reader: SourceReader,
    config: DataConfig,
    split_name: str | None,
    *,
    is_classification: bool,
) -> tuple[PreparedDataset, list[DatasetIssue]]:
    """Validate, pack and publish the samples of `sources`: all splits, or only `split_name`."""
    location = ", ".join(config.data)
    selection = select_samples(sources, location, config.train_on, config.validate_on, split_name)
    datasets_directory = f"{config.storage}/prepared"
    writer = PackWriter(
        staging_directory=f"{datasets_directory}/{filesystem.PARTIAL_PREFIX}{uuid.uuid4().hex}",
        max_side=None if split_name else config.max_side,
        holdout_fraction=config.val_share if selection.needs_holdout else 0,
    )
    try:
        result = _pack_and_validate(selection, file_sizes, reader, writer)
        issues = [issue for source in sources for issue in source.issues] + selection.issues
        issues += [rejection.issue for rejection in result.rejections] + result.issues
        if not is_classification:
            issues += audit.find_unlabeled_classes(_get_classes_by_source(result.rows, config.data))
        rows, duplicate_issues = _remove_duplicates(result.rows, config.val_share, location, split_name)
        issues += duplicate_issues
        if selection.needs_holdout:
            holdout_count = len(filter_splits(rows, "val"))
            message = f"it has no validation split, so {holdout_count} images were held out by content hash"
            issues.append(DatasetIssue.from_code("no-validation-split", location, message))

        classes = _merge_classes(sources, rows)
        issues += _find_class_issues(classes, rows, location)
        manifest = Manifest(
            fingerprint="",
            classes=classes,
            category_ids=_get_category_ids(sources, classes),
            splits=_validate_and_count_splits(result._replace(rows=rows), split_name),
        )
        index = _build_index(filter_splits(rows, *manifest.splits), classes)
        manifest.fingerprint = _compute_fingerprint(manifest, index)
        dataset = PreparedDataset(f"{datasets_directory}/{manifest.fingerprint}", manifest)
        _publish_dataset(dataset, index, writer.staging_directory)
        return dataset, issues
    finally:
        filesystem.remove_path(writer.staging_directory)


def _pack_and_validate(
    selection: SampleSelection, file_sizes: Mapping[str, int], reader: SourceReader, writer: PackWriter
) -> PackResult:
    result = pack_samples(selection, file_sizes, reader, writer)
    for split, image_count in Counter(str(sample.split) for sample in selection.samples).items():
        includes_holdout = split == "train" and selection.needs_holdout
        rows = filter_splits(result.rows, "train", "val") if includes_holdout else filter_splits(result.rows, split)
        audit.validate_split(split, image_count, result.get_rejections(split), count_boxes_per_image(rows).sum())
        audit.validate_box_flags(split, get_box_flags(rows, "crowd"), get_box_flags(rows, "difficult"))
    if not selection.needs_holdout:
        return result

    # Images that move to val must not be downscaled, so another fraction needs other packs.
    holdout_fraction = select_holdout_fraction(filter_splits(result.rows, "train", "val"), writer.holdout_fraction)
    if holdout_fraction != writer.holdout_fraction:
        result = pack_samples(selection, file_sizes, reader, replace(writer, holdout_fraction=holdout_fraction))
    if not match_boxed_rows(filter_splits(result.rows, "val"), "crowd").any():
        train_rows = filter_splits(result.rows, "train")  # the only image with a box goes in both splits
        val_rows = train_rows.set_column(0, "split", pa.repeat("val", len(train_rows)))
        result = result._replace(rows=pa.concat_tables([result.rows, val_rows]))
    return result


def _remove_duplicates(
    rows: pa.Table, val_share: float, location: str, split_name: str | None
) -> tuple[pa.Table, list[DatasetIssue]]:
    rows, leak_issues = separate_splits(rows, val_share, location)
    rows, merge_issues = merge_duplicates(rows, keep_copies_within_source=split_name != ALL_SPLITS)
    return rows, leak_issues + merge_issues + find_trained_images(rows)


def _get_classes_by_source(rows: pa.Table, source_paths: Sequence[str]) -> dict[str, Counter[str]]:
    """Return the box count per class of each source that contributes images."""
    return {
        source_path: count_classes(source_rows)
        for source_index, source_path in enumerate(source_paths)
        if (source_rows := rows.filter(pc.field("source_index") == source_index))
    }


def _merge_classes(sources: Sequence[SourceDataset], rows: pa.Table) -> list[str]:
    """Return the declared classes in order, followed by the undeclared ones alphabetically."""
    declared_classes = [name for source in sources for name in source.classes]
    return list(dict.fromkeys(declared_classes + sorted(count_classes(rows))))


def _find_class_issues(classes: Sequence[str], rows: pa.Table, location: str) -> list[DatasetIssue]:
    issues = []
    if train_rows := filter_splits(rows, "train"):
        non_crowd_counts = count_classes(train_rows, include_crowds=False)
        issues += audit.find_untrained_classes(classes, count_classes(train_rows), non_crowd_counts, location)
    return issues + audit.find_similar_classes(classes, location)


def _validate_and_count_splits(result: PackResult, split_name: str | None) -> dict[str, SplitCounts]:
    """Return the counts of `split_name`, or by default of each split that has images.

    The flags are validated again, because the holdout and the removal of duplicates have changed the splits.
    """
    counts_by_split = {}
    for split in [split_name] if split_name else SPLIT_NAMES:
        if rows := filter_splits(result.rows, split):
            audit.validate_box_flags(split, get_box_flags(rows, "crowd"), get_box_flags(rows, "difficult"))
            box_counts = count_boxes_per_image(rows).tolist()
            counts_by_split[split] = SplitCounts(
                images=len(box_counts),
                boxes=sum(box_counts),
                background=box_counts.count(0),
                rejected=len(result.get_rejections(split)),
            )
    return counts_by_split


def _get_category_ids(sources: Sequence[SourceDataset], classes: Sequence[str]) -> list[int] | None:
    """Return the COCO category ids of the first source that has one for every class."""
    for source in sources:
        if source.category_ids.keys() >= set(classes):
            return [source.category_ids[name] for name in classes]
    return None


def _build_index(rows: pa.Table, classes: Sequence[str]) -> pa.Table:
    """Convert class names to labels, and keep only the columns of `INDEX_SCHEMA` and the content hashes."""
    class_names = rows["classes"].combine_chunks()
    flat_labels = pc.index_in(class_names.values, pa.array(classes))
    labels = pa.ListArray.from_arrays(class_names.offsets, flat_labels)
    index = rows.append_column("labels", labels).select(INDEX_SCHEMA.names)
    content_hashes = truncate_digests(rows["digest"].to_pylist())
    return index.append_column(CONTENT_HASH_COLUMN, pa.array(content_hashes)).combine_chunks()


def _compute_fingerprint(manifest: Manifest, index: pa.Table) -> str:
    """Hash the values, because Parquet's bytes vary with pyarrow's version. Pack names cover the image bytes."""
    digest = hashlib.sha256(manifest.model_dump_json().encode())
    for column in index.select(INDEX_SCHEMA.names).columns:
        if pa.types.is_list(column.type):
            digest.update(pc.list_value_length(column).to_numpy().tobytes())
            digest.update(pc.list_flatten(column).to_numpy().tobytes())
        else:
            digest.update(json.dumps(column.to_pylist()).encode())
    return digest.hexdigest()[:32]


def _publish_dataset(dataset: PreparedDataset, index: pa.Table, staging_directory: str) -> None:
    """An existing dataset keeps its packs. Its index is replaced, because it may lack the content hashes."""

    def move_pack(pack_path: str) -> None:
        filesystem.move_file(f"{staging_directory}/{pack_path}", f"{dataset.directory}/{pack_path}")

    manifest_uri = f"{dataset.directory}/{MANIFEST_FILE_NAME}"
    if not filesystem.path_exists(manifest_uri):
        with ThreadPoolExecutor(_MOVE_THREAD_COUNT) as pool:
            list(pool.map(move_pack, pc.unique(index["pack"]).to_pylist()))
    index_file = pa.BufferOutputStream()
    pq.write_table(index, index_file)
    filesystem.write_bytes(f"{dataset.directory}/{INDEX_FILE_NAME}", index_file.getvalue().to_pybytes())
    filesystem.write_bytes(manifest_uri, dataset.manifest.model_dump_json(indent=2).encode())
