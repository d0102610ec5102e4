import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipelines.compare import compare
from pipelines.config.inference import CompareConfig, EvalConfig
from pipelines.evaluate import evaluate
from pipelines.storage import filesystem
from tests.support.datasets import write_files
from tests.support.servers import run_python
from yolo_core.datasets.synthetic import CLASSES, generate_sample
from yolo_core.errors import UserError
from yolo_core.images import encode_image
from yolo_core.metrics.coco import COCO_METRIC_NAMES

EVALUATE_WITHOUT_RAY = """
import sys
sys.modules["ray"] = None
from pipelines.config.inference import EvalConfig
from pipelines.evaluate import evaluate
print(evaluate(EvalConfig(model=sys.argv[1], data=sys.argv[2], storage=sys.argv[3])).images)
"""


def write_coco_dataset(directory, category_ids):
    """Write 20 images without splits. `category_ids` has a name and an id for each of `CLASSES`, in order."""
    images, annotations = [], []
    for seed in range(500, 520):
        image, ground_truth = generate_sample(seed, 150)
        image_id = 7 * seed
        filesystem.write_bytes(f"{directory}/{seed}.png", encode_image(image, "PNG"))
        images.append({"id": image_id, "file_name": f"{seed}.png", "width": image.shape[1], "height": image.shape[0]})
        for (x1, y1, x2, y2), label in zip(ground_truth.boxes.tolist(), ground_truth.labels, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": list(category_ids.values())[label]}
            annotations.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0})
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    path = directory / "labels.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


@pytest.fixture(scope="module")
def dataset_settings(dataset_directory, storage_directory):
    return {"data": dataset_directory, "storage": storage_directory, "precision": "fp32"}


@pytest.fixture(scope="module")
def eval_result(model_directory, dataset_settings):
    return evaluate(EvalConfig(model=model_directory, **dataset_settings))


def test_evaluate_on_val_split_reproduces_validation_metrics(eval_result, model_spec):
    assert eval_result.images == 24
    assert eval_result.metrics == pytest.approx(model_spec.metrics, abs=1e-4)


@pytest.mark.parametrize("metric_name", ["ap", "ap50", "voc07_ap50", "voc12_ap50"])
def test_evaluate_class_metrics_average_to_overall_metric(eval_result, metric_name):
    class_values = [getattr(metrics, metric_name) for metrics in eval_result.classes.values()]
    assert np.mean(class_values) == pytest.approx(eval_result.metrics[metric_name])


def test_evaluate_confusion_rows_sum_to_box_counts(eval_result):
    row_sums = np.sum(eval_result.confusion.counts[:-1], axis=1)
    assert row_sums.tolist() == [eval_result.classes[name].boxes for name in CLASSES]


def test_evaluate_worst_images_are_sorted_by_error_count(eval_result):
    counts = np.array(eval_result.confusion.counts)
    error_counts = [image.mistakes for image in eval_result.worst]
    assert error_counts == sorted(error_counts, reverse=True)
    assert 0 < sum(error_counts) <= counts.sum() - counts.trace()


def test_evaluate_writes_plots_and_metrics_file(eval_result):
    output_directory = Path(eval_result.folder)
    plot_paths = [output_directory / "precision_recall.png", output_directory / "confusion.png"]
    for path in [*plot_paths, eval_result.worst[0].picture]:
        assert np.asarray(Image.open(path)).std() > 10
    assert json.loads((output_directory / "metrics.json").read_text())["metrics"] == eval_result.metrics


def test_evaluate_summary_lists_every_class(eval_result):
    assert all(name in eval_result.format_summary() for name in CLASSES)


def test_evaluate_with_ray_unimportable_succeeds(model_directory, dataset_directory, tmp_path):
    process = run_python(EVALUATE_WITHOUT_RAY, model_directory, dataset_directory, tmp_path)
    assert process.stdout.split() == ["24"]


def test_evaluate_with_reordered_categories_matches_pycocotools(model_directory, tmp_path):
    labels_path = write_coco_dataset(tmp_path / "data", dict(zip(CLASSES, (90, 3, 17), strict=True)))

    result = evaluate(EvalConfig(model=model_directory, data=labels_path, storage=tmp_path / "runs"))

    dataset = COCO(labels_path)
    reference = COCOeval(dataset, dataset.loadRes(result.coco_results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert list(result.classes) == ["square", "triangle", "disc"]
    assert result.images == 20
    assert result.metrics["ap50"] > 0.4
    actual = [result.metrics.get(name, -1) for name in COCO_METRIC_NAMES]
    assert actual == pytest.approx(reference.stats.tolist(), abs=1e-9)


def test_evaluate_with_unknown_class_gives_it_zero_ap(model_directory, tmp_path, bucket):
    unknown_class = r"$\frac{ [b] 三角 $"  # invalid math text, rich markup, and glyphs that the font lacks
    labels_path = write_coco_dataset(tmp_path / "data", {"disc": 1, "square": 2, unknown_class: 3})
    config = EvalConfig(model=model_directory, data=labels_path, storage=tmp_path / "runs", out=f"{bucket}/report")

    result = evaluate(config)

    assert result.unknown_classes == [unknown_class]
    assert result.classes[unknown_class].ap == 0
    assert result.classes["disc"].ap > 0
    assert filesystem.is_file(f"{bucket}/report/confusion.png")


def test_evaluate_without_common_class_raises(model_directory, tmp_path):
    labels_path = write_coco_dataset(tmp_path / "data", {"a": 1, "b": 2, "c": 3})
    with pytest.raises(UserError, match="none of the dataset's classes"):
        evaluate(EvalConfig(model=model_directory, data=labels_path, storage=tmp_path / "runs"))


def test_evaluate_with_missing_split_raises(model_directory, dataset_settings):
    with pytest.raises(UserError, match="no test split"):
        evaluate(EvalConfig(model=model_directory, split="test", **dataset_settings))


def test_evaluate_with_existing_output_requires_overwrite(model_directory, dataset_settings, tmp_path):
    (tmp_path / "metrics.json").write_text("{}")
    with pytest.raises(UserError, match="--overwrite"):
        evaluate(EvalConfig(model=model_directory, out=tmp_path, **dataset_settings))


def test_evaluate_with_overwrite_replaces_result_only_on_success(model_directory, dataset_settings, tmp_path):
    output_directory = tmp_path / "report"
    config = EvalConfig(model=model_directory, out=output_directory, overwrite=True, **dataset_settings)
    files = {"metrics.json": "{}", "worst/.yolo-ray": "", "worst/old.jpg": "old"}
    write_files(output_directory, files)
    labels_path = write_coco_dataset(tmp_path / "data", {"a": 1, "b": 2, "c": 3})

    with pytest.raises(UserError, match="none of the dataset's classes"):
        evaluate(config.with_changes(data=labels_path))
    remaining_paths = [path for path in output_directory.rglob("*") if path.is_file()]
    assert {str(path.relative_to(output_directory)): path.read_text() for path in remaining_paths} == files

    result = evaluate(config)
    assert json.loads((output_directory / "metrics.json").read_text())["images"] == 24
    assert sorted(map(str, output_directory.glob("worst/*.jpg"))) == [image.picture for image in result.worst]
    assert Path(result.coco_results).is_file()


def test_compare_with_swapped_classes_reports_differences_only_for_those(
    model_directory, model_spec, worse_model_path, dataset_settings
):
    result = compare(CompareConfig(first=model_directory, second=worse_model_path, **dataset_settings))

    ap = result.metrics["ap"]
    assert ap.first == pytest.approx(model_spec.metrics["ap"], abs=1e-4)
    assert ap.difference == ap.second - ap.first < 0
    changed_classes = {name for name, comparison in result.classes.items() if comparison.difference}
    assert changed_classes == {"disc", "square"}
    class_rows = [line.split() for line in result.format_summary().splitlines()[-3:]]
    printed_differences = {name: difference for name, _, _, difference in class_rows}
    assert printed_differences["triangle"] == "+0.000"
    assert list(printed_differences) == sorted(CLASSES, key=lambda name: result.classes[name].difference)
