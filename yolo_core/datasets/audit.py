"""Checks on a whole split or dataset, after each sample has been validated."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from yolo_core.datasets.issues import DatasetIssue, format_issues
from yolo_core.datasets.paths import group_by
from yolo_core.errors import UserError

MAX_REJECTED_FRACTION = 0.05


def validate_split(split: str, image_count: int, rejections: Sequence[DatasetIssue], box_count: int) -> None:
    """Raise UserError if a split has a label error, too many rejections or no box.

    `image_count` includes the rejected images.
    """
    if errors := [issue for issue in rejections if issue.level == "error"]:
        raise UserError(
            f"{len(errors)} of {image_count} images in {split} have invalid labels:\n{format_issues(errors)}"
        )
    if len(rejections) > MAX_REJECTED_FRACTION * image_count:
        raise UserError(
            f"{len(rejections)} of {image_count} images in {split} were rejected, "
            f"and the limit is {MAX_REJECTED_FRACTION:.0%}:\n{format_issues(rejections)}"
        )
    if not box_count:
        raise UserError(f"the {image_count} images in {split} have no boxes; check that they were exported with labels")


def validate_box_flags(split: str, is_crowd: np.ndarray, is_difficult: np.ndarray) -> None:
    """Raise UserError if the loss or the metrics would ignore every box of `split`. The masks have shape (boxes,)."""
    if is_crowd.all():
        raise UserError(
            f"all {len(is_crowd)} boxes in {split} are crowds, which are neither trained on nor evaluated\n"
            "Set iscrowd to 0 for single objects; some tools export every mask as a crowd."
        )
    if split == "val" and (is_crowd | is_difficult).all():
        raise UserError(
            f"all {len(is_crowd)} boxes in val are difficult or crowds, which are not evaluated\n"
            "Clear their difficult and iscrowd flags, or add validation images with other boxes."
        )


def find_untrained_classes(
    classes: Sequence[str], box_counts: Counter[str], non_crowd_counts: Counter[str], location: str
) -> list[DatasetIssue]:
    """Report, at `location`, the classes that are never a positive, given the box counts of train."""
    issues = []
    for name in classes:
        if not non_crowd_counts[name]:
            boxes = "only crowd boxes" if box_counts[name] else "no box"
            issues.append(DatasetIssue.from_code("untrained-class", location, f"train has {boxes} of the class {name}"))
    return issues


def find_unlabeled_classes(classes_by_source: Mapping[str, Collection[str]]) -> list[DatasetIssue]:
    """Report each class that one merged source labels and another never does, given the classes that have boxes."""
    all_classes = {name for classes in classes_by_source.values() for name in classes}
    issues = []
    for source_path, classes in classes_by_source.items():
        for name in sorted(all_classes.difference(classes)):
            message = f"{source_path} never labels the class {name}, so any {name} in its images counts as background"
            issues.append(DatasetIssue.from_code("unlabeled-class", source_path, message))
    return issues


def find_similar_classes(classes: Sequence[str], location: str) -> list[DatasetIssue]:
    """Report, at `location`, class names that differ only in case or separators."""
    issues = []
    for similar_names in group_by(classes, _normalize_class_name).values():
        if len(similar_names) > 1:
            message = f"{' and '.join(similar_names)} are separate classes"
            issues.append(DatasetIssue.from_code("similar-classes", location, message))
    return issues


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
