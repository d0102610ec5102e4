import functools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lxml.html
import numpy as np
import pytest

from pipelines.data.dataset import PreparedDataset
from pipelines.data.preparation import audit_store, packing
from pipelines.data.preparation.cache import prepare_classification_dataset, prepare_dataset, validate_sources
from pipelines.prepare import prepare
from pipelines.storage import filesystem
from tests.support.datasets import CAT_BOX, CAT_YOLO_ROW, make_coco_document, make_jpeg, make_voc_xml, write_files
from tests.support.preparation import get_issue_codes, make_voc_files, write_source
from tests.support.servers import run_cli, run_cli_json
from yolo_core.errors import UserError
from yolo_core.images import decode

SMALL_DATASET = make_voc_files("train", 3) | make_voc_files("val", 2, start=3)


@pytest.fixture
def make_config(tmp_path):
    return functools.partial(write_source, tmp_path)


def test_prepare_cli_prints_table_or_json_and_does_not_modify_source(tmp_path):
    files = SMALL_DATASET | make_voc_files("train", 20, start=5)
    files |= {"train/9.jpg": make_jpeg()[:-30], "train/8.xml": make_voc_xml()}
    directory = write_files(tmp_path / "set", files)

    def snapshot_files():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*.*")}

    initial_state = snapshot_files()
    result = run_cli_json("prepare", "set", cwd=tmp_path)
    assert result["classes"] == ["cat"]
    assert result["splits"]["train"] == {"images": 22, "boxes": 21, "background": 1, "rejected": 1}
    (issue,) = result["findings"]
    assert (issue["code"], issue["file"]) == ("bad-image", f"{directory}/train/9.jpg")
    table = run_cli("prepare", "set", cwd=tmp_path).stdout
    assert table.splitlines()[1].split() == ["train", "22", "21", "1", "1"]
    assert result["report"] in table
    assert snapshot_files() == initial_state


def test_prepare_cli_invalid_label_exits_with_file_line_and_fix(tmp_path):
    files = {f"{number}.jpg": make_jpeg() for number in range(30)}
    files |= {f"{number}.txt": CAT_YOLO_ROW for number in range(30)}
    write_files(tmp_path / "set", files | {"classes.txt": "cat", "7.txt": CAT_YOLO_ROW + "1 0.5 0.5 0.1 0.1"})
    process = run_cli("prepare", "set", cwd=tmp_path)
    assert process.returncode == 2
    assert "7.txt:2: class 1 is not among the 1 names: the ids are likely 1-based" in process.stderr
    assert "Fix:" in process.stderr
    assert "Traceback" not in process.stderr


def test_prepare_small_dataset_imports_neither_ray_nor_torch(tmp_path):
    write_files(tmp_path / "set", SMALL_DATASET)
    script = (
        "import sys; from pipelines.prepare import prepare; from pipelines.config.data import PrepareConfig;"
        "prepare(PrepareConfig(data='set')); print({'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "set()\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val/3.jpg": b""}, r"1 of 2 images in val were rejected(?s:.*)val/3.jpg: the file is empty"),
        ({"val/3.xml": make_voc_xml(), "val/4.xml": ""}, "the 2 images in val have no boxes"),
        ({f"val/new{number}.jpg": make_jpeg() for number in range(3)}, "3 of 5 images in val have no label file"),
    ],
)
def test_prepare_invalid_split_raises_and_leaves_no_dataset(make_config, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        prepare(make_config(SMALL_DATASET | changes))
    assert not list(tmp_path.glob("runs/prepared/*"))


def test_validate_sources_wrong_path_or_layout_raises_user_error(make_config, tmp_path):
    valid_config = make_config(SMALL_DATASET)
    validate_sources(valid_config)
    for changes, message in [
        ({"data": tmp_path / "nowhere"}, "--data: .* does not exist"),
        ({"images": tmp_path / "nowhere"}, "--images: .* does not exist"),
        ({"data": write_files(tmp_path / "unlabeled", {"a.jpg": make_jpeg()})}, "found no labels"),
        ({"data": tmp_path / "set/train/0.jpg"}, "does not describe a dataset"),
        ({"storage": tmp_path / "set"}, "never written to"),
    ]:
        with pytest.raises(UserError, match=message):
            validate_sources(valid_config.with_changes(**changes))


def test_fingerprint_is_independent_of_hidden_files_symlinks_and_location(make_config, tmp_path):
    expected = prepare(make_config(SMALL_DATASET))
    ignored_paths = [".DS_Store", "train/._0.jpg", "train/Thumbs.db", "__MACOSX/train/0.xml", ".git/train/0.jpg"]
    config = make_config(make_voc_files("train", 3) | dict.fromkeys(ignored_paths, b"\0"), "linked")
    (tmp_path / "linked/val").symlink_to(tmp_path / "set/val")
    (tmp_path / "linked/train/loop").symlink_to(tmp_path / "linked")
    actual = prepare(config)
    assert (actual.dataset, actual.findings) == (expected.dataset, [])


def test_audit_cache_skips_unchanged_files_and_detects_edit_with_same_mtime(make_config, tmp_path, monkeypatch):
    config = make_config(SMALL_DATASET).with_changes(storage=tmp_path / "set/runs")
    first = prepare(config)
    read_bytes, read_paths = filesystem.read_bytes, []
    monkeypatch.setattr(filesystem, "read_bytes", lambda path: read_paths.append(path) or read_bytes(path))
    assert prepare(config) == first
    assert [Path(path).name for path in read_paths] == ["audit.json"]

    label_path = tmp_path / "set/val/3.xml"
    initial_stat = label_path.stat()
    label_path.write_text(label_path.read_text().replace("40", "41"))
    os.utime(label_path, ns=(initial_stat.st_atime_ns, initial_stat.st_mtime_ns))
    new_split = prepare_dataset(config).load_split("val")
    old_split = PreparedDataset.open(first.dataset).load_split("val")
    assert new_split.get_ground_truth(0).boxes.tolist() == [[41, 15, 60, 35]]
    assert old_split.get_ground_truth(0).boxes.tolist() == [[40, 15, 60, 35]]


@pytest.mark.parametrize("content", ["", '{"dataset": "/', "\0\0", '{"format_version": 2}'])
def test_audit_cache_with_invalid_file_is_rebuilt(make_config, content):
    config = make_config(SMALL_DATASET)
    expected = prepare(config)
    audit_path = get_stored_path(expected, "audit.json")
    audit_path.write_text(content)
    assert prepare(config) == expected
    assert json.loads(audit_path.read_text())["fingerprint"] == expected.fingerprint


@pytest.mark.parametrize("file_name", ["formats/voc.py", "validation.py", "images.py", "preparation/packing.py"])
def test_audit_cache_is_invalidated_by_changed_source_code(make_config, monkeypatch, file_name):
    config = make_config(SMALL_DATASET)
    first = prepare(config)
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"#" * path.match(file_name))
    monkeypatch.setattr(audit_store, "_hash_preparation_code", audit_store._hash_preparation_code.__wrapped__)
    second = prepare(config)
    assert (second.report != first.report, second.dataset) == (True, first.dataset)


def test_prepare_with_storage_among_the_images_hides_none_of_them(make_config, tmp_path):
    config = make_config({f"images/{name}": content for name, content in SMALL_DATASET.items()})
    expected = prepare(config)
    for storage_root in ("set/images", "set/images/train", "other"):
        result = prepare(config.with_changes(storage=tmp_path / storage_root))
        assert (result.fingerprint, result.findings) == (expected.fingerprint, [])


def test_prepare_after_copying_the_project_uses_only_the_new_paths(make_config, tmp_path):
    prepare(make_config(SMALL_DATASET))
    storage_root = shutil.copytree(tmp_path / "runs", tmp_path / "copy? %25 #[1]")
    result = prepare(make_config({}).with_changes(storage=storage_root))
    assert Path(result.dataset).parent.parent == Path(result.report).parents[2] == storage_root


def test_prepare_interrupted_leaves_no_dataset_and_concurrent_retries_agree(make_config, tmp_path, monkeypatch):
    config = make_config(SMALL_DATASET)
    write_bytes = filesystem.write_bytes

    def interrupt_index_write(path, data):
        if path.endswith("index.parquet"):
            raise KeyboardInterrupt
        write_bytes(path, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(filesystem, "write_bytes", interrupt_index_write)
        prepare(config)
    assert not list(tmp_path.glob("runs/**/*.json"))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(prepare_dataset, [config, config])
    assert first == second
    assert [path.name for path in (tmp_path / "runs/prepared").iterdir()] == [first.manifest.fingerprint]
    assert first.load_split("val").read_image(1) == SMALL_DATASET["val/4.jpg"]


def test_prepared_directory_after_move_is_a_valid_source(make_config, tmp_path):
    config = make_config(SMALL_DATASET)
    moved = config.with_changes(data=shutil.move(prepare(config).dataset, tmp_path / "moved"))
    assert prepare_dataset(moved).load_split("train").read_image(2) == SMALL_DATASET["train/2.jpg"]
    assert prepare(moved).splits["val"].images == 2
    assert prepare_dataset(config).manifest == prepare_dataset(moved).manifest


def test_holdout_is_stable_after_renaming_and_adding_images(make_config):
    config = make_config(make_voc_files("all", 100))
    assert get_issue_codes(prepare(config)) == ["no-validation-split"]
    holdout_names = prepare_dataset(config).load_split("val").image_names
    assert 4 <= len(holdout_names) <= 20
    extended_dataset = prepare_dataset(make_config(make_voc_files("renamed", 150), "extended"))
    numbers = [int(Path(name).stem) for name in extended_dataset.load_split("val").image_names]
    assert [f"all/{number}.jpg" for number in numbers if number < 100] == holdout_names


@pytest.mark.parametrize("val_share", [0.001, 0.999])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_holdout_of_tiny_dataset_leaves_boxes_in_both_splits(make_config, count, val_share):
    result = prepare(make_config(make_voc_files("all", count), val_share=val_share))
    assert sorted(split.boxes for split in result.splits.values()) == [1, max(count - 1, 1)]
    assert ("trained-image" in get_issue_codes(result)) == (count == 1)


def test_prepare_dataset_with_split_name_selects_that_split_or_all_images(make_config):
    def count_images(files, directory, split_name):
        splits = prepare_dataset(make_config(files, directory), split_name=split_name).manifest.splits
        return {name: split.images for name, split in splits.items()}

    assert count_images(make_voc_files("all", 7), "undivided", "val") == {"val": 7}
    assert count_images(make_voc_files("test", 4), "single", "val") == {"val": 4}
    assert count_images(SMALL_DATASET | make_voc_files("test", 1, start=5), "three", "test") == {"test": 1}
    assert count_images({}, "three", "train") == {"train": 3}
    assert count_images({}, "three", "all") == {"all": 6}
    assert count_images({}, "undivided", "all") == {"all": 7}
    with pytest.raises(UserError, match="has no test split; it has train, val"):
        count_images(SMALL_DATASET, "two", "test")
    with pytest.raises(UserError, match="has no test split; it has no splits\nGive --split all"):
        count_images({}, "undivided", "test")


def test_prepare_dataset_val_only_gives_same_holdout_as_training(make_config):
    config = make_config(make_voc_files("train", 40) | make_voc_files("test", 2, start=40))
    expected_names = prepare_dataset(config).load_split("val").image_names
    assert prepare_dataset(config, split_name="val").load_split("val").image_names == expected_names


def test_prepare_downscales_only_training_images_and_keeps_original_coordinates(make_config):
    files = make_voc_files("train", 1, width=400, height=200, orientation=6)
    files |= make_voc_files("val", 1, start=1, width=400, height=200)
    dataset = prepare_dataset(make_config(files, max_side=100))
    train = dataset.load_split("train")
    assert decode(train.read_image(0)).shape == (100, 50, 3)
    assert (train.image_sizes.tolist(), train.get_ground_truth(0).boxes.tolist()) == ([[200, 400]], [list(CAT_BOX[1:])])
    assert dataset.load_split("val").read_image(0) == files["val/1.jpg"]


def test_prepare_several_sources_merges_classes_and_keeps_flags_and_ids(make_config, tmp_path):
    document = make_coco_document({"a.jpg": [CAT_BOX, ("dog", 0, 0, 50, 50)]}, {"dog": 3, "cat": 17})
    document["annotations"][1]["iscrowd"] = 1
    document["images"][0]["id"] = document["annotations"][0]["image_id"] = "x"
    document["annotations"][1]["image_id"] = "x"
    sources = {
        "coco": {"val.json": document, "a.jpg": make_jpeg()},
        "yolo": {"classes.txt": "cat\ndog", "b.jpg": make_jpeg(), "b.txt": CAT_YOLO_ROW},
        "voc": {
            "c.jpg": make_jpeg(),
            "c.xml": make_voc_xml(("dog", 1, 2, 3, 4), object_tags="<difficult>1</difficult>"),
        },
    }
    source_directories = [write_files(tmp_path / name, files) for name, files in sources.items()]
    dataset = prepare_dataset(make_config({}).with_changes(data=source_directories))
    train, val = dataset.load_split("train").all_ground_truth, dataset.load_split("val")
    assert (dataset.manifest.classes, dataset.manifest.category_ids) == (["dog", "cat"], [3, 17])
    assert (train.labels.tolist(), train.difficult.tolist()) == ([1, 0], [False, True])
    assert (val.all_ground_truth.labels.tolist(), val.all_ground_truth.crowd.tolist()) == ([1, 0], [False, True])
    assert json.loads(val.index["source_id"][0].as_py()) == "x"


def test_prepare_reports_leaked_images_and_class_issues(make_config):
    changes = {"val/3.jpg": SMALL_DATASET["train/0.jpg"], "val/4.xml": make_voc_xml(("Cat", 1, 2, 3, 4))}
    result = prepare(make_config(SMALL_DATASET | changes))
    assert get_issue_codes(result) == ["leaked-image", "similar-classes", "untrained-class"]


def test_prepare_image_in_several_sources_is_reported(make_config, tmp_path):
    files = SMALL_DATASET | {"other/train.json": make_coco_document({"0.jpg": [CAT_BOX]})}
    config = make_config(files, images=tmp_path / "set")
    result = prepare(config.with_changes(data=[tmp_path / "set/train", tmp_path / "set/train", tmp_path / "set/other"]))
    assert (get_issue_codes(result).count("repeated-image"), get_issue_codes(result).count("labelled-twice")) == (4, 0)
    assert sum(split.images for split in result.splits.values()) == 3


def test_report_is_self_contained_and_escapes_names(make_config):
    name = "<script>alert(1)</script>"
    boxes = [(name.replace("<", "&lt;"), 10, 10, 200, 20), ("café", 1, 2, 30, 40)]
    files = make_voc_files("train/<b>", 2, boxes=boxes) | make_voc_files("val", 1, start=2, boxes=boxes)
    result = prepare(make_config(files))
    page = lxml.html.parse(result.report).getroot()
    assert result.classes == [name, "café"]
    assert not page.xpath("//script | //link | //figcaption/b[text() != 'clipped-box']")
    assert [source[:16] for source in page.xpath("//@src | //@href")] == ["data:image/jpeg;"] * 3
    for text in (f"{name}21", "café21", "train/<b>/0.xml:2", "clipped-box × 3", "k-means"):
        assert text in page.text_content()


def test_prepare_classification_dataset_gives_one_full_image_box(make_config):
    files = {
        f"{name}/{number}.JPEG": make_jpeg(serial=f"{name}{number}") for name in ("n02", "n01") for number in range(20)
    }
    config = make_config(files)
    validate_sources(config, is_classification=True)
    dataset = prepare_classification_dataset(config)
    assert dataset.manifest.classes == ["n01", "n02"]
    assert sum(split.images for split in dataset.manifest.splits.values()) == 40
    for split in ("train", "val"):
        ground_truth = dataset.load_split(split).all_ground_truth
        assert ground_truth.labels.tolist() == [int(name[2]) - 1 for name in dataset.load_split(split).image_names]
        assert np.unique(ground_truth.boxes, axis=0).tolist() == [[0, 0, 100, 50]]


def test_pack_ends_when_it_reaches_target_size(make_config, monkeypatch):
    monkeypatch.setattr(packing, "TARGET_PACK_BYTES", len(SMALL_DATASET["val/3.jpg"]) + 1)
    dataset = prepare_dataset(make_config(SMALL_DATASET))
    assert len(list(Path(dataset.directory, "packs").iterdir())) == 3
    assert [byte_range.read() for byte_range in dataset.load_split("val").get_byte_ranges([0, 1])] == [
        SMALL_DATASET["val/3.jpg"],
        SMALL_DATASET["val/4.jpg"],
    ]


def get_stored_path(result, file_name):
    directory = Path(result.report).parent if file_name == "audit.json" else Path(result.dataset)
    return directory / file_name


def edit_json_file(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def test_audit_file_has_result_keys_and_format_version(make_config):
    result = prepare(make_config(SMALL_DATASET))
    result_json = result.model_dump(mode="json")
    assert list(result_json) == ["dataset", "fingerprint", "classes", "splits", "findings", "report"]
    assert json.loads(get_stored_path(result, "audit.json").read_text()) == result_json | {"format_version": 1}


@pytest.mark.parametrize("file_name", ["audit.json", "manifest.json"])
def test_stored_file_without_format_version_is_version_1(make_config, file_name):
    config = make_config(SMALL_DATASET)
    result = prepare(config)
    path = get_stored_path(result, file_name)
    edit_json_file(path, lambda content: content.pop("format_version"))
    assert prepare_dataset(config).manifest.fingerprint == result.fingerprint
    assert "format_version" not in path.read_text()  # it was read, not replaced


@pytest.mark.parametrize(
    ("file_name", "edit", "message"),
    [
        ("manifest.json", lambda content: content.update(format_version=2, new=1), "written by a newer yolo-ray"),
        ("manifest.json", lambda content: content.update(new=1), "new: Extra inputs"),
        ("manifest.json", lambda content: content["splits"]["val"].update(new=1), "splits.val.new: Extra inputs"),
    ],
)
def test_stored_file_with_newer_version_or_unknown_key_is_rejected(make_config, file_name, edit, message):
    config = make_config(make_voc_files("all", 2))
    edit_json_file(get_stored_path(prepare(config), file_name), edit)
    with pytest.raises(UserError, match=f"{file_name}.*{message}"):
        prepare_dataset(config)
