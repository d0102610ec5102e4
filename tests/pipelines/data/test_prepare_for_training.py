"""Prepared datasets as input to the bundled configs, the loss and the metrics."""

import numpy as np
import pytest
import torch

from pipelines.config.data import PrepareConfig
from pipelines.config.training import TrainConfig
from pipelines.data.preparation.cache import prepare_dataset
from tests.support.datasets import CAT_BOX, make_coco_document, make_jpeg, make_voc_xml, write_files
from tests.support.models import make_spec
from tests.support.servers import ROOT
from yolo_core.losses import build_loss
from yolo_core.losses.targets import Targets
from yolo_core.metrics.coco import evaluate_coco
from yolo_core.settings import LossSettings
from yolo_core.structures import Detections


def prepare_single_split(files, tmp_path):
    config = PrepareConfig(data=write_files(tmp_path / "set", files), storage=tmp_path / "runs")
    return prepare_dataset(config, split_name="val").load_split("val")


@pytest.mark.parametrize("recipe", ["modern", "darknet", "per-scale"])
def test_loss_boxes_on_image_border_gives_finite_terms(tmp_path, recipe):
    files = {"classes.txt": "cat", "a.jpg": make_jpeg(64, 64), "a.txt": "0 1.0 1.0 0.02 0.02\n0 0.5 0.5 0.2 1.0025"}
    ground_truth = prepare_single_split(files, tmp_path).get_ground_truth(0)
    outputs = [torch.zeros(1, 18, side, side) for side in (4, 2)]
    loss = build_loss(make_spec("yolov3-tiny", 1, recipe=recipe), LossSettings())
    terms = loss(outputs, Targets.from_ground_truths([ground_truth]), 0)
    assert len(ground_truth.boxes) == 2
    assert (terms.isfinite() & (terms >= 0)).all()


def test_coco_ap_perfect_detections_with_duplicate_annotation_ids_is_1(tmp_path):
    document = make_coco_document({"a.jpg": [CAT_BOX, ("cat", 0, 0, 10, 10)], "b.jpg": [CAT_BOX]})
    split = prepare_single_split({"all.json": document, "a.jpg": make_jpeg(), "b.jpg": make_jpeg()}, tmp_path)
    ground_truths = [split.get_ground_truth(0), split.get_ground_truth(1)]
    detections = [
        Detections(ground_truth.boxes, ground_truth.labels, np.ones(len(ground_truth.boxes)))
        for ground_truth in ground_truths
    ]
    assert evaluate_coco(ground_truths, detections, 1).metrics["ap"] == pytest.approx(1)


def load_bundled_config(name, data, tmp_path):
    return TrainConfig(config=ROOT / f"configs/{name}.yaml", data=data, storage=tmp_path / "runs")


def test_voc_config_trains_on_both_trainvals_and_validates_on_2007_test(tmp_path):
    image_ids_by_year = {
        "VOC2007": {"train": ["1"], "val": ["2"], "test": ["3", "4"]},
        "VOC2012": {"train": ["1"], "val": ["6"], "unlisted": ["7"]},
    }
    # The 2012 test labels are not published.
    files = {"VOC2012/ImageSets/Main/test.txt": "8", "VOC2012/JPEGImages/8.jpg": make_jpeg()}
    for year, split_lists in image_ids_by_year.items():
        for split, image_ids in (split_lists | {"trainval": split_lists["train"] + split_lists["val"]}).items():
            files[f"{year}/ImageSets/Main/{split}.txt"] = "\n".join(image_ids)
            files[f"{year}/ImageSets/Main/train_{split}.txt"] = "1 -1"
            files[f"{year}/ImageSets/Segmentation/{split}.txt"] = "7"
            for name in image_ids:
                files[f"{year}/JPEGImages/{name}.jpg"] = files[f"{year}/SegmentationObject/{name}.png"] = make_jpeg()
                files[f"{year}/Annotations/{name}.xml"] = make_voc_xml((year, 1, 2, 30, 40))
    dataset = prepare_dataset(load_bundled_config("voc", write_files(tmp_path / "VOCdevkit", files), tmp_path))
    assert list(dataset.manifest.splits) == ["train", "val"]
    assert dataset.load_split("val").image_names == ["VOC2007/JPEGImages/3.jpg", "VOC2007/JPEGImages/4.jpg"]
    labels = [dataset.manifest.classes[label] for label in dataset.load_split("train").all_ground_truth.labels]
    assert sorted(zip(dataset.load_split("train").image_names, labels, strict=True)) == [
        (f"{year}/JPEGImages/{name}.jpg", year)
        for year in image_ids_by_year
        for name in image_ids_by_year[year]["train"] + image_ids_by_year[year]["val"]
    ]


def test_coco_config_reads_official_layout(tmp_path):
    files = {"test2017/9.jpg": make_jpeg(), "annotations/image_info_test2017.json": {"images": []}}
    for split, boxes_by_file_name in {"train": {"1.jpg": [CAT_BOX], "2.jpg": []}, "val": {"3.jpg": [CAT_BOX]}}.items():
        files |= {f"{split}2017/{name}": make_jpeg() for name in boxes_by_file_name}
        instances = make_coco_document(boxes_by_file_name, {"person": 1, "cat": 17})
        files[f"annotations/instances_{split}2017.json"] = instances
        files[f"annotations/person_keypoints_{split}2017.json"] = make_coco_document(boxes_by_file_name)
    dataset = prepare_dataset(load_bundled_config("coco", write_files(tmp_path / "coco", files), tmp_path))
    assert dataset.load_split("train").image_names == ["train2017/1.jpg", "train2017/2.jpg"]
    assert dataset.load_split("val").image_names == ["val2017/3.jpg"]
    assert (dataset.manifest.classes, dataset.manifest.category_ids) == (["person", "cat"], [1, 17])
