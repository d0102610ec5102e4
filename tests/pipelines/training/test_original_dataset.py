"""Which dataset a run of format version 1 resumes on. The run is that of release 0.1.0, in `tests/formats`."""

import dataclasses
import os
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.config.training import TrainConfig
from pipelines.data.preparation.cache import open_stored_dataset, prepare_dataset
from pipelines.training.original_dataset import select_dataset
from pipelines.training.state import read_manifest
from yolo_core.errors import UserError


@pytest.fixture
def config(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "formats/version-1.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(("./shapes", "./runs"))]
        archive.extractall(tmp_path, members, filter="data")
    return TrainConfig(data=tmp_path / "shapes", storage=tmp_path / "runs")


def select_for_run(config, prepare=prepare_dataset, run_path="train/stopped"):
    return select_dataset(config, f"{config.storage}/{run_path}", prepare)


def open_original(config):
    return open_stored_dataset(config.storage, read_manifest(f"{config.storage}/train/stopped").dataset_fingerprint)


def prepare_with_other_rules(config):
    dataset = prepare_dataset(config)
    return dataclasses.replace(dataset, manifest=dataset.manifest.model_copy(update={"fingerprint": "other"}))


def find_first_file(config, pattern):
    return min(Path(config.data[0]).rglob(pattern))


@pytest.mark.parametrize("run_path", ["train/stopped", "tune/sweep"])
def test_unmodified_source_resumes_on_original_dataset_with_old_sixteen_bit_rule(config, run_path):
    assert select_for_run(config, prepare_with_other_rules, run_path) == open_original(config)
    assert read_manifest(f"{config.storage}/{run_path}").sixteen_bit_rule == "high-byte"


def test_copied_source_whose_leak_is_now_removed_resumes_on_original_dataset(config, tmp_path):
    current = prepare_with_other_rules(config.with_changes(storage=tmp_path / "other"))
    index_path = f"{open_original(config).directory}/index.parquet"
    rows = pq.read_table(index_path).to_pylist()
    leaked_row = next(row for row in rows if row["split"] == "val") | {"split": "train"}
    pq.write_table(pa.Table.from_pylist([*rows, leaked_row], pq.read_schema(index_path)), index_path)
    for path in Path(config.data[0]).rglob("*"):
        os.utime(path)

    assert select_for_run(config, lambda _: current) == open_original(config)


def edit_label(config):
    path = find_first_file(config, "*.xml")
    path.write_text(path.read_text().replace("<name>", "<name>new "))
    return config


def delete_label(config):
    find_first_file(config, "*.xml").unlink()
    return config


def replace_image_and_keep_its_time(config):
    first_path, second_path, *_ = sorted(Path(config.data[0]).rglob("*.jpg"))
    shutil.copy2(second_path, first_path)
    return config


def change_data_setting(config):
    return config.with_changes(max_side=32)


@pytest.mark.parametrize("change", [edit_label, delete_label, replace_image_and_keep_its_time, change_data_setting])
def test_changed_source_is_refused_with_path_of_original_dataset(config, change):
    with pytest.raises(UserError, match=f"(?s)the dataset was .*--data {open_original(config).directory}"):
        select_for_run(change(config))
