"""Assign the samples of the source datasets to train, val and test."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from yolo_core.datasets.issues import DatasetIssue, format_issues
from yolo_core.datasets.records import Sample, SourceDataset
from yolo_core.errors import UserError

SPLIT_NAMES = ("train", "val", "test")
ALL_SPLITS = "all"
"""The name under which evaluation selects every labeled image."""


class SampleSelection(NamedTuple):
    samples: list[Sample]
    """Each `split` is the target split, which may differ from the one in the source."""
    source_indices: list[int]
    """The index of the source of each sample."""
    issues: list[DatasetIssue]
    needs_holdout: bool
    """Whether val must still be taken from train, by content hash."""


def select_samples(
    sources: Sequence[SourceDataset], location: str, train_on: Collection[str], validate_on: str, split_name: str | None
) -> SampleSelection:
    """Select the samples of train, val and any test split, or only those that evaluation on `split_name` needs.

    `location` names the sources in errors and issues that concern no single file.
    """
    issues: list[DatasetIssue] = []
    samples_by_source = [_filter_labeled_splits(source, issues) for source in sources]
    source_splits = {sample.split for samples in samples_by_source for sample in samples}
    if validate_on != "val" and validate_on not in source_splits:
        raise UserError(f"--validate-on: {location} has no labeled {validate_on} split")

    target_by_source = _map_splits(source_splits, train_on, validate_on, split_name)
    if len(source_splits) == 1 and split_name in (None, "val"):
        (only_split,) = source_splits
        target_split = split_name or "train"
        if target_by_source.get(only_split) != target_split:
            target_by_source[only_split] = target_split
            message = f"it has no separate {target_split} split, so all its images are used"
            issues.append(DatasetIssue.from_code("whole-dataset", location, message))

    available_splits = set(target_by_source.values())
    needs_holdout = split_name in (None, "train", "val") and "val" not in available_splits
    required_split = "train" if needs_holdout else split_name or "train"
    if required_split not in available_splits:
        raise UserError(_format_missing_split(location, required_split, source_splits, split_name))

    # The training images depend on val, because those that are also in val are left out.
    requested_splits = {None: SPLIT_NAMES, "train": ("train", "val")}.get(split_name, (required_split,))
    selected_samples = (
        (source_index, sample._replace(split=target_by_source[sample.split]))
        for source_index, samples in enumerate(samples_by_source)
        for sample in samples
        if target_by_source.get(sample.split) in requested_splits
    )
    samples, source_indices = _deduplicate_samples(selected_samples, issues)
    return SampleSelection(samples, source_indices, issues, needs_holdout)


def hash_to_fraction(digest: bytes) -> float:
    """Map an image's digest to [0, 1). Images below the holdout fraction go to val."""
    return int.from_bytes(digest[:6]) / 2**48


def _map_splits(
    source_splits: Collection[str | None], train_on: Collection[str], validate_on: str, split_name: str | None
) -> dict[str | None, str]:
    """Return the target split of each of `source_splits` that is used."""
    if split_name == ALL_SPLITS:
        return dict.fromkeys(source_splits, ALL_SPLITS)
    target_by_source: dict[str | None, str] = {None: "train", "test": "test", validate_on: "val"}
    target_by_source |= dict.fromkeys(train_on, "train")
    if split_name == "test":
        target_by_source["test"] = "test"
    return {split: target for split, target in target_by_source.items() if split in source_splits}


def _format_missing_split(
    location: str, missing_split: str, source_splits: Collection[str | None], split_name: str | None
) -> str:
    named_splits = ", ".join(sorted(filter(None, source_splits))) or "no splits"
    fix = f"Give --split {ALL_SPLITS} to evaluate every image." if split_name else "Select splits with --train-on."
    return f"{location} has no {missing_split} split; it has {named_splits}\n{fix}"


def _filter_labeled_splits(source: SourceDataset, issues: list[DatasetIssue]) -> list[Sample]:
    """Raise UserError for a mostly unlabeled split, but only skip a test split: benchmarks withhold its labels."""
    groups = defaultdict(list)
    for sample in source.samples:
        groups[sample.split, sample.subset].append(sample)

    kept_samples = []
    for (split, _), samples in groups.items():
        unlabeled_paths = [sample.image_path for sample in samples if not sample.label_path]
        rejections = [sample.rejection for sample in samples if sample.rejection]
        incomplete_paths = unlabeled_paths + [issue.file for issue in rejections if issue.code == "missing-image"]
        if split == "test" and len(groups) > 1 and 2 * len(incomplete_paths) > len(samples):
            message = (
                f"{len(incomplete_paths)} of {len(samples)} test images or their labels are missing, "
                "so the split is skipped"
            )
            issues.append(DatasetIssue.from_code("skipped-split", incomplete_paths[0], message))
        elif 2 * len(unlabeled_paths) > len(samples):
            message = "no label file has its name"
            examples = [DatasetIssue.from_code("missing-label", path, message) for path in unlabeled_paths]
            raise UserError(
                f"{len(unlabeled_paths)} of {len(samples)} images in {split or 'the dataset'} have no label file, "
                f"too many to be background:\n{format_issues(examples, max_examples=3)}"
            )
        else:
            kept_samples += samples
    if not kept_samples:
        raise UserError(f"the dataset has only test splits without labels:\n{format_issues(issues)}")
    return kept_samples


def _deduplicate_samples(
    indexed_samples: Iterable[tuple[int, Sample]], issues: list[DatasetIssue]
) -> tuple[list[Sample], list[int]]:
    """Drop repeats of an image and label file within a split. Return the other samples and their source indices."""
    seen_keys = set()
    samples, source_indices = [], []
    for source_index, sample in indexed_samples:
        key = sample.split, sample.image_path, sample.label_path
        if key in seen_keys and not sample.rejection:
            message = f"listed twice for {sample.split}"
            issues.append(DatasetIssue.from_code("repeated-image", sample.image_path, message))
            continue
        seen_keys.add(key)
        samples.append(sample)
        source_indices.append(source_index)
    return samples, source_indices
