"""XML parsing for the formats that use it."""

from lxml import etree

from yolo_core.datasets.issues import InvalidSampleError


def parse_xml(data: bytes, path: str, root_tag: str) -> etree._Element:
    """Return the root element, or raise InvalidSampleError. Entities are never expanded."""
    try:
        root = etree.fromstring(data, etree.XMLParser(resolve_entities=False, remove_comments=True))
    except etree.XMLSyntaxError as error:
        raise InvalidSampleError("bad-label", path, f"not valid XML: {error.msg}", error.lineno) from None
    doctype = root.getroottree().docinfo.internalDTD
    if doctype is not None and doctype.entities():
        raise InvalidSampleError("bad-label", path, "the file declares XML entities, which are not supported")
    if root.tag != root_tag:
        message = f"the root element must be <{root_tag}>, not <{root.tag}>"
        raise InvalidSampleError("bad-label", path, message, root.sourceline)
    return root
