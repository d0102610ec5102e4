"""CVAT for images 1.1: one XML file that lists the labels, the images and their shapes."""

from collections.abc import Sequence

from lxml import etree

from yolo_core.datasets.directory_names import SplitResolver
from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats.descriptors import (
    probe_descriptor_files,
    reject_ambiguous_images,
    validate_disjoint_files,
)
from yolo_core.datasets.formats.shapes import (
    Corners,
    Shape,
    compute_bounds,
    compute_corners,
    compute_rotated_bounds,
    convert_shapes,
)
from yolo_core.datasets.formats.xml_document import parse_xml
from yolo_core.datasets.issues import InvalidSampleError
from yolo_core.datasets.records import Sample, SourceDataset
from yolo_core.errors import UserError

_BOUNDED_LABEL_TYPES = ("any", "bbox", "cuboid", "ellipse", "mask", "polygon", "rectangle")
_SEGMENT_TAGS = ("mask", "polygon")  # an occluded object may consist of several
_CUBOID_ATTRIBUTES = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]
_EXPORT_HINT = "Export it as `CVAT for images 1.1`. For Pascal VOC, pass the directory."


def find_cvat_files(file_index: FileIndex) -> list[str]:
    return probe_descriptor_files(file_index, ".xml", [b"<annotations"])


def read_cvat_dataset(file_index: FileIndex, paths: Sequence[str], split_name: str | None) -> SourceDataset:
    """Read the XML files `paths`. Each may contain every split, so `split_name` would save no time."""
    source = SourceDataset()
    for path, file_split in file_index.infer_descriptor_splits(paths).items():
        root = _parse_document(file_index.read_file(path), path)
        source.classes += _get_class_names(root)
        source.samples += _create_samples(file_index, root, path, file_split)
    validate_disjoint_files(source.samples)
    return source


def _parse_document(data: bytes, path: str) -> etree._Element:
    try:
        root = parse_xml(data, path, "annotations")
    except InvalidSampleError as error:
        raise UserError(f"{error.issue.location}: {error.issue.message}\n{_EXPORT_HINT}") from None
    if (track := root.find("track")) is not None:
        raise UserError(f"{path}:{track.sourceline}: the tracks of `CVAT for video` are not supported\n{_EXPORT_HINT}")
    return root


def _get_class_names(root: etree._Element) -> list[str]:
    """Return the declared labels, except those of tags, lines, points and skeletons."""
    return [
        name
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type", "any") in _BOUNDED_LABEL_TYPES and (name := label.findtext("name", "").strip())
    ]


def _create_samples(file_index: FileIndex, root: etree._Element, path: str, file_split: str | None) -> list[Sample]:
    images = root.findall("image")
    task_subset = root.findtext("meta/*/subset", "")
    split_resolver = SplitResolver({image.get("subset", task_subset) for image in images})
    samples = []
    for image in images:
        split = split_resolver.get_split(image.get("subset", task_subset)) or file_split
        # A project is exported with one image directory per subset.
        reference = f"{image.get('subset', '')}/{image.get('name', '')}".lstrip("/")
        try:
            image_path = file_index.find_image(reference, path, split, image.sourceline)
            shapes = [_parse_shape(element, path) for element in image.iterfind("*") if element.tag != "tag"]
            annotations = convert_shapes(shapes, _parse_size(image), path)
        except InvalidSampleError as error:
            samples.append(Sample.from_rejection(split, error.issue))
            continue
        name = file_index.get_relative_path(image_path)
        samples.append(Sample(split or file_index.infer_split(image_path), image_path, name, path, annotations))
    return reject_ambiguous_images(samples, [image.get("id", "") for image in images], path)


def _parse_size(image: etree._Element) -> tuple[float, float]:
    try:
        return float(image.get("width", 0)), float(image.get("height", 0))
    except ValueError:
        return 0, 0


def _parse_shape(element: etree._Element, path: str) -> Shape:
    tag = str(element.tag)
    try:
        corners = _compute_shape_bounds(element)
    except KeyError as error:
        raise InvalidSampleError("bad-label", path, f"<{tag}> has no {error.args[0]}", element.sourceline) from None
    except ValueError as error:
        message = f"<{tag}> has an invalid coordinate: {error}"
        raise InvalidSampleError("bad-label", path, message, element.sourceline) from None
    flags = {child.get("name") for child in element if (child.text or "").strip().lower() in ("1", "true")}
    group_id = element.get("group_id", "0")
    return Shape(
        tag,
        element.get("label", ""),
        corners,
        element.sourceline,
        group_id=group_id if tag in _SEGMENT_TAGS and group_id != "0" else None,
        is_crowd=not flags.isdisjoint(("iscrowd", "is_crowd")),
        is_difficult="difficult" in flags,
    )


def _compute_shape_bounds(element: etree._Element) -> Corners | None:
    def parse_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    rotation = float(element.get("rotation") or 0)
    match element.tag:
        case "box":
            x1, y1, x2, y2 = parse_numbers("xtl", "ytl", "xbr", "ybr")
            return compute_rotated_bounds((x1, y1, x2, y2), rotation)
        case "ellipse":
            center_x, center_y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
            corners = compute_corners(center_x, center_y, 2 * radius_x, 2 * radius_y)
            return compute_rotated_bounds(corners, rotation, is_ellipse=True)
        case "polygon":
            points = [point.split(",") for point in str(element.attrib["points"]).split(";")]
            return compute_bounds([float(coordinate) for x, y in points for coordinate in (x, y)])
        case "mask":
            left, top, width, height = parse_numbers("left", "top", "width", "height")
            return left, top, left + width, top + height
        case "cuboid":
            return compute_bounds(parse_numbers(*_CUBOID_ATTRIBUTES))
    return None
