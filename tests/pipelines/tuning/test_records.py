import json

import pytest

from pipelines.training.state import MetricsRecord, RunOutcome, TrainingState
from pipelines.tuning.records import TrialRecord, rank_trials, read_trial_params, write_trial_params
from yolo_core.errors import UserError

PARAMS = {"lambda_coord": 0.5, "threads": 1}


def test_trial_params_round_trip_with_format_version(tmp_path):
    write_trial_params(str(tmp_path), PARAMS)
    assert json.loads((tmp_path / "params.json").read_text())["format_version"] == 1
    assert read_trial_params(str(tmp_path)) == PARAMS


def test_read_trial_params_without_format_version_reads_version_1(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    assert read_trial_params(str(tmp_path)) == PARAMS


def test_read_trial_params_with_newer_format_version_raises(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"format_version": 2}))
    with pytest.raises(UserError, match=r"params\.json .*newer yolo-ray"):
        read_trial_params(str(tmp_path))


def test_read_trial_params_without_file_returns_none(tmp_path):
    assert read_trial_params(str(tmp_path)) is None


def test_trial_record_from_outcome_has_running_maximum_of_ap():
    history = [MetricsRecord(step=5, metrics={"loss/total": 1.0})]
    for epoch, ap in {1: 0.2, 2: 0.4, 3: 0.3}.items():
        history.append(MetricsRecord(step=10 * epoch, metrics={"epoch": epoch, "val/coco_ap": ap}))
    outcome = RunOutcome(status="pruned", progress=TrainingState(step=30, best={"ap": 0.4}, history=history))

    record = TrialRecord.from_outcome(1, {}, outcome)

    assert (record.status, record.ap, record.epochs) == ("pruned", 0.4, 3)
    assert record.ap_by_epoch == {1: 0.2, 2: 0.4, 3: 0.4}


def test_rank_trials_orders_by_status_before_ap():
    results = [("failed", 0.9), ("pruned", 0.8), ("finished", 0.1), ("finished", 0.2), ("failed", None)]
    records = [
        TrialRecord(number=number, params={}, status=status, ap=ap, epochs=1, ap_by_epoch={})
        for number, (status, ap) in enumerate(results)
    ]
    assert [record.number for record in rank_trials(records)] == [3, 2, 1, 0, 4]
