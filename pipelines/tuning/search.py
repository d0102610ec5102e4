"""Run the trials of a sweep on Ray Tune."""

import functools
import math
import time
from typing import Any

from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback

from pipelines.runtime import console, ray_compat
from pipelines.runtime.environment import override_environment
from pipelines.storage import filesystem
from pipelines.training.allocation import WorkerAllocation, wait_for_workers
from pipelines.training.channel import EventChannel
from pipelines.training.full_disk import reserve_disk_space
from pipelines.training.job import TrainingJob
from pipelines.training.launch import launch_workers
from pipelines.training.state import RunOutcome, read_outcome, write_outcome
from pipelines.tuning.allocation import select_thread_count
from pipelines.tuning.pruning import SuccessiveHalving
from pipelines.tuning.sweep import Sweep, Trial
from yolo_core.errors import RunError, UserError


def run_remaining_trials(sweep: Sweep, allocation: WorkerAllocation) -> None:
    config, channel = sweep.config, EventChannel()
    wait_for_workers(allocation, config.wait_minutes)
    console.print_status(
        f"{sweep.remaining_trial_count} trials to run, {allocation.concurrent_trials} at once, "
        f"over {', '.join(sweep.space)}"
    )
    searcher = _SweepSearcher(sweep, channel, select_thread_count(config, allocation))
    storage_filesystem, storage_path = filesystem.resolve_uri(f"{sweep.directory}/ray")  # Ray would parse a URI
    with (
        reserve_disk_space(f"{sweep.directory}/trials"),  # for the trials' statuses, which precede the sweep's
        channel.dispatch_events(sweep.log_event),
        override_environment(ray_compat.TUNE_ENVIRONMENT),
    ):
        tuner = tune.Tuner(
            functools.partial(_run_trial, allocation=allocation, channel=channel),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=sweep.remaining_trial_count,
                max_concurrent_trials=allocation.concurrent_trials,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_filesystem=storage_filesystem,
                storage_path=storage_path,
                failure_config=tune.FailureConfig(max_failures=config.retries),  # a trial's driver can lose its node
                verbose=0,
            ),
        )
        tuner.fit()
    if searcher.disk_full_error:
        raise searcher.disk_full_error


def _run_trial(trial_config: dict[str, TrainingJob], allocation: WorkerAllocation, channel: EventChannel) -> None:
    """The driver of one trial. It runs in a Ray Tune actor."""
    job = trial_config["job"]
    try:
        if not read_outcome(job.run_directory):
            launch_workers(job, allocation, channel, [TuneReportCallback()])
    except Exception as error:
        if filesystem.is_disk_full_error(error):  # the trial gets no outcome, so that it resumes
            channel.set_fatal_error(job.run_directory, RunError(str(error)))
        elif isinstance(error, RunError | UserError):  # a retry would fail again, and the other trials continue
            write_outcome(job.run_directory, RunOutcome(status="failed", reason=str(error)))
        else:
            raise


class _SweepSearcher(tune.search.Searcher):
    """Passes a sweep's trials to Ray Tune, and their results back.

    Pruning asks a trial to stop through the channel. A Tune scheduler would kill it instead, and killed workers keep
    their CPUs until Ray's dashboard detects it, which never happens in an embedded Ray.
    """

    def __init__(self, sweep: Sweep, channel: EventChannel, thread_count: int | None) -> None:
        super().__init__(metric="ap", mode="max")
        self._sweep, self._channel, self._thread_count = sweep, channel, thread_count
        self._pruner = SuccessiveHalving(sweep.config.epochs, sweep.completed_trials)
        self._deadline = time.monotonic() + 60 * (sweep.config.minutes or math.inf)
        self._started_trials: dict[str, tuple[Trial, TrainingJob]] = {}
        """By Ray Tune's trial ID."""
        self.disk_full_error: Exception | None = None
        """If set, no further trial starts."""

    def suggest(self, trial_id: str) -> Any:
        if self.disk_full_error:
            return self.FINISHED
        # One trial starts even after the deadline, so that the sweep has a result.
        while self._sweep.remaining_trial_count and not (self._started_trials and self._is_timed_out()):
            if trial_and_job := self._sweep.start_next_trial(self._thread_count):
                self._started_trials[trial_id] = trial_and_job
                _, job = trial_and_job
                return {"job": job}
        return self.FINISHED

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "ap" not in result:
            return
        trial, job = self._started_trials[trial_id]
        if self._pruner.should_prune(
            trial.number, job, result["epoch"], result["ap"], is_timed_out=self._is_timed_out()
        ):
            self._channel.request_pruning(trial.run_directory)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        trial, _ = self._started_trials[trial_id]
        if result and "ap" in result:  # the last result counts even if the trial ended during its warm-up
            self._pruner.record_validation(trial.number, result["epoch"], result["ap"])
        if outcome := read_outcome(trial.run_directory):
            self._sweep.complete_trial(trial, outcome)
        elif (cause := self._channel.get_fatal_error(trial.run_directory)) and filesystem.is_disk_full_error(cause):
            self.disk_full_error = cause
        else:
            self._sweep.fail_trial(trial, f"its driver failed on every attempt; see {self._sweep.directory}/ray")

    def save(self, checkpoint_path: str) -> None:
        """Save nothing. A sweep resumes from the JSON files in its directory, without unpickling."""

    def __getstate__(self) -> dict[str, Any]:
        """`Tuner` pickles its searcher to storage. Omit the sweep, which holds threads and MLflow credentials."""
        return {}

    def _is_timed_out(self) -> bool:
        return time.monotonic() > self._deadline
