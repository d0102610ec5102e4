import pytest

from tests.support.datasets import (
    CAT_BOX,
    CAT_YOLO_ROW,
    load_dataset,
    make_coco_document,
    make_file_index,
    make_jpeg,
    make_labelme_document,
    make_voc_xml,
)
from yolo_core.datasets import formats
from yolo_core.datasets.formats.image_folder import read_image_folder
from yolo_core.datasets.records import BoxAnnotation, ImageAnnotations, Sample, SourceDataset
from yolo_core.errors import UserError

IMAGE_A, IMAGE_B, CAT_XML = make_jpeg(), make_jpeg(), make_voc_xml(CAT_BOX)
CAT_LABELME = make_labelme_document(("cat", "rectangle", [[40, 15], [60, 35]]))
CVAT_IMAGE = '<image name="{}" subset="{}"><box label="cat" xtl="40" ytl="15" xbr="60" ybr="35"/></image>'
YAML_NAMES = "names: [cat]\n"
DARKNET_FILES = {
    "obj.data": "classes = 1\ntrain = data/t.txt\nvalid = data/v.txt\nnames = data/obj.names",
    "obj.names": "cat",
}


def make_labeled_images(train_directory, val_directory, suffix=".txt", label_directories=None):
    """Return a.jpg for train and b.jpg for val. Their labels are beside them unless `label_directories` is given."""
    label = {".txt": CAT_YOLO_ROW, ".xml": CAT_XML, ".json": CAT_LABELME}[suffix]
    train_labels, val_labels = label_directories or (train_directory, val_directory)
    return {
        f"{train_directory}/a.jpg": IMAGE_A,
        f"{val_directory}/b.jpg": IMAGE_B,
        f"{train_labels}/a{suffix}": label,
        f"{val_labels}/b{suffix}": label,
    }


VOC_FILES = make_labeled_images("JPEGImages", "JPEGImages", ".xml", ("Annotations", "Annotations"))
TYPE_FIRST_FILES = make_labeled_images("images/train", "images/val", label_directories=("labels/train", "labels/val"))
SPLIT_FIRST_FILES = make_labeled_images(
    "train/images", "valid/images", label_directories=("train/labels", "valid/labels")
)
COCO_A, COCO_B = make_coco_document({"a.jpg": [CAT_BOX]}), make_coco_document({"b.jpg": [CAT_BOX]})
LAYOUTS = {
    "voc": VOC_FILES
    | {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "b\n", "SegmentationClass/a.png": IMAGE_A},
    "voc with trainval": VOC_FILES | {"ImageSets/Main/trainval.txt": "a\r\nb", "ImageSets/Main/val.txt": "b.jpg\n"},
    "voc beside": make_labeled_images("train", "validation", ".xml"),
    "voc in sibling directories": make_labeled_images(
        "train/fotos", "valid/fotos", ".xml", ("train/xmls", "valid/xmls")
    ),
    "coco": {
        "annotations/instances_train2017.json": COCO_A,
        "annotations/instances_val2017.json": COCO_B,
        "annotations/captions_val2017.json": {"images": [], "annotations": [{"caption": "a cat"}]},
        "train2017/a.jpg": IMAGE_A,
        "val2017/b.jpg": IMAGE_B,
    },
    "roboflow coco": {
        "train/_annotations.coco.json": COCO_A,
        "valid/_annotations.coco.json": COCO_B,
        "train/a.jpg": IMAGE_A,
        "valid/b.jpg": IMAGE_B,
    },
    "lvis, whose val has images of train2017": {
        "lvis_v1_train.json": COCO_A | {"images": [{"id": 0, "coco_url": "http://example.org/train2017/a.jpg"}]},
        "lvis_v1_val.json": COCO_B | {"images": [{"id": 0, "coco_url": "http://example.org/train2017/b.jpg"}]},
        "train2017/a.jpg": IMAGE_A,
        "train2017/b.jpg": IMAGE_B,
    },
    "labelme": make_labeled_images("train", "val", ".json") | {"labels.txt": "__ignore__\ncat"},
    "cvat project": {
        "annotations.xml": f"<annotations>{CVAT_IMAGE.format('a.jpg', 'Train')}"
        f"{CVAT_IMAGE.format('b.jpg', 'Validation')}</annotations>",
        "images/Train/a.jpg": IMAGE_A,
        "images/Validation/b.jpg": IMAGE_B,
    },
    "yaml with capitalized keys": TYPE_FIRST_FILES
    | {"data.yaml": f"{YAML_NAMES}Train: images/train\nValidation: images/val"},
    "yaml with image files": TYPE_FIRST_FILES
    | {"data.yaml": f"{YAML_NAMES}train: [images/train/a.jpg]\nval: [images/val/b.jpg]"},
    "yaml with directories": TYPE_FIRST_FILES
    | {"data.yaml": f"{YAML_NAMES}train: images/train\nval: images/val\ntest:\n"},
    "yaml with a map and a path": TYPE_FIRST_FILES
    | {"set.yml": "names:\n  0: cat\npath: ../datasets/set\ntrain: [images/train]\nval: images/val"},
    "yaml with lists": TYPE_FIRST_FILES
    | {
        "data.yaml": f"{YAML_NAMES}train: t.txt\nval: v.txt",
        "t.txt": "./images/train/a.jpg",
        "v.txt": "images/val/b.jpg",
    },
    "yaml with only names": TYPE_FIRST_FILES | {"data.yaml": YAML_NAMES},
    "roboflow yaml": SPLIT_FIRST_FILES
    | {"data.yaml": f"{YAML_NAMES}nc: 1\ntrain: ../train/images\nval: ../valid/images"},
    "yaml with a split alias": SPLIT_FIRST_FILES | {"data.yaml": f"{YAML_NAMES}train: train\nval: val/images"},
    "classes.txt": SPLIT_FIRST_FILES | {"classes.txt": "cat\n\n", "README.txt": "About"},
    "classes.txt beside": make_labeled_images("train", "val") | {"train/classes.txt": "cat", "val/classes.txt": "cat"},
    "classes.txt and lists": make_labeled_images("all", "all")
    | {"classes.txt": "cat", "train.txt": "a.jpg", "val.txt": "b.jpg"},
    "darknet with foreign paths": DARKNET_FILES
    | make_labeled_images("my photos", "my photos")
    | {"t.txt": "/home/user/darknet/my photos/a.jpg\r\n", "v.txt": "C:\\darknet\\my photos\\b.jpg"},
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_read_dataset_each_layout_gives_same_samples(files):
    dataset = load_dataset(files)
    assert {name[-5:]: split for name, split in dataset.splits.items()} == {"a.jpg": "train", "b.jpg": "val"}
    assert list(dataset.boxes.values()) == [[CAT_BOX], [CAT_BOX]]
    assert dataset.issues == []


def test_coco_file_finds_images_in_image_root_or_sibling_directory():
    assert load_dataset({"a.json": COCO_A, "/photos/a.jpg": IMAGE_A}, "a.json", image_root="/photos").boxes == {
        "a.jpg": [CAT_BOX]
    }
    assert load_dataset(LAYOUTS["coco"], "annotations/instances_val2017.json").splits == {"val2017/b.jpg": "val"}


def test_yolo_labels_in_image_root_are_used_only_as_fallback():
    image_files = {"/photos/a.jpg": IMAGE_A, "/photos/a.txt": CAT_YOLO_ROW, "/photos/old.json": COCO_A}
    assert load_dataset(image_files | {"data.yaml": YAML_NAMES}, image_root="/photos").boxes == {"a.jpg": [CAT_BOX]}
    assert load_dataset(image_files | {"classes.txt": "cat", "a.txt": ""}, image_root="/photos").boxes == {"a.jpg": []}


def test_label_matching_ignores_suffix_case_and_unicode_form():
    files = {
        "a.JPG": IMAGE_A,
        "a.xml": CAT_XML,
        "b.jpeg": IMAGE_B,
        "b.jpeg.XML": CAT_XML,
        "cafe\u0301.png": IMAGE_A,
        "caf\xe9.xml": CAT_XML,
    }
    assert list(load_dataset(files).boxes.values()) == [[CAT_BOX]] * 3


def test_label_matching_same_stem_in_two_splits_keeps_labels_apart():
    files = TYPE_FIRST_FILES | {"data.yaml": YAML_NAMES, "images/val/a.jpg": IMAGE_B}
    dataset = load_dataset(files)
    assert (dataset.boxes["images/train/a.jpg"], dataset.boxes["images/val/a.jpg"]) == ([CAT_BOX], [])
    assert dataset.issue_codes == ["missing-label"]


def test_coco_same_name_in_other_directory_is_not_matched():
    dataset = load_dataset({"instances_train.json": COCO_A, "val/a.jpg": IMAGE_A})
    assert (dataset.boxes, dataset.issue_codes) == ({}, ["missing-image"])
    dataset = load_dataset(
        {"all.json": make_coco_document({"one/a.jpg": [CAT_BOX]}), "one/b.jpg": IMAGE_B, "two/a.jpg": IMAGE_A}
    )
    assert (dataset.boxes, dataset.issue_codes) == ({}, ["missing-image"])
    assert load_dataset({"all.json": COCO_A, "one/a.jpg": IMAGE_A, "two/a.jpg": IMAGE_B}).issue_codes == [
        "ambiguous-image"
    ]
    document = make_coco_document({"old/a.jpg": [CAT_BOX], "new/a.jpg": []})
    assert load_dataset({"all.json": document, "a.jpg": IMAGE_A}).issue_codes == ["ambiguous-image"] * 2


def test_label_matching_reports_missing_and_unused_labels_but_not_empty_ones():
    files = {"classes.txt": "cat", "a.jpg": IMAGE_A, "a.txt": "", "b.jpg": IMAGE_B, "c.txt": CAT_YOLO_ROW}
    dataset = load_dataset(files)
    assert dataset.boxes == {"a.jpg": [], "b.jpg": []}
    assert {(issue.code, issue.file) for issue in dataset.issues} == {
        ("missing-label", "/set/b.jpg"),
        ("unused-label", "/set/c.txt"),
    }


def test_label_matching_previews_and_same_stem_images_are_not_background():
    dataset = load_dataset(VOC_FILES | {"previews/a.jpg": IMAGE_B, "JPEGImages/b.png": IMAGE_A})
    assert dataset.boxes == {"JPEGImages/a.jpg": [CAT_BOX]}
    assert dataset.issue_codes == ["ambiguous-image", "ambiguous-image", "unused-images"]


def test_image_list_missing_image_reports_line_and_candidate_paths():
    (issue,) = load_dataset(
        LAYOUTS["darknet with foreign paths"] | {"t.txt": "my photos/a.jpg\n\nmy photos/c.jpg"}
    ).issues
    assert (issue.code, issue.location) == ("missing-image", "/set/t.txt:3")
    assert "/set/my photos/c.jpg, /set/c.jpg" in issue.message


@pytest.mark.parametrize("reference", ["../private/me.jpg", "/private/me.jpg"])
def test_find_image_reference_outside_dataset_is_rejected(reference):
    dataset = load_dataset(
        {"all.json": make_coco_document({reference: [CAT_BOX]}), "a.jpg": IMAGE_A, "/private/me.jpg": IMAGE_B}
    )
    assert (dataset.boxes, dataset.issue_codes) == ({}, ["outside-dataset"])
    assert reference in dataset.issues[0].message


def test_read_dataset_second_format_and_missing_test_split_are_reported():
    files = LAYOUTS["roboflow yaml"] | {"train/xml/a.xml": CAT_XML}
    files["data.yaml"] += "\ntest: ../test/images"
    assert load_dataset(files).issue_codes == ["other-format", "skipped-split"]


@pytest.mark.parametrize("main_suffix", [".txt", ".xml", ".json"])
@pytest.mark.parametrize("other_suffix", [".txt", ".xml", ".json"])
def test_read_dataset_mixed_formats_give_each_image_its_own_label(main_suffix, other_suffix):
    files = {"classes.txt": "cat", "train/b.jpg": IMAGE_B} | make_labeled_images("train", "val", main_suffix)
    dataset = load_dataset(files | make_labeled_images("extra", "train", other_suffix))
    assert (list(dataset.boxes.values()), dataset.issues) == ([[CAT_BOX]] * 4, [])


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("train/a.xml", make_voc_xml()),
        ("old.xml", CAT_XML),
        ("train/a.json", make_labelme_document()),
        ("train/a.json", [{"image": "a.jpg", "annotations": []}]),
        ("train/notes.json", {}),
    ],
)
def test_read_dataset_stray_file_is_reported_and_changes_no_label(path, content):
    files = LAYOUTS["classes.txt beside"] | make_labeled_images("val", "train") | {path: content}
    dataset = load_dataset(files)
    assert list(dataset.boxes.values()) == [[CAT_BOX]] * 4
    assert [(issue.code, issue.file) for issue in dataset.issues] == [("other-format", f"/set/{path}")]


def test_read_dataset_text_label_without_class_names_is_not_background():
    dataset = load_dataset(VOC_FILES | {"JPEGImages/c.jpg": IMAGE_A, "JPEGImages/c.txt": CAT_YOLO_ROW})
    assert (len(dataset.boxes), dataset.issue_codes) == (2, ["bad-label"])
    assert "classes.txt" in dataset.issues[0].message


def test_read_dataset_unsupported_image_is_rejected_by_name_unless_converted():
    files = {"train/c.HEIC": b"", "train/c.txt": CAT_YOLO_ROW, "train/d.gif": b"", "train/a.heic": b""}
    dataset = load_dataset(LAYOUTS["classes.txt beside"] | files)
    assert dataset.boxes == {"train/a.jpg": [CAT_BOX], "val/b.jpg": [CAT_BOX]}
    assert {issue.file: issue.code for issue in dataset.issues} == {
        "/set/train/a.heic": "unused-images",
        "/set/train/c.HEIC": "bad-image",
        "/set/train/d.gif": "bad-image",
    }


@pytest.mark.parametrize("entries", ["train: images/train\nval: images/new", "Train: images/train\ntrain: train.txt"])
def test_yaml_empty_val_directory_or_placeholder_key_is_skipped(entries):
    dataset = load_dataset(TYPE_FIRST_FILES | {"data.yaml": YAML_NAMES + entries, "images/new/.gitkeep": ""})
    assert dataset.splits == {"images/train/a.jpg": "train"}
    assert dataset.issue_codes == ["skipped-split", "unused-images"]


def test_coco_more_files_than_are_probed_are_all_read():
    files = {f"{index}/all.json": COCO_A for index in range(25)} | {f"{index}/a.jpg": IMAGE_A for index in range(25)}
    assert len(load_dataset(files).boxes) == 25


def make_yaml_dataset(text):
    return TYPE_FIRST_FILES | {"data.yaml": text, "/private/me.jpg": IMAGE_A}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": IMAGE_A}, "found no labels in /set"),
        ({"a.xml": CAT_XML}, "found no images in /set\n.*--images"),
        ({"a.xml": CAT_XML, "b.jpg": IMAGE_B}, "match none of the images"),
        (TYPE_FIRST_FILES, "no class names\nAdd a classes.txt"),
        (TYPE_FIRST_FILES | {"classes.txt": "cat\n\ndog"}, "classes.txt:2: a blank line"),
        (TYPE_FIRST_FILES | {"classes.txt": "caf\xe9".encode("latin-1")}, "classes.txt is not UTF-8"),
        (make_yaml_dataset(f"{YAML_NAMES}train: ../private"), "data.yaml:2: ../private points outside"),
        (
            make_yaml_dataset(f"{YAML_NAMES}train: images/train\nval: extra/images"),
            "data.yaml:3: extra/images was not found at /set/extra",
        ),
        (make_yaml_dataset(f"{YAML_NAMES}nc: 2"), "data.yaml:2: 2 classes are declared but 1"),
        ({"a.jpg": IMAGE_A, "annotations.xml": ""}, "/set/annotations.xml is empty"),
        (LAYOUTS["roboflow coco"] | {"valid/_annotations.coco.json": ""}, "valid/_annotations.coco.json:1: not valid"),
        (LAYOUTS["classes.txt and lists"] | {"train.txt": ""}, "/set/train.txt contains no images"),
        (TYPE_FIRST_FILES | {"classes.txt": "\n"}, "classes.txt is empty"),
        (make_yaml_dataset("names:\n  0: cat\n  00: dog"), "data.yaml:3: the key `0` is repeated"),
        (make_yaml_dataset(f"{YAML_NAMES}val: a\nval: b"), "data.yaml:3: the key `val` is repeated"),
        (make_yaml_dataset("names: [cat, ' ']"), "class 1 in `names` has an empty name"),
        (make_yaml_dataset(f"{YAML_NAMES}train: new") | {"new/.gitkeep": ""}, "/set/new contains no images"),
        (make_yaml_dataset("names: 3"), "data.yaml:1: `names` must be"),
        (make_yaml_dataset("names: [cat"), "data.yaml is not valid YAML"),
        (make_yaml_dataset("a: &a [x, x]\nb: &b [*a, *a]\nnames: [*b, *b]"), "data.yaml:2: YAML aliases"),
        (make_yaml_dataset(YAML_NAMES) | {"other.yaml": YAML_NAMES}, "each describe a dataset"),
        (TYPE_FIRST_FILES | DARKNET_FILES, "obj.data:2: data/t.txt was not found at /set/data/t.txt, /set/t.txt"),
        ({"one.json": COCO_A, "two.json": COCO_A, "a.jpg": IMAGE_A}, "both label a.jpg"),
    ],
)
def test_read_dataset_invalid_layout_error_names_file_and_cause(files, message):
    with pytest.raises(UserError, match=message):
        load_dataset(files)


def test_read_image_folder_with_or_without_splits_assigns_classes():
    def read_splits_and_classes(*paths):
        source = read_image_folder(make_file_index(dict.fromkeys(paths, IMAGE_A)))
        return [(sample.split, sample.annotations.boxes[0].class_name) for sample in source.samples]

    assert read_splits_and_classes("train/n01/images/a.JPEG", "val/n02/b.JPEG", "test/c.JPEG") == [
        ("train", "n01"),
        ("val", "n02"),
    ]
    assert read_splits_and_classes("car/a.jpg", "train/b.jpg") == [(None, "car"), (None, "train")]
    with pytest.raises(UserError, match="/set/val contains images that are in no class"):
        read_splits_and_classes("train/n01/a.JPEG", "train/n02/b.JPEG", "val/c.JPEG")


def test_formats_new_record_is_listed_detected_and_read(monkeypatch):
    def read_csv_dataset(file_index, paths, split_name):
        samples = []
        for line, row in file_index.read_lines(paths[0]):
            reference, class_name, *corners = row.split(",")
            annotations = ImageAnnotations([BoxAnnotation(class_name, tuple(map(float, corners)), line)])
            image_path = file_index.find_image(reference, paths[0], None, line)
            samples.append(Sample(None, image_path, reference, paths[0], annotations))
        return SourceDataset(samples)

    csv_format = formats.DatasetFormat(
        name="CSV",
        file_hint=".csv",
        find_files=lambda file_index: file_index.list_files(".csv"),
        read_dataset=read_csv_dataset,
        descriptor_suffixes=(".csv",),
    )
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, csv_format))

    files = {"a.jpg": IMAGE_A, "boxes.csv": "a.jpg,cat,40,15,60,35"}
    assert ".csv" in formats.get_dataset_suffixes()
    assert load_dataset(files).boxes == load_dataset(files, "boxes.csv").boxes == {"a.jpg": [CAT_BOX]}
    with pytest.raises(UserError, match=r"supported formats are .* CSV \(\.csv\)"):
        load_dataset({"a.jpg": IMAGE_A})
