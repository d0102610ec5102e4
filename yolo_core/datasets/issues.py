"""Problems in a dataset. Each type has a code, a severity and a fix. Users see them as "findings"."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self, get_args

Severity = Literal["error", "rejected", "repaired", "warning"]
"""In order: preparation fails; the image is excluded; its labels are corrected; nothing is changed."""

ISSUE_TYPES: dict[str, tuple[Severity, str]] = {
    "pixel-coordinates": ("error", "Divide x and width by the image width, and y and height by the image height."),
    "unknown-class": ("error", "Make the class ids in the labels match the list of classes."),
    "not-finite": ("error", "Correct or remove the box, and check the program that wrote it."),
    "bad-image": ("rejected", "Replace the file with a valid image, or remove it."),
    "bad-label": ("rejected", "Correct the label file, or export it again."),
    "too-many-boxes": ("rejected", "Split the image into tiles."),
    "missing-image": ("rejected", "Add the image, or pass its directory as --images."),
    "outside-dataset": ("rejected", "Move the image into the dataset, or pass its directory as --images."),
    "ambiguous-image": ("rejected", "Rename or remove all but one, or pass the correct directory as --images."),
    "wrong-size": ("rejected", "Use the image that was labeled, or correct the declared size."),
    "box-outside": ("rejected", "Check that the label file belongs to this image."),
    "clipped-box": ("repaired", "None, unless the box is far outside the image: then check the coordinate format."),
    "swapped-corners": ("repaired", "Write the top-left corner first."),
    "empty-box": ("repaired", "Correct or remove the box."),
    "repeated-box": ("repaired", "Remove the duplicate."),
    "repeated-image": ("repaired", "List each image once."),
    "leaked-image": ("repaired", "Keep each image in one split."),
    "labelled-twice": ("repaired", "Put all objects of an image in one label file, or list the correct source first."),
    "extra-fields": ("repaired", "None, if the boxes are correct in the report's sample images."),
    "turned-boxes": ("repaired", "None, if the boxes are correct in the report's sample images."),
    "scaled-boxes": ("repaired", "None, if the image was resized after it was labeled."),
    "missing-label": ("warning", "Label the image, or add an empty label file if it contains no object."),
    "unused-label": ("warning", "Add its image, or remove the label."),
    "unused-shape": ("warning", "Draw a rectangle or a polygon if the object is to be detected."),
    "unused-images": ("warning", "Label and list them if they belong to the dataset."),
    "ambiguous-row": ("warning", "If the row is a box, remove the fields after its fifth."),
    "exif-rotation": ("warning", "None, if your labeling tool applied the EXIF orientation."),
    "other-format": ("warning", "To read the other labels, pass their file or directory as the dataset."),
    "skipped-split": ("warning", "Add its images and labels to evaluate on it."),
    "no-validation-split": ("warning", "Add a val split if similar images must stay in the same split."),
    "whole-dataset": ("warning", "None, if these are the intended images."),
    "trained-image": (
        "warning",
        "Keep each image in one split; evaluation leaves out the images that a model trained on.",
    ),
    "unlabeled-class": ("warning", "Label the class in this source too, unless none of its images shows it."),
    "untrained-class": ("warning", "Add training images of the class, or remove the class."),
    "similar-classes": ("warning", "Use one spelling if they are the same class."),
}
"""The severity and the fix for each code."""


@dataclass(frozen=True)
class DatasetIssue:
    """One problem in one file. The field names are keys in audit.json and in `prepare --json`."""

    code: str
    level: Severity
    file: str
    line: int | None
    message: str
    fix: str

    @classmethod
    def from_code(cls, code: str, path: str, message: str, line: int | None = None) -> Self:
        severity, fix = ISSUE_TYPES[code]
        return cls(code, severity, path, line, message, fix)

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class InvalidSampleError(Exception):
    """Excludes one image from the dataset. `issue` gives the reason."""

    def __init__(self, code: str, path: str, message: str, line: int | None = None) -> None:
        super().__init__(code, path, message, line)
        self.issue = DatasetIssue.from_code(code, path, message, line)


def group_issues_by_code(issues: Iterable[DatasetIssue]) -> list[list[DatasetIssue]]:
    """Return one group per code, sorted by severity and then by decreasing size."""
    groups = defaultdict(list)
    for issue in issues:
        groups[issue.code].append(issue)
    severities = get_args(Severity)
    return sorted(groups.values(), key=lambda group: (severities.index(group[0].level), -len(group)))


def format_issues(issues: Sequence[DatasetIssue], max_examples: int = 5) -> str:
    """Format up to `max_examples` issues per code, followed by their fix, as indented lines."""
    lines = []
    for group in group_issues_by_code(issues):
        lines += [f"  {issue.location}: {issue.message}" for issue in group[:max_examples]]
        if len(group) > max_examples:
            lines.append(f"  and {len(group) - max_examples} more")
        lines.append(f"  Fix: {group[0].fix}")
    return "\n".join(lines)
