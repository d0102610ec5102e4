import dataclasses
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipelines.config.inference import PromoteConfig, RollbackConfig
from pipelines.promote import promote, rollback
from pipelines.tracking import model_lock
from pipelines.tracking.aliases import ModelAlias
from tests.support.servers import run_cli
from yolo_core.errors import RunError, UserError
from yolo_core.model_file import ModelFile


class RegisteredModel:
    """A registered model whose name is unique to one test."""

    def __init__(self, name, client, register_model, dataset_directory, storage_directory):
        self.name = name
        self._client = client
        self._register_model = register_model
        self._dataset_directory = dataset_directory
        self._storage_directory = storage_directory

    def add_versions(self, *model_paths):
        for model_path in model_paths:
            self._register_model(model_path, self.name)

    def promote_version(self, version, **settings):
        paths = {"data": self._dataset_directory, "storage": self._storage_directory}
        return promote(PromoteConfig(model=f"models:/{self.name}/{version}", **paths, **settings))

    def roll_back(self, **settings):
        return rollback(RollbackConfig(name=self.name, storage=self._storage_directory, **settings))

    def get_aliased_version(self, alias="champion"):
        return int(self._client.get_registered_model(self.name).aliases[alias])

    def get_decisions(self, version, kind):
        tags = self._client.get_model_version(self.name, version).tags
        return [json.loads(tags[key]) for key in sorted(tags) if key.startswith(f"{kind}.champion.")]


@pytest.fixture
def model(request, mlflow_client, register_model, dataset_directory, storage_directory):
    return RegisteredModel(request.node.name, mlflow_client, register_model, dataset_directory, storage_directory)


def test_promote_cli_with_worse_candidate_exits_with_3_and_records_it(
    model, model_directory, worse_model_path, dataset_directory, storage_directory
):
    reason = "it's the first; 100% {ours}"
    model.add_versions(model_directory, worse_model_path)
    assert model.promote_version(1, reason=reason).promoted
    flags = "--data", dataset_directory, "--storage", storage_directory, "--json"

    process = run_cli("promote", f"models:/{model.name}/2", *flags, cwd=Path.cwd())

    result = json.loads(process.stdout)
    assert (process.returncode, result["promoted"], model.get_aliased_version()) == (3, False, 1)
    assert result["candidate_score"] < result["holder_score"]
    assert model.get_decisions(2, "promotion") == [result]
    assert model.get_decisions(1, "promotion")[0]["reason"] == reason


def test_promote_with_worse_candidate_depends_on_margin_and_alias(model, model_directory, worse_model_path):
    model.add_versions(model_directory, worse_model_path)
    baseline_score = model.promote_version(1).candidate_score
    trial_result = model.promote_version(2, alias="trial")
    assert trial_result.promoted
    score_gap = baseline_score - trial_result.candidate_score

    assert not model.promote_version(2, margin=score_gap - 0.001, class_margin=1).promoted
    assert (model.get_aliased_version(), model.get_aliased_version("trial")) == (1, 2)
    assert model.promote_version(2, margin=score_gap + 0.001, class_margin=1).exit_code == 0
    assert model.get_aliased_version() == 2


def test_promote_with_lost_class_is_refused_within_overall_margin(model, model_directory, tmp_path):
    model_file = ModelFile.from_path(model_directory)
    spec = model_file.spec.model_copy(update={"classes": ["disc", "square", "other"]})
    dataclasses.replace(model_file, spec=spec).write_file(tmp_path / "model.safetensors")
    model.add_versions(model_directory, tmp_path)
    model.promote_version(1)

    result = model.promote_version(2, metric="ap50", margin=1)

    assert (result.exit_code, list(result.lost_classes), model.get_aliased_version()) == (3, ["triangle"], 1)
    assert "--class-margin 0.1 on triangle" in result.format_summary()
    assert model.promote_version(2, metric="ap50", margin=1, class_margin=result.lost_classes["triangle"]).promoted


def test_promote_excludes_training_images_of_both_versions(model, model_directory, descendant_model_path):
    model.add_versions(descendant_model_path, model_directory)
    model.promote_version(1)

    result = model.promote_version(2)

    assert (result.images, result.left_out, result.promoted) == (19, 5, True)
    assert "19 val images (5 training images left out)" in result.format_summary()


def test_rollback_undoes_promotions_in_reverse_order(model, model_directory):
    model.add_versions(*[model_directory] * 3)
    with pytest.raises(UserError, match=r"no version of .* is @champion"):
        model.roll_back()
    for version in (1, 2, 2, 1, 3):
        assert model.promote_version(version).promoted

    for expected_version in (1, 2, 1):
        assert model.roll_back(reason="slow").restored == f"models:/{model.name}/{expected_version}"
        assert model.get_aliased_version() == expected_version

    assert model.get_decisions(3, "rollback")[0]["reason"] == "slow"
    with pytest.raises(UserError, match="no version was @champion before"):
        model.roll_back()
    assert model.get_aliased_version() == 1


def test_rollback_after_external_changes_skips_deleted_version(model, model_directory, mlflow_client):
    model.add_versions(*[model_directory] * 3)
    model.promote_version(1)
    model.promote_version(2)
    mlflow_client.set_registered_model_alias(model.name, "champion", "3")
    mlflow_client.delete_model_version(model.name, "2")

    model.roll_back()

    assert model.get_aliased_version() == 1


def test_promote_and_rollback_to_unloadable_version_keep_alias(model, model_directory, mlflow_client):
    model.add_versions(*[model_directory] * 3)
    model.promote_version(1)
    model.promote_version(2)
    shutil.rmtree(mlflow_client.get_model_version(model.name, "1").source)
    weights_path = Path(mlflow_client.get_model_version(model.name, "3").source, "artifacts/model.safetensors")
    weights_path.write_bytes(weights_path.read_bytes()[:-100])

    with pytest.raises(UserError, match="truncated"):
        model.promote_version(3)
    with pytest.raises(UserError, match="cannot read"):
        model.roll_back()
    assert model.get_aliased_version() == 2


@pytest.fixture
def alias(model, mlflow_client, tmp_path):
    """An unset alias of a model with four versions."""
    mlflow_client.create_registered_model(model.name)
    for _ in range(4):
        mlflow_client.create_model_version(model.name, str(tmp_path))
    return ModelAlias(mlflow_client, model.name, "champion")


def test_model_alias_after_concurrent_move_raises_and_keeps_alias(model, alias, mlflow_client):
    mlflow_client.set_registered_model_alias(model.name, "champion", "2")

    with pytest.raises(RunError, match="moved concurrently"):
        alias.promote_version("3", expected_current_version="1")
    with pytest.raises(RunError, match="moved concurrently"):
        alias.restore_version(["1"], expected_current_version="3")
    assert model.get_aliased_version() == 2


@pytest.mark.parametrize("second_move", ["promote", "rollback"])
def test_model_alias_moved_during_another_move_raises_and_keeps_history(alias, mlflow_client, monkeypatch, second_move):
    alias.promote_version("1", None)
    alias.promote_version("2", "1")
    is_first_move_paused, is_second_move_blocked = threading.Event(), threading.Event()
    set_alias = mlflow_client.set_registered_model_alias

    def pause_and_set_alias(name, alias_name, version):
        if version == "3":
            is_first_move_paused.set()
            assert is_second_move_blocked.wait(60)
        set_alias(name, alias_name, version)

    monkeypatch.setattr(mlflow_client, "set_registered_model_alias", pause_and_set_alias)
    monkeypatch.setattr(model_lock, "_MAX_RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(model_lock, "time", SimpleNamespace(sleep=lambda _: is_second_move_blocked.set()))
    move_alias, target = {"promote": (alias.promote_version, "4"), "rollback": (alias.restore_version, ["1"])}[
        second_move
    ]
    with ThreadPoolExecutor() as pool:
        first_move = pool.submit(alias.promote_version, "3", "2")
        assert is_first_move_paused.wait(60)
        with pytest.raises(RunError, match="moved concurrently"):
            move_alias(target, "2")
        first_move.result()

    assert alias.get_current_version() == "3"
    assert mlflow_client.get_registered_model(alias.model_name).tags == {"holders.champion": '["1", "2", "3"]'}


def test_model_alias_restore_with_outdated_history_raises(alias):
    alias.promote_version("1", None)
    alias.promote_version("2", "1")
    history = alias.get_restorable_history("2")
    alias.promote_version("3", "2")
    alias.promote_version("2", "3")

    with pytest.raises(RunError, match="moved concurrently"):
        alias.restore_version(history, "2")
    assert alias.get_restorable_history("2") == ["1", "2", "3"]


def test_model_alias_removes_lock_of_killed_process(alias, mlflow_client, monkeypatch):
    monkeypatch.setattr(model_lock, "_STALE_LOCK_SECONDS", 0.01)
    mlflow_client.set_registered_model_tag(alias.model_name, "lock.champion.0123", "")

    alias.promote_version("1", None)

    assert mlflow_client.get_registered_model(alias.model_name).tags == {"holders.champion": '["1"]'}


def test_promote_with_missing_version_raises(model):
    with pytest.raises(UserError, match=f"cannot find models:/{model.name}/9"):
        model.promote_version(9)


def test_promote_with_model_directory_raises(model_directory, dataset_directory, storage_directory):
    with pytest.raises(UserError, match="not a registered version"):
        promote(PromoteConfig(model=model_directory, data=dataset_directory, storage=storage_directory))


def test_promote_with_reserved_alias_raises(model):
    with pytest.raises(ValueError, match=r"--alias: .*v2"):
        model.promote_version(1, alias="v2")


def test_rollback_with_missing_model_raises(storage_directory):
    with pytest.raises(UserError, match="cannot roll back o'brien"):
        rollback(RollbackConfig(name="o'brien", storage=storage_directory))
