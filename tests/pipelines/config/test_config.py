from pathlib import Path

import pytest

from pipelines.config import reference
from pipelines.config.base import format_validation_error
from pipelines.config.inference import RollbackConfig
from pipelines.config.training import TrainConfig, TuneConfig
from tests.support.servers import ROOT
from yolo_core.errors import UserError


def test_config_with_a_yaml_file_prefers_flags_and_takes_defaults_from_the_recipe(tmp_path):
    yaml_path = tmp_path / "config.yaml"
    yaml_path.write_text("data: here\nrecipe: per-scale\nepochs: 5\nlearning_rate: 3e-4\n")
    config = TrainConfig(config=yaml_path, epochs=7)
    assert (config.epochs, config.learning_rate, config.lambda_coord, config.batch_size) == (7, 3e-4, 2, 32)
    assert config.with_changes(recipe="darknet").lambda_coord == 1


def test_config_with_a_tracking_password_omits_it_from_every_dump():
    config = TrainConfig(data="x", tracking_uri="postgresql://me:hunter2@db/x")
    assert "hunter2" not in f"{config!r} {config.to_redacted_dict()} {config.model_dump_json()}"


def test_verbose_is_neither_stored_nor_compared_on_resume():
    quiet_config, verbose_config = TrainConfig(data="x"), TrainConfig(data="x", verbose=True)
    assert verbose_config.to_redacted_dict() == quiet_config.to_redacted_dict()
    assert verbose_config.get_resume_invariant_settings() == quiet_config.get_resume_invariant_settings()


def test_verbose_is_kept_by_copies_and_trial_configs():
    config = TuneConfig(data="x", verbose=True)
    assert config.with_changes(epochs=3).verbose
    assert config.build_trial_config(lambda_obj=2).verbose


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"workers": [1, 2]}, "cannot be searched"),
        ({"ignore_threshold": {"low": 0.5, "high": 2}}, "less than or equal to 1"),
        ({"learning_rate": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"optimizer": ["lion"]}, "--optimizer"),
    ],
)
def test_tune_config_with_an_invalid_search_space_raises(space, message):
    with pytest.raises(ValueError, match=message):
        TuneConfig(data="x", space=space)


@pytest.mark.parametrize("name", ["data", "storage", "images", "weights", "config", "experiment", "backbone", "name"])
@pytest.mark.parametrize(
    "uri",
    [
        "s3://KEY:hunter2/b@bucket",
        "s3://hunter2@bucket/prefix",
        "s3://bucket/prefix?X-Amz-Signature=hunter2",
        "https://host/data?token=hunter2",
        "models://user:hunter2@host/name/1",
    ],
)
def test_config_with_credentials_in_a_setting_raises_without_showing_them(name, uri):
    with pytest.raises((ValueError, UserError)) as raised:
        TrainConfig(**{"data": "x", name: uri})
    assert "hunter2" not in str(raised.value)


def test_config_with_an_s3_uri_that_pathlib_collapsed_raises():
    with pytest.raises(ValueError, match="start with s3://"):
        TrainConfig(data="x", storage=Path("s3://KEY:hunter2@bucket"))


@pytest.mark.parametrize("path", ["s3://bucket/image@2x.png", "s3://bucket/a?b#1/year=2024", "/a?key=1#b%25/c:d@e"])
def test_config_keeps_a_path_with_uri_delimiters(path):
    assert TrainConfig(data=path).data == [path]


@pytest.mark.parametrize(
    ("config_type", "name"), [(TrainConfig, "name"), (TrainConfig, "register"), (RollbackConfig, "alias")]
)
def test_invalid_name_is_explained_without_a_regular_expression(config_type, name):
    with pytest.raises(ValueError, match="letters, digits") as raised:
        config_type(**{name: "my model"})
    assert "^" not in format_validation_error(raised.value)


def test_settings_page_matches_the_configs():
    assert (ROOT / "docs/settings.md").read_text() == reference.format_page()
