"""`tune` on real Ray and MLflow."""

import csv
from pathlib import Path
from typing import NamedTuple

import mlflow
import pytest
import ray

from pipelines.config.training import TrainConfig, TuneConfig
from pipelines.train import train
from pipelines.tune import TuneResult, tune
from pipelines.tuning.space import LOSS_WEIGHT_NAMES
from tests.support.servers import wait_until
from yolo_core.errors import UserError

EPOCHS = 12
TRIAL_COUNT = 5
REPORT_FILE_NAMES = {"best.yaml", "trials.csv", "ap_by_setting.png", "importance.png"}


class CompletedSweep(NamedTuple):
    config: TuneConfig
    result: TuneResult
    directory: Path
    client: mlflow.MlflowClient
    initial_free_cpus: float


@pytest.fixture(scope="module")
def sweep(shapes_dataset, tmp_path_factory, ray_cluster):
    """One sweep for most tests. The baseline learns; of the other learning rates, one stalls and one diverges."""
    fixed_settings = dict.fromkeys([*LOSS_WEIGHT_NAMES[1:], "ignore_threshold"])
    config = TuneConfig(
        data=str(shapes_dataset),
        storage=str(tmp_path_factory.mktemp("storage")),
        arch="yolov3-tiny",
        width=0.125,
        image_size=64,
        precision="fp32",
        batch_size=8,
        epochs=EPOCHS,
        space=fixed_settings | {"learning_rate": [1e-9, 1e30]},
        trials=TRIAL_COUNT,
        concurrent_trials=2,
        name="sweep",
        register="best",
    )
    initial_free_cpus = ray.available_resources()["CPU"]
    result = tune(config)
    client = mlflow.MlflowClient(f"sqlite:///{config.storage}/mlflow.db")
    return CompletedSweep(config, result, Path(result.best_config).parent, client, initial_free_cpus)


def find_trial_runs(sweep):
    return sweep.client.search_runs(["1"], f"tags.`mlflow.parentRunId` = '{sweep.result.run_id}'")


def test_tune_with_pruned_and_failed_trials_completes_all_trials(sweep):
    assert len(sweep.result.trials) == TRIAL_COUNT
    assert {trial.status for trial in sweep.result.trials} == {"finished", "pruned", "failed"}


def test_tune_baseline_trial_runs_config_to_last_epoch(sweep):
    best_trial = sweep.result.trials[0]
    assert (best_trial.number, best_trial.epochs) == (0, EPOCHS)
    assert best_trial.params == {"lambda_coord": 1, "learning_rate": 0.02}


def test_tune_releases_all_cpus(sweep):
    wait_until(lambda: ray.available_resources().get("CPU") == sweep.initial_free_cpus, timeout_seconds=30)


def test_tune_logs_each_trial_as_child_run_with_its_status(sweep):
    mlflow_statuses = {"finished": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
    expected = {f"trial {trial.number}": (trial.status, mlflow_statuses[trial.status]) for trial in sweep.result.trials}
    actual = {run.info.run_name: (run.data.tags["trial_status"], run.info.status) for run in find_trial_runs(sweep)}
    assert actual == expected


def test_tune_writes_report_to_storage_and_parent_run(sweep):
    assert {path.name for path in sweep.directory.iterdir()} >= REPORT_FILE_NAMES
    assert {artifact.path for artifact in sweep.client.list_artifacts(sweep.result.run_id)} == REPORT_FILE_NAMES


def test_tune_table_and_summary_list_trials_in_rank_order(sweep):
    expected_numbers = [str(trial.number) for trial in sweep.result.trials]
    csv_rows = csv.DictReader((sweep.directory / "trials.csv").read_text().splitlines())
    summary_rows = sweep.result.format_summary().splitlines()[2:-2]
    assert [row["trial"] for row in csv_rows] == expected_numbers
    assert [row.split()[0] for row in summary_rows] == expected_numbers


def test_tune_keeps_tracking_uri_out_of_ray_tune_files(sweep):
    files = [path for path in (sweep.directory / "ray").rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if b"mlflow.db" in path.read_bytes()]


def test_tune_registers_best_model(sweep):
    assert sweep.result.model_uri == "models:/best/1"


def test_tune_of_completed_sweep_returns_same_result_without_new_runs(sweep):
    run_count = len(sweep.client.search_runs(["1"]))
    assert tune(sweep.config) == sweep.result
    assert len(sweep.client.search_runs(["1"])) == run_count
    assert len(find_trial_runs(sweep)) == TRIAL_COUNT


def test_train_with_best_config_reproduces_best_ap(sweep):
    result = train(TrainConfig(config=sweep.result.best_config))
    assert result.metrics["ap"] == sweep.result.trials[0].ap > 0


@pytest.mark.cluster
def test_tune_with_two_workers_and_expired_timeout_runs_only_baseline(fast_train_settings, ray_cluster):
    result = tune(TuneConfig(**fast_train_settings, workers=2, trials=50, concurrent_trials=1, minutes=0.001))
    assert [(trial.number, trial.status, trial.epochs) for trial in result.trials] == [(0, "finished", 2)]


def test_tune_with_too_many_concurrent_trials_raises_with_cpu_count(fast_train_settings, ray_cluster):
    with pytest.raises(UserError, match=r"500 trials at once × \(2 for workers \+ 1 .* need 2000 CPU"):
        tune(TuneConfig(**fast_train_settings, workers=2, concurrent_trials=500))
