import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.datasets import (
    CAT_BOX,
    CAT_YOLO_ROW,
    load_dataset,
    make_coco_document,
    make_jpeg,
    make_labelme_document,
    make_voc_size,
    make_voc_xml,
)
from yolo_core.datasets.formats.yolo_text import parse_yolo_labels
from yolo_core.errors import UserError

IMAGE = make_jpeg()
CVAT_BOX = '<box label="cat" xtl="40" ytl="15" xbr="60" ybr="35"'


def load_yolo_label(label, names="[cat, dog]", image=IMAGE):
    return load_dataset({"data.yaml": f"names: {names}", "a.jpg": image, "a.txt": label})


def load_voc_label(label, image=IMAGE):
    return load_dataset({"a.jpg": image, "a.xml": label, "b.xml": make_voc_xml(), "b.jpg": IMAGE})


def load_coco_document(document):
    return load_dataset({"a.jpg": IMAGE, "all.json": document}, "all.json")


def load_labelme_label(label):
    return load_dataset({"a.jpg": IMAGE, "a.json": label, "b.jpg": IMAGE, "b.json": make_labelme_document()})


def make_cvat_xml(shapes):
    return f'<annotations><image id="0" name="a.jpg" width="100" height="50">\n{shapes}</image></annotations>'


def load_cvat_document(document):
    return load_dataset({"a.jpg": IMAGE, "annotations.xml": document}, "annotations.xml")


@pytest.mark.parametrize(
    "label",
    [
        "0\t0.5\t0.5\t0.2\t0.4",
        "\r\n  0   0.5 0.5  0.2 0.4 \r\n\r\n",
        "\ufeff0 0.5 0.5 0.2 0.4",
        "0.0 5e-1 .5 2E-01 0.4",
        "0,0.5,0.5,0.2,0.4",
        "0, 0.5, 0.5, 0.2, 0.4",
        "0 0,5 0,5 0,2 0,4",
        "0;0,5;0,5;0,2;0,4",
        "0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7",
        "0,0.4,0.3,0.6,0.3,0.6,0.7,0.4,0.7",
        "0 0.5 0.5 0.2 0.4 17",
        "0,0.5,0.5,0.2,0.4,1",
        "0 0.5 0.5 0.2 0.4 -1",
    ],
)
def test_yolo_row_any_separator_or_number_format_gives_same_box(label):
    dataset = load_yolo_label(label)
    assert (dataset.boxes, dataset.issues) == ({"a.jpg": [CAT_BOX]}, [])


def test_yolo_row_polygon_or_keypoints_gives_bounding_box():
    polygon_row = "1 0.1 0.2 0.3 0.2 0.3 0.8 0.2 0.9\n"
    assert load_yolo_label(polygon_row + CAT_YOLO_ROW).boxes["a.jpg"] == [("dog", 10, 10, 30, 45), CAT_BOX]
    keypoint_row = "0 0.5 0.5 0.2 0.4 0.1 0.1 2 0.9 0.9 2"
    assert load_yolo_label(keypoint_row, "[cat]\nkpt_shape: [2, 3]").boxes["a.jpg"] == [CAT_BOX]


@pytest.mark.parametrize(
    ("row", "expected_boxes", "code"),
    [
        ("1 0.5 0.5 0.2 1.0025", [("dog", 40, 0, 60, 50)], "clipped-box"),
        ("1 1.0 1.0 0.2 0.4", [("dog", 90, 40, 100, 50)], "clipped-box"),
        ("1 0.5 0.5 -0.2 0.4", [("dog", *CAT_BOX[1:])], "swapped-corners"),
        ("1 0.5 0.5 0 0.4", [], "empty-box"),
        (CAT_YOLO_ROW, [], "repeated-box"),
    ],
)
def test_yolo_row_repairable_keeps_image_and_reports_line(row, expected_boxes, code):
    dataset = load_yolo_label(CAT_YOLO_ROW + row)
    assert dataset.boxes["a.jpg"] == [CAT_BOX, *expected_boxes]
    assert [(issue.code, issue.location) for issue in dataset.issues] == [(code, "/set/a.txt:2")]


@pytest.mark.parametrize(
    ("row", "level", "message_part"),
    [
        ("0 50 25 20 20", "error", "pixels"),
        ("2 0.5 0.5 0.2 0.4", "error", "1-based"),
        ("7 0.5 0.5 0.2 0.4", "error", "not among the 2 names"),
        ("0 nan 0.5 0.2 0.4", "error", "NaN"),
        ("0 0.5 0.5 0.2", "rejected", "4 fields"),
        ("0 0.5 0.5 0.2 0.4 0.93", "rejected", "score"),
        ("0 0.5 0.5 0.2 0.4 0.93 1", "rejected", "track id"),
        ("0 0.5 0.5 0.2 0.4 0.45 0.4 0.55 0.4 0.5 0.6", "rejected", "keypoints"),
        ("0 0.5 0.5 0.2 0.4 0.45 0.4 0.9 0.55 0.4 0.8", "rejected", "keypoints"),
        ("0 0.5 0.5 0.2 0.4 0.9 12 7 3", "rejected", "scores"),
        ("cat 0.5 0.5 0.2 0.4", "rejected", "non-numeric field"),
        ("0.5 0.5 0.2 0.4 0", "rejected", "must be an integer class id"),
        ("0 1.5 0.5 0.2 0.4", "rejected", "outside"),
    ],
)
def test_yolo_row_invalid_rejects_image_and_reports_line(row, level, message_part):
    dataset = load_yolo_label(CAT_YOLO_ROW + row)
    (issue,) = dataset.issues
    assert (dataset.boxes, issue.level, issue.location) == ({}, level, "/set/a.txt:2")
    assert message_part in issue.message


@pytest.mark.parametrize(
    ("label", "expected_boxes", "message_part"),
    [
        ("0 0.5 0.5 0.2 0.4 0.9 12", [CAT_BOX], "track id"),
        ("0 0.5 0.5 0.2 0.4 0.9 1\n1 0.2 0.2 0.2 0.2 0.9 2", [CAT_BOX, ("dog", 10, 5, 30, 15)], "track id"),
        ("0 0.5 0.5 0.2 0.4 0.1 0.1 2 0 0 0", [CAT_BOX], "keypoints"),
        ("0 0.5 0.5 0.2 0.4 0.45 0.4 1 0.55 0.6 1", [CAT_BOX], "keypoints"),
        ("0 0.5 0.5 0.2 0.4 1 0.2 0.2 0.2 0.2", [CAT_BOX, ("dog", 10, 5, 30, 15)], "several boxes"),
        (
            "0 0.5 0.5 0.2 0.4 1 0.2 0.2 0.2 0.2 0 0.8 0.8 0.2 0.2",
            [CAT_BOX, ("dog", 10, 5, 30, 15), ("cat", 70, 35, 90, 45)],
            "several boxes",
        ),
        ("0 0.5000 0.5000 0.2000 0.4000 0.90 0.80", [("cat", 20, 20, 90, 40)], "scores"),
    ],
)
def test_yolo_row_extra_fields_give_boxes_and_an_issue(label, expected_boxes, message_part):
    dataset = load_yolo_label(label)
    (issue,) = dataset.issues
    assert dataset.boxes["a.jpg"] == expected_boxes
    assert message_part in issue.message


@pytest.mark.parametrize("vertex_count", [4, 5, 8, 17])
def test_yolo_row_regular_polygon_anywhere_is_not_taken_for_keypoints(vertex_count):
    generator = np.random.default_rng(vertex_count)
    for _ in range(30):
        angles = generator.uniform(0, 7) + np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
        points = generator.uniform(0.3, 0.7, 2) + generator.uniform(0.02, 0.3) * np.c_[np.cos(angles), np.sin(angles)]
        dataset = load_yolo_label(" ".join(map(str, [0, *points.flat])))
        expected_corners = np.r_[points.min(0), points.max(0)] * (100, 50, 100, 50)
        assert dataset.annotations["a.jpg"][0].corners == pytest.approx(expected_corners)


def test_yolo_file_too_many_boxes_or_utf16_is_rejected():
    assert load_yolo_label(CAT_YOLO_ROW * 10_001).issue_codes == ["too-many-boxes"]
    assert "UTF-8" in load_yolo_label(CAT_YOLO_ROW.encode("utf-16")).issues[0].message


def test_class_names_with_special_characters_are_preserved():
    names = ["no", "on", "02146", "café", "a/b", "<b>", "=1+1", "1.10", "null"]
    assert load_yolo_label(CAT_YOLO_ROW, f"[{', '.join(names)}]").classes == names
    assert load_dataset({"classes.txt": "\r\n".join(names), "a.jpg": IMAGE, "a.txt": ""}).classes == names
    assert load_voc_label(make_voc_xml(("&lt;b&gt; café", *CAT_BOX[1:]))).boxes["a.jpg"][0][0] == "<b> café"


@pytest.mark.parametrize("name", ["tabby cat ", "tabby\xa0cat", "tabby\n  cat", "\ttabby\r\ncat\n", "\ufefftabby cat"])
def test_class_names_differing_in_invisible_characters_are_one_class(name):
    boxes = [("tabby cat", 1, 1, 9, 9), (name, 2, 2, 9, 9)]
    coco = load_coco_document(make_coco_document({"a.jpg": boxes}, {"tabby cat": 1, name: 2}))
    yolo = load_yolo_label(f"{CAT_YOLO_ROW}1 0.2 0.2 0.2 0.2", json.dumps(["tabby cat", name]))
    assert coco.classes == yolo.classes == list(coco.category_ids) == ["tabby cat"]
    for dataset in (coco, yolo, load_voc_label(make_voc_xml(*boxes))):
        assert [box[0] for box in dataset.boxes["a.jpg"]] == ["tabby cat"] * 2


@pytest.mark.parametrize(
    ("degrees", "expected_corners"),
    [(0, (40, 20, 60, 30)), (90, (45, 15, 55, 35)), (-270, (45, 15, 55, 35)), (150, (38.84, 15.67, 61.16, 34.33))],
)
def test_all_formats_cvat_rotation_gives_rotated_bounds(degrees, expected_corners):
    box = ("cat", 40, 20, 60, 30)
    document = make_coco_document({"a.jpg": [box]})
    document["annotations"][0]["attributes"] = {"rotation": degrees}
    attributes = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    for dataset in (
        load_coco_document(document),
        load_voc_label(make_voc_xml(box, object_tags=attributes)),
        load_cvat_document(
            make_cvat_xml(f'<box label="cat" xtl="40" ytl="20" xbr="60" ybr="30" rotation="{degrees}"/>')
        ),
    ):
        assert dataset.boxes["a.jpg"] == [("cat", *expected_corners)]


@pytest.mark.parametrize(
    "shapes",
    [
        [("cat", "rectangle", [[60, 35], [40, 15]])],
        [("cat", "rectangle", [[40, 15], [60, 15], [60, 35], [40, 35]])],
        [("cat", None, [[40, 15], [60, 15], [50, 35]])],
        [("cat", "circle", [[50, 25], [56, 33]])],
        [("cat", "polygon", [[40, 15], [45, 15], [45, 20]], 0), ("cat", "polygon", [[55, 30], [60, 30], [60, 35]], 0)],
    ],
)
def test_labelme_shape_gives_its_bounds(shapes):
    dataset = load_labelme_label(make_labelme_document(*shapes))
    assert (dataset.boxes, dataset.issues) == ({"a.jpg": [CAT_BOX], "b.jpg": []}, [])


def test_labelme_point_is_reported_and_never_gives_background():
    point, rectangle = ("nose", "point", [[1, 1]]), ("cat", "rectangle", [[40, 15], [60, 35]])
    dataset = load_labelme_label(make_labelme_document(point, rectangle))
    assert (dataset.boxes["a.jpg"], dataset.issue_codes) == ([CAT_BOX], ["unused-shape"])
    dataset = load_labelme_label(make_labelme_document(point))
    assert (list(dataset.boxes), dataset.issue_codes) == (["b.jpg"], ["bad-label"])


@pytest.mark.parametrize(
    "shapes",
    [
        f'<tag label="indoor"/><!-- comment -->{CVAT_BOX}><attribute name="color">red</attribute></box>',
        '<polygon label="cat" points="40,15;60,15;50,35"/>',
        '<ellipse label="cat" cx="50" cy="25" rx="10" ry="10" rotation="45"/>',
        '<mask label="cat" rle="0, 400" left="40" top="15" width="20" height="20"/>',
        '<polygon label="cat" points="40,15;45,15;45,20" group_id="1"/>'
        '<polygon label="cat" points="55,30;60,30;60,35" group_id="1"/>',
    ],
)
def test_cvat_shape_gives_its_bounds(shapes):
    dataset = load_cvat_document(make_cvat_xml(shapes))
    assert (dataset.boxes, dataset.issues) == ({"a.jpg": [CAT_BOX]}, [])


def test_cvat_invalid_shape_rejects_image_and_invalid_document_raises_user_error():
    (issue,) = load_cvat_document(make_cvat_xml('<box label="cat" xtl="1"/>')).issues
    assert (issue.location, issue.message) == ("/set/annotations.xml:2", "<box> has no ytl")
    with pytest.raises(UserError, match="CVAT for video"):
        load_cvat_document('<annotations><track id="0" label="cat"/></annotations>')
    with pytest.raises(UserError, match="entities"):
        load_cvat_document('<!DOCTYPE a [<!ENTITY a "aa">]>' + make_cvat_xml(""))


def test_voc_floats_zero_size_wrong_filename_and_parts_are_accepted():
    part = make_voc_xml(("head", 1, 2, 3, 4)).splitlines()[1].replace("object>", "part>")
    header = f"<filename>other.jpg</filename>{make_voc_size(0, 0)}"
    dataset = load_voc_label(
        make_voc_xml(("cat", 1, 1.5, 60.25, 50), header=header, object_tags=f"{part}<difficult>1</difficult>")
    )
    assert (dataset.boxes["a.jpg"], dataset.issues) == ([("cat", 1, 1.5, 60.25, 50)], [])
    assert dataset.annotations["a.jpg"][0].is_difficult
    assert not load_voc_label(make_voc_xml(CAT_BOX)).annotations["a.jpg"][0].is_difficult


def test_voc_declared_encoding_is_used():
    label = f'<?xml version="1.0" encoding="GBK"?>{make_voc_xml(("猫", *CAT_BOX[1:]))}'.encode("gbk")
    assert load_voc_label(label).boxes["a.jpg"][0][0] == "猫"


@pytest.mark.parametrize(
    ("label", "line", "message_part"),
    [
        (make_voc_xml(CAT_BOX)[:-20], 2, "not valid XML"),
        (make_voc_xml(CAT_BOX, ("cat", "", 1, 2, 3)), 3, "needs a number"),
        (make_voc_xml(("", 1, 1, 9, 9)), 2, "no <name>"),
        (make_voc_xml(CAT_BOX).replace("bndbox", "robndbox"), 2, "rotated"),
        (make_voc_xml(("cat", 0.1, 0.2, 0.5, 0.6)), 2, "pixels are expected"),
        (make_voc_xml(("cat", "nan", 2, 5, 6)), 2, "NaN"),
        ('<!DOCTYPE a [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]>' + make_voc_xml(("&b;", 1, 1, 9, 9)), None, "entities"),
        (make_voc_xml(CAT_BOX, header=make_voc_size(50, 100)), None, "is 100×50, but is declared as 50×100"),
    ],
)
def test_voc_invalid_file_is_rejected_with_its_line(label, line, message_part):
    dataset = load_voc_label(label)
    (issue,) = dataset.issues
    assert (list(dataset.boxes), issue.file, issue.line) == (["b.jpg"], "/set/a.xml", line)
    assert message_part in issue.message


@pytest.mark.parametrize(
    ("size_tag", "box", "issue_codes"),
    [
        ("", (10, 5, 30, 20), ["exif-rotation"]),
        (make_voc_size(50, 100), (10, 5, 30, 20), []),
        (make_voc_size(100, 50), (30, 10, 45, 30), ["turned-boxes"]),
        (make_voc_size(100, 200), (5, 2.5, 15, 10), ["scaled-boxes"]),
    ],
)
def test_voc_declared_size_selects_coordinate_system(size_tag, box, issue_codes):
    dataset = load_voc_label(make_voc_xml(("cat", 10, 5, 30, 20), header=size_tag), make_jpeg(orientation=6))
    assert (dataset.boxes["a.jpg"], dataset.issue_codes) == ([("cat", *box)], issue_codes)


def test_coco_files_with_different_ids_merge_by_name_and_keep_val_ids():
    dog = ("dog", 1, 2, 30, 40)
    train = make_coco_document({"a.jpg": [CAT_BOX, dog]}, {"pets": 0, "dog": 3, "cat": 18, "fox": 90})
    for category in train["categories"][1:]:
        category["supercategory"] = "pets"
    val = make_coco_document({"b.jpg": [dog]}, {"cat": 0, "dog": 1, "fox": 2})
    dataset = load_dataset({"train.json": train, "val.json": val, "a.jpg": IMAGE, "b.jpg": IMAGE})
    assert dataset.boxes == {"a.jpg": [CAT_BOX, dog], "b.jpg": [dog]}
    assert dataset.classes == ["dog", "cat", "fox"]
    assert dataset.category_ids == {"cat": 0, "dog": 1, "fox": 2}


def test_coco_crowd_flag_area_and_string_ids_are_read():
    document = make_coco_document({"a.jpg": [CAT_BOX, ("cat", 0, 0, 10, 10), CAT_BOX]})
    document["images"][0]["id"] = "0"
    document["annotations"][1] |= {"iscrowd": 1, "area": 60}
    document["annotations"][2]["image_id"] = 5
    dataset = load_coco_document(document)
    assert [(box.is_crowd, box.area) for box in dataset.annotations["a.jpg"]] == [(False, 400), (True, 60)]
    assert dataset.issue_codes == ["unused-label"]


@pytest.mark.parametrize(
    ("overrides", "message_part"),
    [
        ({"category_id": 0}, "0-based and 1-based"),
        ({"bbox": [1, 2, 3, 4, 0.5]}, "rotated"),
        ({"bbox": None}, "bbox is"),
    ],
)
def test_coco_invalid_annotation_is_reported_with_its_index(overrides, message_part):
    document = make_coco_document({"a.jpg": [CAT_BOX, CAT_BOX]})
    document["annotations"][1] |= overrides
    (issue,) = load_coco_document(document).issues
    assert issue.message.startswith("annotations[1]")
    assert message_part in issue.message


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"images": [],\n"annotations": [}', "all.json:2: not valid JSON"),
        (make_coco_document({"a.jpg": []}, {" ": 1}), "the id 1 has an empty name"),
        ([{"image_id": 1, "score": 0.5}], "the top level"),
        ({"images": [{"id": 1}], "annotations": []}, "the id 1 has no file_name or coco_url"),
        (make_coco_document({"a.jpg": []}, {"cat": 1, "dog": 1}), "two categories have the id 1"),
    ],
)
def test_coco_invalid_document_raises_user_error(document, message):
    with pytest.raises(UserError, match=message):
        load_coco_document(document)


@st.composite
def generate_box(draw):
    xs, ys = (sorted(draw(st.sets(st.integers(2, side), min_size=2, max_size=2))) for side in (100, 50))
    return draw(st.sampled_from(["cat", "dog"])), xs[0], ys[0], xs[1], ys[1]


@given(st.lists(generate_box(), max_size=6, unique=True))
def test_all_formats_random_boxes_round_trip(expected_boxes):
    rows = "".join(
        f"{int(name == 'dog')} {(x1 + x2) / 200} {(y1 + y2) / 100} {(x2 - x1) / 100} {(y2 - y1) / 50}\n"
        for name, x1, y1, x2, y2 in expected_boxes
    )
    for dataset in (
        load_yolo_label(rows),
        load_voc_label(make_voc_xml(*expected_boxes)),
        load_coco_document(make_coco_document({"a.jpg": expected_boxes}, {"dog": 4, "cat": 9})),
    ):
        assert (dataset.boxes["a.jpg"], dataset.issues) == (expected_boxes, [])


@given(st.data())
@pytest.mark.parametrize(
    ("load_label", "label"),
    [
        (load_yolo_label, CAT_YOLO_ROW * 2),
        (load_voc_label, make_voc_xml(CAT_BOX, header=make_voc_size(100, 50))),
        (load_coco_document, json.dumps(make_coco_document({"a.jpg": [CAT_BOX]}))),
        (load_labelme_label, json.dumps(make_labelme_document(("cat", "rectangle", [[40, 15], [60, 35]])))),
        (load_cvat_document, make_cvat_xml(f"{CVAT_BOX}/>")),
    ],
    ids=["yolo", "voc", "coco", "labelme", "cvat"],
)
def test_all_formats_corrupted_file_gives_valid_boxes_or_an_issue(load_label, label, data):
    start, length = data.draw(st.integers(0, len(label))), data.draw(st.integers(0, 3))
    replacement = data.draw(st.text('0179.,-e"<>[]{} \n\0é', max_size=3))
    try:
        dataset = load_label(label[:start] + replacement + label[start + length :])
    except UserError as error:
        assert "/set" in str(error)
        return
    assert "a.jpg" in dataset.boxes or any(issue.level in ("error", "rejected") for issue in dataset.issues)
    corners = np.array([box[1:] for box in dataset.boxes.get("a.jpg", [])]).reshape(-1, 2, 2)
    assert ((corners[:, 0] >= 0) & (corners[:, 0] < corners[:, 1]) & (corners[:, 1] <= (100, 50))).all()


def test_yolo_box_with_two_scores_is_not_read_as_a_triangle_silently():
    annotations = parse_yolo_labels(b"0 0.50 0.50 0.20 0.20 0.91 0.87", "a.txt", class_names={0: "cat"})
    assert [issue.code for issue in annotations.issues] == ["ambiguous-row"]
