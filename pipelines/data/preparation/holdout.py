"""Keep train and val apart: hold out images by content hash, and drop the training images that are also in val."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.preparation.rows import filter_splits, match_boxed_rows
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.splits import hash_to_fraction


def select_holdout_fraction(rows: pa.Table, val_share: float) -> float:
    """Return `val_share`, moved if necessary so that a tiny dataset has usable boxes in both train and val."""
    hash_fractions = _compute_hash_fractions(rows)
    holdout_fraction = val_share
    evaluable_fractions = hash_fractions[match_boxed_rows(rows, "crowd", "difficult")]
    if len(evaluable_fractions):
        holdout_fraction = max(holdout_fraction, math.nextafter(evaluable_fractions.min(), 1))
    trainable_fractions = hash_fractions[match_boxed_rows(rows, "crowd")]
    return float(min(holdout_fraction, trainable_fractions.max())) if len(trainable_fractions) else 0


def separate_splits(rows: pa.Table, val_share: float, location: str) -> tuple[pa.Table, list[DatasetIssue]]:
    """Leave each image in only one of train and val. That is val, unless val repeats the whole training set."""
    if not _match_shared_rows(rows, "train", "val").any():
        return rows, []

    issues = []
    source_filters = [pc.field("source_index") == index for index in pc.unique(rows["source_index"])]
    for source_filter in [*source_filters, pc.scalar(True)]:
        source_rows = rows.filter(source_filter)
        if _is_train_within_val(source_rows):
            rows, holdout_count = _hold_out_shared_rows(rows, filter_splits(source_rows, "train"), val_share)
            if holdout_count:
                message = f"val repeats the training images, so {holdout_count} of them were held out by content hash"
                issues.append(DatasetIssue.from_code("no-validation-split", location, message))

    if _is_train_within_val(rows):  # one image cannot be divided; `find_trained_images` reports it
        return rows, issues
    is_leaked = _match_shared_rows(rows, "train", "val")
    val_paths = _get_paths_by_digest(rows, "val")
    for row in rows.filter(is_leaked).select(["path", "digest"]).to_pylist():
        message = f"it has the same bytes as {val_paths[row['digest']]} in val, so it was left out of training"
        issues.append(DatasetIssue.from_code("leaked-image", row["path"], message))
    return rows.filter(~is_leaked), issues


def find_trained_images(rows: pa.Table) -> list[DatasetIssue]:
    """Report the val and test images that are also in train."""
    is_trained = _match_shared_rows(rows, "val", "train") | _match_shared_rows(rows, "test", "train")
    train_paths = _get_paths_by_digest(rows, "train") if is_trained.any() else {}
    issues = []
    for row in rows.filter(is_trained).select(["split", "path", "digest"]).to_pylist():
        message = f"this {row['split']} image has the same bytes as {train_paths[row['digest']]} in train"
        issues.append(DatasetIssue.from_code("trained-image", row["path"], message))
    return issues


def _is_train_within_val(rows: pa.Table) -> bool:
    """Whether every training image with a usable box is also in val."""
    is_trainable = _match_split(rows, "train") & match_boxed_rows(rows, "crowd")
    return bool(is_trainable.any() and _match_shared_rows(rows, "train", "val")[is_trainable].all())


def _hold_out_shared_rows(rows: pa.Table, train_rows: pa.Table, val_share: float) -> tuple[pa.Table, int]:
    """Keep either the train or the val row of each of `train_rows`. Also return how many remain only in val."""
    is_held_out = _compute_hash_fractions(rows) < select_holdout_fraction(train_rows, val_share)
    is_selected = _match_digests(rows, train_rows)
    leaves_train = is_selected & is_held_out & _match_shared_rows(rows, "train", "val")
    leaves_val = is_selected & ~is_held_out & _match_split(rows, "val")
    remaining_rows = rows.filter(~leaves_train & ~leaves_val)
    if not match_boxed_rows(filter_splits(remaining_rows, "val"), "crowd").any():
        return rows, 0
    return remaining_rows, int(leaves_train.sum())


def _match_shared_rows(rows: pa.Table, split: str, other_split: str) -> np.ndarray:
    """Return the mask of the rows of `split` whose image is also in `other_split`."""
    return np.asarray(_match_split(rows, split) & _match_digests(rows, filter_splits(rows, other_split)))


def _match_split(rows: pa.Table, split: str) -> np.ndarray:
    return np.asarray(pc.equal(rows["split"], split), bool)


def _match_digests(rows: pa.Table, other_rows: pa.Table) -> np.ndarray:
    return np.asarray(pc.is_in(rows["digest"], other_rows["digest"].combine_chunks()), bool)


def _get_paths_by_digest(rows: pa.Table, split: str) -> dict[bytes, str]:
    split_rows = filter_splits(rows, split)
    return dict(zip(split_rows["digest"].to_pylist(), split_rows["path"].to_pylist(), strict=True))


def _compute_hash_fractions(rows: pa.Table) -> np.ndarray:
    return np.array([hash_to_fraction(digest) for digest in rows["digest"].to_pylist()])
