"""The trials of a sweep: their directories, MLflow runs and results.

    SWEEP_DIRECTORY/trials/N/params.json    written when the trial is created
    SWEEP_DIRECTORY/trials/N/outcome.json   written when it completes; the other files are those of any run

These files are the sweep's entire state, so it can resume after being killed at any point.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from pipelines.config.base import format_validation_error
from pipelines.config.training import TuneConfig
from pipelines.runtime import console
from pipelines.tracking.run_logger import RunLogger
from pipelines.training import reporting
from pipelines.training.events import Event
from pipelines.training.initial_weights import load_initial_weights
from pipelines.training.job import TrainingJob, build_detector_job, build_plan, get_effective_settings
from pipelines.training.run import OpenRun
from pipelines.training.state import RunOutcome, read_outcome, write_outcome
from pipelines.tuning.records import BASELINE_TRIAL_NUMBER, TrialRecord, read_trial_params, write_trial_params
from pipelines.tuning.space import build_search_space, suggest_parameters
from yolo_core.errors import UserError

_MLFLOW_STATUSES = {"finished": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}


@dataclass
class Trial:
    number: int
    run_directory: str
    params: dict[str, Any]
    """The values of the searched settings, and `threads`."""
    run_logger: RunLogger
    record: TrialRecord | None = None
    """None until the trial completes."""


class Sweep:
    """Creates, resumes and completes trials. `pipelines.tuning.search` runs them."""

    def __init__(self, config: TuneConfig, run: OpenRun, directory: str) -> None:
        self.config, self.directory = config, directory
        self._dataset, self._parent_logger, self._sixteen_bit_rule = run
        self.space = build_search_space(config, len(run.dataset.manifest.classes))
        self.trials: list[Trial] = []
        """Indexed by trial number."""
        self._interrupted_trials: list[Trial] = []
        self._load_stored_trials()

    @property
    def completed_trials(self) -> list[TrialRecord]:
        return [trial.record for trial in self.trials if trial.record]

    @property
    def remaining_trial_count(self) -> int:
        """The number of trials that have yet to be started or resumed."""
        return len(self._interrupted_trials) + max(self.config.trials - len(self.trials), 0)

    def start_next_trial(self, thread_count: int | None) -> tuple[Trial, TrainingJob] | None:
        """Resume an interrupted trial or create a new one. If its settings are invalid, fail it and return None."""
        trial = self._interrupted_trials.pop(0) if self._interrupted_trials else self._create_trial(thread_count)
        try:
            job = self.build_job(trial)
        except (ValidationError, UserError) as error:
            self.fail_trial(trial, format_validation_error(error) if isinstance(error, ValidationError) else str(error))
            return None
        trial.run_logger.mark_running()
        reporting.log_job(trial.run_logger, job)
        return trial, job

    def build_job(self, trial: Trial) -> TrainingJob:
        # The baseline's params only record the config's effective values.
        is_baseline = trial.number == BASELINE_TRIAL_NUMBER
        overrides = {"threads": trial.params["threads"]} if is_baseline else trial.params
        config = self.config.build_trial_config(**overrides).with_changes(tracking_uri=self.config.tracking_uri)
        config, initial_weights = load_initial_weights(config)
        config = config.with_changes(tracking_uri=None)  # Ray Tune stores the job, and the URI can contain a password
        return build_detector_job(config, self._dataset, trial.run_directory, initial_weights, self._sixteen_bit_rule)

    def log_event(self, run_directory: str, event: Event) -> None:
        trial = next(trial for trial in self.trials if trial.run_directory == run_directory)
        reporting.log_event(trial.run_logger, event)

    def fail_trial(self, trial: Trial, reason: str) -> None:
        outcome = RunOutcome(status="failed", reason=reason)
        write_outcome(trial.run_directory, outcome)
        self.complete_trial(trial, outcome)

    def complete_trial(self, trial: Trial, outcome: RunOutcome) -> None:
        """Set the trial's record, end its MLflow run and print its result."""
        searched_params = {name: trial.params[name] for name in self.space}
        trial.record = TrialRecord.from_outcome(trial.number, searched_params, outcome)
        reporting.log_history(trial.run_logger, outcome)
        trial.run_logger.set_tag("trial_status", outcome.status)
        trial.run_logger.set_final_status(_MLFLOW_STATUSES[outcome.status])
        metrics_summary = reporting.format_metrics_summary(outcome.progress.best)
        details = outcome.reason or f"after epoch {trial.record.epochs}  {metrics_summary}"
        console.print_status(f"trial {trial.number} {outcome.status}: {details}")

    def close(self) -> None:
        """Mark the MLflow runs of incomplete trials as killed, and close all trials' loggers."""
        for trial in self.trials:
            if not trial.record:
                trial.run_logger.set_final_status("KILLED")
        # In parallel, so that the timeouts do not add up if MLflow is unreachable.
        with ThreadPoolExecutor(len(self.trials) or 1) as pool:
            list(pool.map(lambda trial: trial.run_logger.close(), self.trials))

    def _load_stored_trials(self) -> None:
        while (params := read_trial_params(self._get_run_directory(len(self.trials)))) is not None:
            trial = self._append_trial(params)
            if outcome := read_outcome(trial.run_directory):
                self.complete_trial(trial, outcome)
            else:
                self._interrupted_trials.append(trial)

    def _create_trial(self, thread_count: int | None) -> Trial:
        number = len(self.trials)
        if number == BASELINE_TRIAL_NUMBER:
            settings = get_effective_settings(self.config, build_plan(self.config, self._dataset))
            params = {name: settings[name] for name in self.space}
        else:
            params = suggest_parameters(self.space, self.completed_trials, self.config.seed + number)
        trial = self._append_trial(params | {"threads": thread_count})  # it affects rounding, and so the exact AP
        write_trial_params(trial.run_directory, trial.params)
        return trial

    def _append_trial(self, params: dict[str, Any]) -> Trial:
        number, parent = len(self.trials), self._parent_logger
        run_logger = RunLogger(
            parent.client,
            parent.experiment_id,
            run_key=f"{parent.run_id}-{number}",
            run_name=f"trial {number}",
            tags={"mlflow.parentRunId": parent.run_id},
        )
        trial = Trial(number, self._get_run_directory(number), params, run_logger)
        self.trials.append(trial)
        return trial

    def _get_run_directory(self, trial_number: int) -> str:
        return f"{self.directory}/trials/{trial_number}"
