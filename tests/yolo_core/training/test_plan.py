import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yolo_core.settings import OptimizerSettings, PlanSettings
from yolo_core.training.plan import TrainingPlan, get_multi_scale_sizes
from yolo_core.training.schedule import OptimizerSchedule

plans = st.builds(
    TrainingPlan, st.integers(1, 60), st.integers(1, 20), st.integers(1, 4), st.integers(0, 99), st.just((64, 96))
)


@given(plans)
def test_each_epoch_contains_each_image_once(plan):
    order = np.concatenate([plan.get_batch_indices(step) for step in range(plan.total_steps)])
    epochs = order[: plan.epochs * plan.image_count].reshape(plan.epochs, plan.image_count)
    assert (np.sort(epochs) == np.arange(plan.image_count)).all()
    assert plan.steps_to_epochs(plan.total_steps) == plan.epochs > plan.steps_to_epochs(plan.total_steps - 1)


@given(plans, st.integers(1, 8), st.integers(0, 30))
def test_batch_indices_do_not_depend_on_the_world_size(plan, world_size, step):
    shards = [plan.get_batch_indices(step, rank, world_size) for rank in range(world_size)]
    assert np.concatenate(shards).tolist() == plan.get_batch_indices(step).tolist()
    assert np.ptp([len(shard) for shard in shards]) <= 1


def test_epochs_and_seeds_shuffle_differently():
    orders = {
        tuple(TrainingPlan(50, 50, 2, seed, (64,)).get_batch_indices(epoch)) for seed in (0, 1) for epoch in (0, 1)
    }
    assert len(orders) == 4


def test_sizes_start_with_the_largest_and_change_every_ten_steps():
    plan = TrainingPlan(100, 1, 10, 0, get_multi_scale_sizes(416))
    sizes = np.array([plan.get_image_size(step) for step in range(1000)]).reshape(100, 10)
    assert set(sizes.flat) == set(range(320, 609, 32))
    assert sizes[0, 0] == 608 and (sizes[1:] == sizes[1:, :1]).all()


def test_final_epochs_use_the_final_size():
    plan = TrainingPlan(10, 5, 3, 0, (64,), final_size=128, final_epochs=1)
    assert [plan.get_image_size(step) for step in range(plan.total_steps)] == [64, 64, 64, 64, 128, 128]


def test_learning_rate_warms_up_linearly_and_decays_as_a_cosine():
    schedule = OptimizerSchedule.from_settings(OptimizerSettings(learning_rate=1, warmup=4 / 105), total_steps=105)
    assert [schedule.get_learning_rate(step) for step in (0, 1, 3, 4, 54, 104)] == pytest.approx(
        [0.25, 0.5, 1, 1, 0.505, 0.01]
    )


def test_default_optimizer_depends_on_the_step_count():
    short, long = (OptimizerSchedule.from_settings(OptimizerSettings(), steps) for steps in (400, 500_000))
    assert (short.optimizer, short.warmup_steps) == ("muon", 40)
    assert (long.optimizer, long.learning_rate, long.warmup_steps) == ("nesterov", 0.01, 2000)


def test_muon_learning_rate_is_lower_in_long_runs():
    learning_rates = [
        OptimizerSchedule.from_settings(OptimizerSettings(), steps).learning_rate for steps in (400, 1000, 4000)
    ]
    assert learning_rates == pytest.approx([0.02, 0.02, 0.01])


@pytest.mark.parametrize(
    ("image_count", "epochs", "expected"),
    [(200, 1, (8, 0, 0)), (200, 30, (8, 15, 6)), (2000, 100, (16, 50, 15)), (118_000, 300, (64, 50, 15))],
)
def test_default_batch_size_and_final_stages_depend_on_the_run_length(image_count, epochs, expected):
    plan = TrainingPlan.from_settings(PlanSettings(epochs=epochs), image_count, 416)
    assert (plan.global_batch_size, plan.final_epochs, plan.plain_epochs) == expected


def test_explicit_final_stages_override_the_defaults():
    plan = TrainingPlan.from_settings(PlanSettings(epochs=4, batch_size=5, final_epochs=0, plain_epochs=1), 10, 416)
    assert [plan.is_mosaic_disabled(step) for step in range(plan.total_steps)] == [False] * 6 + [True] * 2
    assert plan.get_final_stage_size(plan.total_steps - 1) is None
    with pytest.raises(ValueError, match="within --epochs"):
        PlanSettings(epochs=4, plain_epochs=5)
