import statistics

import optuna
import pytest

from pipelines.config.training import TuneConfig
from pipelines.tuning.records import TrialRecord
from pipelines.tuning.space import LOSS_WEIGHT_NAMES, build_search_space, suggest_parameters
from yolo_core.errors import UserError


def make_space(class_count=3, **settings):
    return build_search_space(TuneConfig(data="unused", **settings), class_count)


@pytest.mark.parametrize(
    ("class_count", "settings", "omitted_names"),
    [
        (3, {}, set()),
        (1, {}, set()),
        (3, {"arch": "yolov1"}, {"ignore_threshold"}),
        (1, {"arch": "yolov2"}, {"lambda_class"}),
        (1, {"recipe": "per-scale"}, {"lambda_class"}),
        (3, {"lambda_noobj": 0}, {"lambda_noobj"}),
    ],
)
def test_search_space_omits_settings_without_effect(class_count, settings, omitted_names):
    assert set(make_space(class_count, **settings)) == {*LOSS_WEIGHT_NAMES, "ignore_threshold"} - omitted_names


def test_search_space_is_centered_on_recipe_defaults():
    distribution = make_space(arch="yolov2")["lambda_obj"]
    assert (distribution.low, distribution.high, distribution.log) == (1.25, 20, True)


def test_search_space_with_overrides_changes_adds_and_fixes_settings():
    overrides = {
        "lambda_obj": None,
        "lambda_class": {"low": 1, "high": 2},
        "batch_size": {"low": 4, "high": 9},
        "recipe": ["darknet"],
    }
    params = suggest_parameters(make_space(space=overrides), [], seed=0)
    assert "lambda_obj" not in params
    assert 1 <= params["lambda_class"] <= 2
    assert params["batch_size"] in range(4, 10)
    assert params["recipe"] == "darknet"


def test_search_space_with_all_settings_fixed_raises():
    with pytest.raises(UserError, match="nothing to search"):
        make_space(space=dict.fromkeys([*LOSS_WEIGHT_NAMES, "ignore_threshold"]))


def test_suggest_parameters_converges_to_optimum():
    space, records = make_space(space=dict.fromkeys(LOSS_WEIGHT_NAMES)), []
    for number in range(25):
        params = suggest_parameters(space, records, seed=number)
        ap = 1 - abs(params["ignore_threshold"] - 0.8)
        records.append(
            TrialRecord(number=number, params=params, status="finished", ap=ap, epochs=1, ap_by_epoch={1: ap})
        )
    assert statistics.median(record.ap for record in records[-9:]) > 0.93


def test_suggest_parameters_keeps_optuna_verbosity():
    suggest_parameters(make_space(), [], seed=0)
    assert optuna.logging.get_verbosity() == optuna.logging.INFO
