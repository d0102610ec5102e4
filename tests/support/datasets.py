"""Builders of miniature datasets, which are dictionaries from path to content."""

import io
import itertools
import json
from dataclasses import dataclass, field

import numpy as np
from PIL import ExifTags, Image

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats import get_dataset_root, read_dataset
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.datasets.paths import is_within
from yolo_core.datasets.validation import validate_sample

CAT_BOX = ("cat", 40, 15, 60, 35)
CAT_YOLO_ROW = "0 0.5 0.5 0.2 0.4\n"
"""CAT_BOX on an image of the default size."""
_serial_numbers = itertools.count()


def make_jpeg(width=100, height=50, orientation=None, serial=None):
    """Encode a gray image. Its bytes are unique unless `serial` is repeated."""
    exif = Image.Exif()
    if orientation is not None:
        exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    comment = str(next(_serial_numbers)) if serial is None else f"#{serial}"
    Image.new("RGB", (width, height), "gray").save(buffer, "JPEG", exif=exif, comment=comment)
    return buffer.getvalue()


def make_noise_image(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def make_voc_xml(*boxes, header="", object_tags=""):
    """Put `header` on line 1, and each (name, x1, y1, x2, y2) on its own line from line 2."""
    objects = [
        f"<object><name>{name}</name>{object_tags}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in boxes
    ]
    return f"<annotation>{header}\n{''.join(objects)}</annotation>"


def make_voc_size(width, height):
    return f"<size><width>{width}</width><height>{height}</height></size>"


def make_coco_document(boxes_by_file_name, category_ids=None):
    """Boxes are (name, x1, y1, x2, y2). Every annotation has the id 0."""
    category_ids = category_ids or {"cat": 1}
    return {
        "images": [{"id": image_id, "file_name": name} for image_id, name in enumerate(boxes_by_file_name)],
        "categories": [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
        "annotations": [
            {"id": 0, "image_id": image_id, "category_id": category_ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for image_id, boxes in enumerate(boxes_by_file_name.values())
            for name, x1, y1, x2, y2 in boxes
        ],
    }


def make_labelme_document(*shapes):
    """Shapes are (label, shape_type, points), with an optional group id."""
    keys = ("label", "shape_type", "points", "group_id")
    return {"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes], "imageWidth": 100, "imageHeight": 50}


def encode_content(content):
    text_or_bytes = json.dumps(content) if isinstance(content, dict | list) else content
    return text_or_bytes.encode() if isinstance(text_or_bytes, str) else text_or_bytes


def write_files(directory, files):
    for relative_path, content in files.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_content(content))
    return directory


def make_file_index(files, root="/set", image_root=None):
    """Index `files` in memory. Relative paths are under /set."""
    contents = {
        path if path.startswith("/") else f"/set/{path}": encode_content(content) for path, content in files.items()
    }
    listed_paths = [path for path in sorted(contents) if path.startswith((f"{root}/", f"{image_root}/"))]
    file_sizes = {path: len(contents[path]) for path in listed_paths}

    def path_exists(path):
        return any(is_within(listed_path, path) for listed_path in listed_paths)

    return FileIndex(root, file_sizes, contents.__getitem__, image_root, path_exists)


@dataclass
class LoadedDataset:
    """`splits` and `annotations` map the name of each accepted image to its split and its BoxAnnotations."""

    classes: list
    category_ids: dict
    issues: list
    splits: dict = field(default_factory=dict)
    annotations: dict = field(default_factory=dict)

    @property
    def boxes(self):
        """The (name, x1, y1, x2, y2) boxes of each accepted image."""
        return {
            image_name: [(box.class_name, *np.round(box.corners, 3).tolist()) for box in boxes]
            for image_name, boxes in self.annotations.items()
        }

    @property
    def issue_codes(self):
        return sorted(issue.code for issue in self.issues)


def load_dataset(files, descriptor_path="", image_root=None):
    """Read and validate `files` in memory, starting from /set or from `descriptor_path` within it."""
    source_path = f"/set/{descriptor_path}".rstrip("/")
    file_index = make_file_index(files, get_dataset_root(source_path, is_file=descriptor_path in files), image_root)
    source = read_dataset(file_index, source_path)
    dataset = LoadedDataset(source.classes, source.category_ids, source.issues)
    for sample in source.samples:
        outcome = validate_sample(sample, file_index.read_file)
        if isinstance(outcome, DatasetIssue):
            dataset.issues.append(outcome)
            continue
        dataset.issues += outcome.issues
        dataset.splits[sample.name] = sample.split
        dataset.annotations[sample.name] = outcome.boxes
    return dataset
