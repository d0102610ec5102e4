"""Images that splits or sources share, and splits whose boxes are all ignored."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.data.dataset import PreparedDataset
from pipelines.data.preparation.cache import prepare_classification_dataset, prepare_dataset
from pipelines.prepare import prepare
from tests.support.datasets import CAT_BOX, CAT_YOLO_ROW, make_coco_document, make_jpeg, write_files
from tests.support.preparation import get_issue_codes, make_voc_files, write_source
from yolo_core.errors import UserError

DOG_BOX = ("dog", 2, 3, 20, 30)
DIFFICULT_TAG = "<difficult>1</difficult>"


def get_image_numbers(dataset, split_name):
    return sorted(int(Path(name).stem) for name in dataset.load_split(split_name).image_names)


def write_sources(tmp_path, **files_by_source):
    directories = [write_files(tmp_path / name, files) for name, files in files_by_source.items()]
    return write_source(tmp_path, {}).with_changes(data=directories)


def make_coco_files(split, boxes, crowd_indices):
    document = make_coco_document({f"{split}-0.jpg": boxes}, {"cat": 1, "dog": 2})
    for index in crowd_indices:
        document["annotations"][index]["iscrowd"] = 1
    return {f"{split}.json": document, f"{split}-0.jpg": make_jpeg()}


def test_image_in_train_and_val_is_left_out_of_training(tmp_path):
    files = make_voc_files("train", 5) | make_voc_files("val", 4, start=2) | make_voc_files("test", 1)
    config = write_source(tmp_path, files, max_side=64)
    result = prepare(config)
    dataset = PreparedDataset.open(result.dataset)
    assert [get_image_numbers(dataset, name) for name in ("train", "val", "test")] == [[0, 1], [2, 3, 4, 5], [0]]
    assert get_issue_codes(result) == ["leaked-image"] * 3 + ["trained-image"]
    assert result.findings[0].file == f"{tmp_path}/set/train/2.jpg"
    assert get_image_numbers(prepare_dataset(config, split_name="train"), "train") == [0, 1]
    for all_images in (dataset, prepare_dataset(config, split_name="all")):
        assert get_image_numbers(all_images, "all") == list(range(6))


@pytest.mark.parametrize("layout", ["copied", "named", "two sources"])
def test_val_that_repeats_train_is_replaced_by_the_usual_holdout(tmp_path, layout):
    expected = prepare_dataset(write_source(tmp_path, make_voc_files("all", 30), "undivided"))
    if layout == "copied":
        config = write_source(tmp_path, make_voc_files("train", 30) | make_voc_files("val", 30))
    elif layout == "named":
        files = {f"images/{number}.jpg": make_jpeg(serial=number) for number in range(30)}
        files |= {f"labels/{number}.txt": CAT_YOLO_ROW for number in range(30)}
        config = write_source(tmp_path, files | {"data.yaml": "train: images\nval: images\nnames: [cat]"})
    else:
        config = write_sources(tmp_path, first=make_voc_files("train", 30), second=make_voc_files("val", 30))
    config = config.with_changes(max_side=64)

    assert get_issue_codes(prepare(config)) == ["no-validation-split"]
    dataset = prepare_dataset(config)
    for name in ("train", "val"):
        assert get_image_numbers(dataset, name) == get_image_numbers(expected, name)
    assert dataset.load_split("val").read_image(0) == make_jpeg(
        serial=int(Path(dataset.load_split("val").image_names[0]).stem)
    )


def test_source_whose_val_repeats_train_still_trains_when_merged(tmp_path):
    repeated = make_voc_files("train", 2) | make_voc_files("val", 2)
    clean = make_voc_files("train", 1, start=2) | make_voc_files("val", 1, start=3)
    result = prepare(write_sources(tmp_path, repeated=repeated, clean=clean))
    assert (result.splits["train"].images, result.splits["val"].images) == (2, 2)


def test_split_train_of_undivided_source_excludes_the_holdout(tmp_path):
    config = write_source(tmp_path, make_voc_files("all", 30))
    expected_numbers = get_image_numbers(prepare_dataset(config), "train")
    assert get_image_numbers(prepare_dataset(config, split_name="train"), "train") == expected_numbers
    assert len(expected_numbers) < 30


def test_merged_sources_keep_one_copy_of_shared_images(tmp_path):
    first = make_voc_files("train", 3) | make_voc_files("val", 1, start=9)
    second = make_voc_files("train", 3, start=1, boxes=[("cat", 40.4, 15, 60, 35)]) | make_voc_files("val", 1, start=9)
    config = write_sources(tmp_path, first=first, second=second)
    assert get_issue_codes(prepare(config)) == ["repeated-image"] * 3
    assert [get_image_numbers(prepare_dataset(config), name) for name in ("train", "val")] == [[0, 1, 2, 3], [9]]


def test_copies_within_one_source_are_kept(tmp_path):
    files = make_voc_files("train/a", 1) | make_voc_files("train/b", 1) | make_voc_files("val", 1, start=1)
    result = prepare(write_source(tmp_path, files))
    assert (result.splits["train"].images, result.findings) == (2, [])


@pytest.mark.parametrize(
    ("first_boxes", "second_boxes", "expected_boxes"),
    [
        ([CAT_BOX], [("cat", 1, 1, 9, 9)], [CAT_BOX]),
        ([CAT_BOX], [("dog", *CAT_BOX[1:])], [CAT_BOX]),
        ([CAT_BOX], [], [CAT_BOX]),
        ([], [CAT_BOX], [CAT_BOX]),
        ([CAT_BOX], [DOG_BOX], [CAT_BOX, DOG_BOX]),
    ],
)
def test_conflicting_labels_are_reported_and_merged(tmp_path, first_boxes, second_boxes, expected_boxes):
    first = make_voc_files("train", 1, boxes=first_boxes) | make_voc_files("train", 1, start=1)
    second = make_voc_files("train", 1, boxes=second_boxes) | make_voc_files("val", 1, start=2)
    result = prepare(write_sources(tmp_path, first=first, second=second))
    (issue,) = (issue for issue in result.findings if issue.code == "labelled-twice")
    assert f"conflicting labels in {tmp_path}/first/train/0.xml and {tmp_path}/second/train/0.xml" in issue.message
    train = PreparedDataset.open(result.dataset).load_split("train")
    ground_truth = train.get_ground_truth(0)
    boxes = [(result.classes[label], *box) for label, box in zip(ground_truth.labels, ground_truth.boxes, strict=True)]
    assert (train.image_names, boxes) == (["train/0.jpg", "train/1.jpg"], expected_boxes)


def test_class_that_a_source_never_labels_is_reported(tmp_path):
    pets = make_voc_files("train", 1, boxes=[CAT_BOX, DOG_BOX]) | make_voc_files("val", 1, start=1)
    (issue,) = prepare(write_sources(tmp_path, pets=pets, cats=make_voc_files("train", 1, start=2))).findings
    assert issue.code == "unlabeled-class"
    assert issue.message.startswith(f"{tmp_path}/cats never labels the class dog")


def test_classification_sources_may_have_different_classes(tmp_path, capsys):
    files = {
        name: {f"{name}{label}/{number}.jpg": make_jpeg() for label in "12" for number in range(2)} for name in "ab"
    }
    assert len(prepare_classification_dataset(write_sources(tmp_path, **files)).manifest.classes) == 4
    assert "unlabeled-class" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (make_coco_files("train", [CAT_BOX], [0]) | make_coco_files("val", [CAT_BOX], []), "in train are crowds"),
        (make_coco_files("train", [CAT_BOX], []) | make_coco_files("val", [CAT_BOX], [0]), "in val are crowds"),
        (make_coco_files("annotations", [CAT_BOX], [0]), "in train are crowds"),
        (make_voc_files("train", 1) | make_voc_files("val", 1, 1, object_tags=DIFFICULT_TAG), "in val are difficult"),
        (make_voc_files("all", 5, object_tags=DIFFICULT_TAG), "in val are difficult"),
    ],
)
def test_split_with_only_ignored_boxes_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        prepare(write_source(tmp_path, files))


def test_prepared_directory_with_only_difficult_val_boxes_is_refused(tmp_path):
    config = write_source(tmp_path, make_voc_files("train", 1) | make_voc_files("val", 1, start=1))
    index_path = Path(prepare(config).dataset, "index.parquet")
    index = pq.read_table(index_path)
    pq.write_table(index.drop_columns("difficult").append_column("difficult", pa.array([[True]] * 2)), index_path)
    with pytest.raises(UserError, match="in val are difficult"):
        prepare_dataset(config.with_changes(data=index_path.parent))


def test_holdout_includes_a_box_that_is_evaluated(tmp_path):
    files = make_voc_files("all", 20, object_tags=DIFFICULT_TAG) | make_voc_files("all", 2, start=20)
    val = prepare_dataset(write_source(tmp_path, files, val_share=0.001)).load_split("val")
    assert (~val.all_ground_truth.difficult).sum() == 1


def test_class_with_only_crowd_boxes_is_reported(tmp_path):
    files = make_coco_files("train", [CAT_BOX, DOG_BOX], [1]) | make_coco_files("val", [CAT_BOX], [])
    (issue,) = prepare(write_source(tmp_path, files)).findings
    assert (issue.code, issue.message) == ("untrained-class", "train has only crowd boxes of the class dog")
