"""Prepared public datasets have the counts that their publishers state."""

import numpy as np
import pytest

from pipelines.config.data import PrepareConfig
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.prepare import prepare
from yolo_core.errors import UserError


@pytest.fixture
def make_config(public_data_directory, tmp_path):
    return lambda data, **settings: PrepareConfig(data=public_data_directory / data, storage=tmp_path, **settings)


def test_prepare_bccd_has_published_counts(make_config):
    result = prepare(make_config("bccd/BCCD"))
    assert {name: split.images for name, split in result.splits.items()} == {"train": 205, "val": 87, "test": 72}
    assert result.classes == ["Platelets", "RBC", "WBC"]
    assert sum(split.boxes for split in result.splits.values()) == 4888 - 2
    assert [issue.code for issue in result.findings] == ["empty-box"] * 2


def test_prepare_voc100_gives_same_boxes_in_every_format(make_config, public_data_directory):
    def load_boxes(label_path):
        config = make_config(f"voc100/gts/{label_path}", images=public_data_directory / "voc100/images")
        dataset = prepare_dataset(config, split_name="val")
        split, classes = dataset.load_split("val"), dataset.manifest.classes
        assert (len(split), len(classes)) == (100, 20)
        rows = []
        for image_index, name in enumerate(split.image_names):
            ground_truth = split.get_ground_truth(image_index)
            for box, label in zip(ground_truth.boxes, ground_truth.labels, strict=True):
                rows.append((name, classes[label], *np.round(box, 2).tolist()))
        return sorted(rows), split.all_ground_truth.difficult.sum()

    expected, difficult_count = load_boxes("pascalvoc_format")
    assert (len(expected), difficult_count) == (273, 38)
    for label_path in ("coco_format_v1", "coco_format_v2/instances_v2.json", "yolo_format", "yolo_format/obj.data"):
        assert load_boxes(label_path)[0] == expected


def test_prepare_tiny_coco_has_published_counts_and_category_ids(make_config):
    dataset = prepare_dataset(make_config("tiny-coco"), split_name="val")
    split, category_ids = dataset.load_split("val"), dataset.manifest.category_ids
    assert (len(split), len(split.all_ground_truth.boxes), split.all_ground_truth.crowd.sum()) == (16, 197, 1)
    assert (len(category_ids), category_ids[0], category_ids[-1]) == (80, 1, 90)


@pytest.mark.parametrize(
    ("data", "label", "box"),
    [
        ("coco_dataset/coco_instances", "b", [2, 2, 5, 3]),
        ("coco_dataset/coco_roboflow", "b", [2, 2, 5, 3]),
        ("coco_dataset/mmdet_coco", "b", [2, 2, 5, 3]),
        ("roboflow_dataset/coco", "label_0", [2, 1, 5, 2]),
        ("roboflow_dataset/voc", "label_0", [2, 1, 5, 2]),
        ("roboflow_dataset/yolo", "label_0", [2, 1, 5, 2]),
        ("voc_dataset/voc_dataset1", "cat", [1, 2, 3, 4]),
        ("voc_dataset/voc_dataset3", "cat", [1, 2, 3, 4]),
        ("yolo_dataset/annotations", "label_2", [0, 2, 4, 4]),
        ("yolo_dataset/labels", "label_2", [0, 2, 4, 4]),
        ("yolo_dataset/strict", "label_2", [0, 2, 4, 4]),
    ],
)
def test_prepare_supported_datumaro_dataset_gives_expected_box(make_config, data, label, box):
    dataset = prepare_dataset(make_config(f"datumaro/{data}"))
    ground_truth = dataset.load_split("train").get_ground_truth(0)
    assert dataset.manifest.classes[ground_truth.labels[0]] == label
    assert ground_truth.boxes[0].tolist() == pytest.approx(box, abs=1e-3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("coco_dataset/coco_captions", "contains captions"),
        ("roboflow_dataset/yolo_obb", "rotated boxes"),
        ("voc_dataset/voc_dataset2", "found no images"),
    ],
)
def test_prepare_unsupported_datumaro_dataset_error_names_cause(make_config, data, message):
    with pytest.raises(UserError, match=message):
        prepare(make_config(f"datumaro/{data}"))
