"""The pruning decisions of a sweep: asynchronous successive halving (ASHA) with a reduction factor of 2."""

import math
import statistics
from collections.abc import Iterable

from pipelines.training.job import TrainingJob
from pipelines.tuning.records import BASELINE_TRIAL_NUMBER, TrialRecord


class SuccessiveHalving:
    """Compares each trial once at each rung with the median AP of the trials that reached that rung before it.

    The rungs are a quarter of `epochs`, rounded up, and its doublings. `completed_trials` are those of a resumed sweep.
    """

    def __init__(self, epochs: int, completed_trials: Iterable[TrialRecord] = ()) -> None:
        first_rung = math.ceil(epochs / 4)
        rungs = [rung for rung in (first_rung, 2 * first_rung, 4 * first_rung) if rung <= epochs]
        self._aps_by_rung: dict[int, dict[int, float]] = {rung: {} for rung in rungs}
        """For each rung's epoch, the AP by trial number."""
        for record in completed_trials:
            for epoch, ap in record.ap_by_epoch.items():
                self.record_validation(record.number, epoch, ap)

    def record_validation(self, trial_number: int, epoch: int, ap: float) -> bool:
        """Record the trial's first `ap` at the highest rung up to `epoch`. Return whether it is below the median."""
        reached_rungs = [rung for rung in self._aps_by_rung if rung <= epoch]
        if not reached_rungs:
            return False
        ap_by_trial = self._aps_by_rung[max(reached_rungs)]
        if trial_number in ap_by_trial:
            return False
        is_below_median = bool(ap_by_trial) and ap < statistics.median(ap_by_trial.values())
        ap_by_trial[trial_number] = ap
        return is_below_median

    def should_prune(self, trial_number: int, job: TrainingJob, epoch: int, ap: float, *, is_timed_out: bool) -> bool:
        """Record a validation result, unless the trial is still warming up, and decide whether the trial stops."""
        is_past_warmup = job.plan.epochs_to_steps(epoch) > job.schedule.warmup_steps
        is_below_median = is_past_warmup and self.record_validation(trial_number, epoch, ap)
        return trial_number != BASELINE_TRIAL_NUMBER and (is_below_median or is_timed_out)
