"""`yolo-ray tune`: search training settings, and return the best config and model."""

import contextlib

from pipelines.config.result import CommandResult
from pipelines.config.training import TuneConfig
from pipelines.runtime import console
from pipelines.runtime.command import run_as_command
from pipelines.storage import filesystem
from pipelines.storage.outputs import make_timestamped_name
from pipelines.tracking.run_logger import RunLogger
from pipelines.training import reporting
from pipelines.training.initial_weights import load_initial_weights
from pipelines.training.job import build_plan
from pipelines.training.run import open_run, publish_model
from pipelines.tuning.allocation import allocate_trials, count_reserved_cpus
from pipelines.tuning.records import BASELINE_TRIAL_NUMBER, TrialRecord, rank_trials
from pipelines.tuning.report import BEST_CONFIG_FILE_NAME, build_report_files
from pipelines.tuning.search import run_remaining_trials
from pipelines.tuning.sweep import Sweep
from yolo_core.errors import RunError


class TuneResult(CommandResult):
    name: str
    run_id: str
    best_config: str
    model_uri: str
    trials: list[TrialRecord]
    """Best first."""

    def format_summary(self) -> str:
        header = ["trial", "status", "epochs", "COCO AP", "settings"]
        table_lines = console.format_table(header, [_format_trial_row(trial) for trial in self.trials], "><>><")
        return "\n".join(
            [
                f"Sweep {self.name}, best first:",
                *(f"  {line}" for line in table_lines),
                f"Best model: {self.model_uri}",
                f"Next: yolo-ray train --config {self.best_config}",
            ]
        )


@run_as_command
def tune(config: TuneConfig) -> TuneResult:
    config, _ = load_initial_weights(config)
    name = config.name or make_timestamped_name(config.arch)
    sweep_directory = f"{config.storage}/tune/{name}"
    with open_run(config, name, sweep_directory, reserved_cpus=count_reserved_cpus(config)) as run:
        dataset, parent_logger = run.dataset, run.run_logger
        allocation = allocate_trials(config, build_plan(config, dataset).global_batch_size)
        parent_logger.log_parameters(config.to_redacted_dict())
        reporting.log_dataset(parent_logger, dataset, config.data)
        with contextlib.closing(Sweep(config, run, sweep_directory)) as sweep:
            if sweep.remaining_trial_count:
                parent_logger.mark_running()
                run_remaining_trials(sweep, allocation)
            ranked_trials = rank_trials(sweep.completed_trials)
            model_uri = _publish_results(sweep, ranked_trials, parent_logger)
    return TuneResult(
        name=name,
        run_id=parent_logger.run_id,
        best_config=f"{sweep_directory}/{BEST_CONFIG_FILE_NAME}",
        model_uri=model_uri,
        trials=ranked_trials,
    )


def _publish_results(sweep: Sweep, ranked_trials: list[TrialRecord], parent_logger: RunLogger) -> str:
    """Write the report to storage and MLflow, publish the best trial's model, and return that model's URI."""
    best_record = ranked_trials[0]
    if best_record.status != "finished":
        raise RunError("no trial finished; the lines above give the reason for each")
    best_trial = sweep.trials[best_record.number]
    best_job = sweep.build_job(best_trial)
    for file_name, data in build_report_files(ranked_trials, sweep.space, best_job.config).items():
        filesystem.write_bytes(f"{sweep.directory}/{file_name}", data)
        parent_logger.log_file(file_name, data)
    parent_logger.log_metrics(len(ranked_trials), {"best/coco_ap": best_record.ap or 0.0})
    for trial in sweep.trials:
        trial.run_logger.flush(sweep.config.wait_minutes)
    return publish_model(best_job, best_trial.run_logger, sweep.config.register_as)


def _format_trial_row(trial: TrialRecord) -> list[str]:
    settings = [
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in trial.params.items()
    ]
    if trial.number == BASELINE_TRIAL_NUMBER:
        settings.append("(the defaults)")
    ap = "-" if trial.ap is None else f"{trial.ap:.3f}"
    return [str(trial.number), trial.status, str(trial.epochs), ap, " ".join(settings)]
