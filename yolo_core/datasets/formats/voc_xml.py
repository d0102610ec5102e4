"""Pascal VOC label files: one XML file per image."""

from lxml import etree

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.formats.shapes import compute_rotated_bounds
from yolo_core.datasets.formats.xml_document import parse_xml
from yolo_core.datasets.issues import InvalidSampleError
from yolo_core.datasets.paths import sample_evenly
from yolo_core.datasets.records import BoxAnnotation, ImageAnnotations

_DIFFICULT_VALUES = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def find_voc_files(file_index: FileIndex) -> list[str]:
    """Return all XML files if one of an evenly spaced sample is VOC. `<annotations>` is CVAT's root element."""
    xml_paths = file_index.list_files(".xml")
    for path in sample_evenly(xml_paths):
        if b"<annotation" in file_index.read_file(path).replace(b"<annotations", b""):
            return xml_paths
    return []


def parse_voc_labels(data: bytes, path: str) -> ImageAnnotations:
    """Parse one XML file into boxes in pixels. An empty file has no boxes."""
    if not data.strip():
        return ImageAnnotations()
    root = parse_xml(data, path, "annotation")
    boxes = [_parse_object(element, path) for element in root.iter("object")]
    return ImageAnnotations(boxes, _parse_size(root))


def _parse_object(element: etree._Element, path: str) -> BoxAnnotation:
    children = {child.tag: child for child in element}  # direct children only: a nested <part> has the same tags
    texts = {tag: (child.text or "").strip() for tag, child in children.items()}
    line = element.sourceline
    if "bndbox" not in children:
        hint = "; rotated boxes are not supported" if "robndbox" in children else ""
        raise InvalidSampleError("bad-label", path, f"the object has no <bndbox>{hint}", line)
    if not texts.get("name"):
        raise InvalidSampleError("bad-label", path, "the object has no <name>", line)
    is_difficult = _DIFFICULT_VALUES.get(texts.get("difficult", "").lower())
    if is_difficult is None:
        raise InvalidSampleError("bad-label", path, f"<difficult> is {texts['difficult']!r}, not 0 or 1", line)
    coordinates = {child.tag: child.text or "" for child in children["bndbox"]}
    try:
        x1, y1, x2, y2 = (float(coordinates[tag]) for tag in ("xmin", "ymin", "xmax", "ymax"))
    except (KeyError, ValueError):
        message = f"<bndbox> needs a number in each of xmin, ymin, xmax and ymax, but has {coordinates}"
        raise InvalidSampleError("bad-label", path, message, children["bndbox"].sourceline) from None
    corners = (x1, y1, x2, y2)
    if "attributes" in children:
        corners = compute_rotated_bounds(corners, _parse_rotation(children["attributes"], path))
    return BoxAnnotation(texts["name"], corners, line, is_difficult=is_difficult)


def _parse_rotation(attributes: etree._Element, path: str) -> float:
    """Return the angle in degrees that CVAT exports beside the unrotated box."""
    text = attributes.findtext("attribute[name='rotation']/value")
    try:
        return float(text or 0)
    except ValueError:
        message = f"the rotation is {text!r}, not a number"
        raise InvalidSampleError("bad-label", path, message, attributes.sourceline) from None


def _parse_size(root: etree._Element) -> tuple[float, float] | None:
    try:
        return float(root.findtext("size/width", "")), float(root.findtext("size/height", ""))
    except ValueError:
        return None
