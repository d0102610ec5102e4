from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.tune.schedulers import ASHAScheduler

from pipelines.config.training import TuneConfig
from pipelines.training.job import TrainingJob
from pipelines.tuning.pruning import SuccessiveHalving
from pipelines.tuning.records import TrialRecord
from yolo_core.training.plan import TrainingPlan

EPOCHS = 8


def find_pruning_epoch(trial_number, ap, warmup=0.1, is_timed_out=False):
    """Return the first epoch at which a trial is pruned, in a resumed sweep with one completed trial of AP 0.5."""
    config = TuneConfig(data="unused", epochs=EPOCHS, warmup=warmup)
    job = TrainingJob("unused", config, dataset=None, spec=None, plan=TrainingPlan.from_settings(config, 160, 416))
    ap_by_epoch = dict.fromkeys(range(1, EPOCHS + 1), 0.5)
    record = TrialRecord(number=9, params={}, status="finished", ap=0.5, epochs=EPOCHS, ap_by_epoch=ap_by_epoch)
    pruner = SuccessiveHalving(EPOCHS, [record])
    for epoch in range(1, EPOCHS + 1):
        if pruner.should_prune(trial_number, job, epoch, ap, is_timed_out=is_timed_out):
            return epoch
    return None


@pytest.mark.parametrize(("ap", "expected_epoch"), [(0.1, 2), (0.5, None), (0.9, None)])
def test_should_prune_only_below_median_of_resumed_trials(ap, expected_epoch):
    assert find_pruning_epoch(1, ap) == expected_epoch


def test_should_prune_waits_for_end_of_warmup():
    assert find_pruning_epoch(1, ap=0.1, warmup=0.6) == 5


def test_should_prune_after_timeout_stops_at_next_validation():
    assert find_pruning_epoch(1, ap=0.9, warmup=0.6, is_timed_out=True) == 1


def test_should_prune_never_stops_baseline():
    assert find_pruning_epoch(0, ap=0.1, is_timed_out=True) is None


@pytest.mark.parametrize("epochs", [1, 2, 3, 4, 7, 12, 30])
@given(data=st.data())
def test_record_validation_matches_ray_asha(epochs, data):
    reference = ASHAScheduler(
        "epoch", "ap", "max", epochs, grace_period=-(-epochs // 4), reduction_factor=2, stop_last_trials=False
    )
    trials = [SimpleNamespace(trial_id=number) for number in range(6)]
    for trial in trials:
        reference.on_trial_add(None, trial)
    pruner = SuccessiveHalving(epochs)

    result_strategy = st.tuples(st.sampled_from(range(len(trials))), st.integers(1, epochs), st.integers(0, 8))
    for number, epoch, ap_in_eighths in data.draw(st.lists(result_strategy, min_size=15, max_size=30)):
        ap = ap_in_eighths / 8
        expected = reference.on_trial_result(None, trials[number], {"epoch": epoch, "ap": ap}) == reference.STOP
        assert pruner.record_validation(number, epoch, ap) == expected
