"""The records stored in a run directory."""

import contextlib
import json

import pytest

from pipelines.training.state import (
    CheckpointProgress,
    MetricsRecord,
    RunManifest,
    RunOutcome,
    TrainingState,
    load_or_create_manifest,
    read_outcome,
    write_outcome,
)
from yolo_core.errors import UserError

STATE = TrainingState(step=7, best={"ap": 0.5}, history=[MetricsRecord(step=7, metrics={"loss/total": 2.0})])
MANIFEST_FIELDS = {"key": "a", "dataset_fingerprint": "b", "settings": {}, "sixteen_bit_rule": "stretch"}

for_each_record = pytest.mark.parametrize(
    ("record_type", "fields"),
    [
        pytest.param(RunManifest, MANIFEST_FIELDS, id="manifest"),
        pytest.param(RunOutcome, {"status": "finished", "progress": STATE.model_dump(), "reason": ""}, id="outcome"),
        pytest.param(CheckpointProgress, STATE.model_dump() | {"config": {"epochs": 2}}, id="checkpoint"),
    ],
)


@for_each_record
def test_record_without_format_version_loads_as_version_1(record_type, fields):
    assert record_type.from_stored(fields, "path").model_dump() == fields | {"format_version": 1}


@for_each_record
def test_record_with_unknown_key_raises_user_error(record_type, fields):
    with pytest.raises(UserError, match=r"(?s)stored\.json is invalid.*renamed_key"):
        record_type.from_stored(fields | {"renamed_key": 1}, "stored.json")


@for_each_record
def test_record_of_newer_version_reports_version_before_unknown_keys(record_type, fields):
    with pytest.raises(UserError, match=r"stored\.json.*newer yolo-ray"):
        record_type.from_stored(fields | {"format_version": 3, "new_key": 1}, "stored.json")


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"\x80", b'{"status": "finished", "progress": {"steps": 7}}'],
    ids=["empty", "not an object", "not UTF-8", "unknown nested key"],
)
def test_read_outcome_with_invalid_file_raises_user_error(tmp_path, data):
    (tmp_path / "outcome.json").write_bytes(data)
    with pytest.raises(UserError, match=r"outcome\.json is invalid"):
        read_outcome(str(tmp_path))


def test_read_outcome_returns_none_until_it_is_written(tmp_path):
    outcome = RunOutcome(status="pruned", progress=STATE)
    assert read_outcome(str(tmp_path)) is None
    write_outcome(str(tmp_path), outcome)
    assert read_outcome(str(tmp_path)) == outcome
    assert json.loads((tmp_path / "outcome.json").read_text())["format_version"] == 2


def test_manifest_with_added_and_removed_settings_keeps_its_key(tmp_path):
    created = load_or_create_manifest(str(tmp_path), "abc", {"epochs": 2, "removed": 1})
    loaded = load_or_create_manifest(str(tmp_path), "abc", {"epochs": 2, "added": 1})
    assert loaded.key == created.key


def test_manifest_with_changed_dataset_and_setting_lists_both(tmp_path):
    load_or_create_manifest(str(tmp_path), "abc", {"epochs": 2, "seed": 0})
    with pytest.raises(UserError) as raised:
        load_or_create_manifest(str(tmp_path), "def", {"epochs": 3, "seed": 0})
    differences = str(raised.value).splitlines()[1:-1]
    assert differences == ["  the dataset was abc and is now def", "  epochs was 2 and is now 3"]


@pytest.mark.parametrize(
    ("old_weights", "new_weights", "is_accepted"),
    [
        ("/old/runs/train/a/model", "{project}/runs/train/a/model", True),
        ("/old/yolo.weights", "{project}/yolo.weights", True),
        ("/old/runs/train/a/model", "{project}/runs/train/b/model", False),
        ("models:/a/1", "models:/a/2", False),
    ],
)
def test_manifest_accepts_weights_that_moved_with_the_storage(tmp_path, old_weights, new_weights, is_accepted):
    run_directory = f"{tmp_path}/runs/train/run"
    load_or_create_manifest(run_directory, "abc", {"weights": old_weights})
    with contextlib.nullcontext() if is_accepted else pytest.raises(UserError, match="weights was"):
        manifest = load_or_create_manifest(run_directory, "abc", {"weights": new_weights.format(project=tmp_path)})
        assert manifest.sixteen_bit_rule == "stretch"
