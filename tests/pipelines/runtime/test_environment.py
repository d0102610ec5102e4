import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pipelines.runtime import console
from pipelines.runtime.command import run_as_command
from pipelines.runtime.environment import override_environment
from tests.support.servers import run_python


def test_override_environment_after_an_exception_restores_set_and_unset_variables(monkeypatch):
    monkeypatch.setenv("YOLO_RAY_SET", "before")
    with pytest.raises(KeyError), override_environment({"YOLO_RAY_SET": "inside", "YOLO_RAY_UNSET": "inside"}):
        assert os.environ["YOLO_RAY_SET"] == os.environ["YOLO_RAY_UNSET"] == "inside"
        raise KeyError
    assert os.environ["YOLO_RAY_SET"] == "before"
    assert "YOLO_RAY_UNSET" not in os.environ


def test_run_as_command_applies_defaults_and_verbosity_only_during_the_call(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("MLFLOW_LOGGING_LEVEL", "DEBUG")

    def get_settings(config):
        return os.environ.get("MLFLOW_DISABLE_TELEMETRY"), os.environ["MLFLOW_LOGGING_LEVEL"], console.is_verbose()

    config = SimpleNamespace(verbose=True)
    assert run_as_command(get_settings)(config) == ("true", "DEBUG", True)
    assert get_settings(config) == (None, "DEBUG", False)


def test_import_sets_no_variable_and_creates_no_telemetry_client():
    code = """
import os, sys
before = dict(os.environ)
import pipelines, pipelines.cli
assert dict(os.environ) == before
import pipelines.tracking.client
assert not [name for name in os.environ if name.startswith("MLFLOW_")]
print(sys.modules["mlflow"].telemetry.get_telemetry_client())
"""
    # MLflow also disables its telemetry in CI and under pytest.
    prefixes = ("MLFLOW_", "RAY_", "PYTEST_", "CI", "GITHUB_", "DO_NOT_TRACK")
    unset_variables = {name: None for name in os.environ if name.startswith(prefixes)}
    assert run_python(code, **unset_variables).stdout == "None\n"


def test_freeze_gc_after_imports_prints_nothing_at_exit():
    program = "from pipelines.runtime.environment import *\nwith freeze_gc_after_imports(): import yolo_core.detector"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr == ""
