import pytest

from tests.support.datasets import CAT_BOX, load_dataset, make_coco_document, make_file_index, make_jpeg, make_voc_xml
from yolo_core.datasets.directory_matching import pair_labels
from yolo_core.datasets.directory_names import SplitResolver
from yolo_core.datasets.paths import get_parent

IMAGE = make_jpeg()


def pair_directories(image_directories, label_directories, image_root=None):
    """Put f.jpg and f.txt in the directories, and return the paired (image, label) directories."""
    files = {f"{name}/f.jpg": IMAGE for name in image_directories} | {f"{name}/f.txt": "" for name in label_directories}
    file_index = make_file_index(files, image_root=image_root)
    pairs = pair_labels(file_index, file_index.list_files(".txt"))
    return {tuple(get_parent(path).removeprefix("/set/") for path in reversed(pair)) for pair in pairs}


@pytest.mark.parametrize(
    "expected_pairs",
    [
        [("images/1/2", "labels/1/2"), ("images/2/1", "labels/2/1"), ("images/1/1", "labels/1/1")],
        [("images/1", "labels/1"), ("images/1/1", "labels/1/1"), ("images", "labels")],
        [("fotos/1/2", "marks/1/2"), ("fotos/2/1", "marks/2/1")],
        [("a/fotos", "a/marks"), ("b/fotos", "b/marks")],
        [("a/images", "labels/a"), ("b/images", "labels/b")],
        [("images/val2017", "labels/valid"), ("images/train2017", "labels/train")],
        [("train_images", "train_labels"), ("val_images", "val_labels")],
        [("images/photos", "labels/photos"), ("images/frames", "labels/frames")],
        [("images/vidA", "labels")],
        [("images", "export/v2/xml")],
    ],
)
def test_pair_labels_each_image_gets_label_at_its_own_path(expected_pairs):
    assert pair_directories(*zip(*expected_pairs, strict=True)) == set(expected_pairs)


@pytest.mark.parametrize(
    ("image_directory", "label_directory"),
    [
        ("images/vidC", "labels/vidB"),
        ("vidC/images", "vidB/labels"),
        ("images/train/vidC", "labels/train/vidB"),
        ("images/1/2", "labels/2/1"),
        ("images/val", "labels/train"),
        ("fotos/vidC", "marks/vidB"),
        ("VOC2007/JPEGImages", "VOC2012/Annotations"),
    ],
)
def test_pair_labels_label_of_another_directory_is_not_taken(image_directory, label_directory):
    assert pair_directories([image_directory], [label_directory]) == set()


def test_pair_labels_peer_of_labeled_directory_is_not_a_sibling_of_any_name():
    assert pair_directories(["vidA", "vidC"], ["vidA", "vidB"]) == {("vidA", "vidA")}


def test_pair_labels_image_root_selects_its_label_directory():
    files = {"/photos/vidC/f.jpg": IMAGE, "labels/vidB/f.txt": "", "labels/vidC/g.txt": ""}
    file_index = make_file_index(files, image_root="/photos/vidC")
    assert pair_labels(file_index, file_index.list_files(".txt")) == []


def test_label_matching_one_label_for_two_directories_rejects_both_images():
    dataset = load_dataset({"images/a/f.jpg": IMAGE, "images/b/f.jpg": IMAGE, "labels/f.xml": make_voc_xml(CAT_BOX)})
    assert (dataset.boxes, dataset.issue_codes) == ({}, ["ambiguous-image"] * 2)


@pytest.mark.parametrize("reference", ["1/2/f.jpg", "/home/user/images/3/2/f.jpg"])
def test_find_image_missing_image_is_not_replaced_by_one_in_another_directory(reference):
    files = {
        "all.json": make_coco_document({reference: [CAT_BOX]}),
        "images/2/2/f.jpg": IMAGE,
        "images/1/2/g.jpg": IMAGE,
    }
    assert load_dataset(files).boxes == {}


def test_voc_list_entry_with_directories_selects_its_own_image():
    files = {"ImageSets/Main/train.txt": "1/2/f\n12/f", "ImageSets/Main/val.txt": "2/2/f\n"}
    for directory in ("1/2", "2/2", "112", "12"):
        files |= {f"JPEGImages/{directory}/f.jpg": IMAGE, f"Annotations/{directory}/f.xml": make_voc_xml(CAT_BOX)}
    assert load_dataset(files).splits == {
        "JPEGImages/1/2/f.jpg": "train",
        "JPEGImages/12/f.jpg": "train",
        "JPEGImages/2/2/f.jpg": "val",
    }


@pytest.mark.parametrize(
    "expected_splits",
    [
        {"train/Train": "train", "train/test tube": "train", "validation/Train": "val", "validation/test tube": "val"},
        {"train/Test": "train", "train/Train": "train", "test/Test": "test", "test/Train": "test"},
        {"Train/train": "train", "Train/val": "val", "test_tube/train": "train", "test_tube/val": "val"},
        {"beaker": None, "test tube": None, "test_strip": None, "train-station": None},
        {"Train": "train", "test tube": None},
        {"valid": None, "invalid": None},
        {"val/Train": "val", "val/Bus": "val"},
        {"test_project/train": "train", "test_project/valid": "val"},
        {"training/train": "train", "training/val": "val", "testing": "test"},
        {"WIDER_train": "train", "WIDER_test": "test", "previews": None},
        {"obj_train_data": "train", "obj_Validation_data": "val", "VisDrone2019-DET-test-dev": "test"},
        {"train_day": "train", "test_night": "test", "annotations": None},
        {"images/val2017": "val", "images/extra": None},
    ],
)
def test_split_resolver_only_directory_that_names_split_decides(expected_splits):
    resolver = SplitResolver(expected_splits)
    assert {path: resolver.get_split(path) for path in expected_splits} == expected_splits


def test_infer_descriptor_splits_class_name_in_file_name_is_no_split():
    file_index = make_file_index({})
    for expected_splits in (
        {"/set/test_tubes.json": None},
        {"/set/wheat_test2020.json": "test"},
        {"/set/test_tubes_train.json": "train", "/set/test_tubes_valid.json": "val"},
        {"/set/train/test tubes.json": "train", "/set/valid/test tubes.json": "val"},
    ):
        assert file_index.infer_descriptor_splits(expected_splits) == expected_splits
