"""The format-independent records that every reader returns."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from yolo_core.datasets.issues import DatasetIssue


class BoxAnnotation(NamedTuple):
    """One labeled object."""

    class_name: str
    corners: tuple[float, float, float, float]
    """x1, y1, x2, y2."""
    line: int | None = None
    """The line number in the label file, if the format has one."""
    is_crowd: bool = False
    is_difficult: bool = False
    area: float | None = None
    """The area of its segmentation mask, if known."""


class ImageAnnotations(NamedTuple):
    """The objects of one image, not yet validated against that image."""

    boxes: Sequence[BoxAnnotation] = ()
    declared_size: tuple[float, float] | None = None
    """The image width and height according to the label file."""
    is_normalized: bool = False
    """Whether the corners are fractions of the image size instead of pixels."""
    issues: Sequence[DatasetIssue] = ()
    """What the parser repaired or skipped."""


type LabelParser = Callable[[bytes, str], ImageAnnotations]
"""Parses the label file of one image, given its content and its path."""


class Sample(NamedTuple):
    """One image that a dataset references. Neither the image nor its own label file has been read yet."""

    split: str | None
    image_path: str
    name: str
    """The image path relative to the root of its source."""
    label_path: str | None = None
    """None if the label file is missing."""
    annotations: ImageAnnotations | LabelParser = ImageAnnotations()
    """The annotations, or the parser to apply to `label_path` during validation."""
    source_id: str | None = None
    """The COCO image id, as JSON."""
    rejection: DatasetIssue | None = None
    """Why the sample is unusable, if the reader already knows."""
    subset: str = ""
    """The subset of a source that has several, such as one year of a VOC devkit."""

    @classmethod
    def from_rejection(cls, split: str | None, issue: DatasetIssue) -> Self:
        return cls(split, image_path="", name="", label_path=issue.file, rejection=issue)


@dataclass
class SourceDataset:
    """The contents of one `--data` path."""

    samples: list[Sample] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    """The declared class names, in order. VOC declares none."""
    category_ids: dict[str, int] = field(default_factory=dict)
    """The COCO category id of each class name."""
    issues: list[DatasetIssue] = field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Replace line breaks, control characters and special spaces by a space, and remove the outer spaces."""
    single_line = re.sub(r"\s*[\r\n]\s*", " ", name)
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\u200b\ufeff]", " ", single_line).strip()
