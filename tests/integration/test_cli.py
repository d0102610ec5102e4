import pkgutil
import subprocess

import pytest

from pipelines.config.commands import COMMANDS
from pipelines.runtime.command import run_as_command
from tests.support.servers import ROOT, build_cli_command, find_free_port, run_cli, run_python


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config typo.yaml", "unknown setting 'epoch' in"),
        ("--config missing.yaml", "--config: cannot read"),
        ("--data x --image-size 100", "--image-size: Input should be a multiple of 32"),
        ("--data x --epochs many", "--epochs"),
        ("--data x --workers 4 --batch-size 2", "too small for 4 workers"),
        ("--data x --storage s3://key:hunter2@bucket", "must not contain credentials"),
        ("--data nowhere --verbose", "nowhere does not exist"),
        ("--data {dataset} --storage typo.yaml/runs", "--storage: cannot write"),
        ("--data {dataset} --tracking-uri http://me:hunter2@127.0.0.1:{port}", "MLflow is unreachable"),
    ],
)
def test_train_with_invalid_input_prints_a_message_before_ray_starts(tmp_path, shapes_dataset, arguments, message):
    (tmp_path / "typo.yaml").write_text("data: x\nepoch: 3\n")
    arguments = arguments.format(dataset=shapes_dataset, port=find_free_port()).split()
    process = run_cli("train", *arguments, cwd=tmp_path, RAY_TMPDIR=str(tmp_path))
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert "hunter2" not in process.stderr
    assert not (tmp_path / "ray").exists()


def test_cli_with_a_closed_stdout_succeeds(tmp_path, shapes_dataset):
    command = build_cli_command("prepare", shapes_dataset, "--storage", tmp_path)
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_command_function_is_decorated_with_run_as_command(name):
    function = pkgutil.resolve_name(COMMANDS[name].function_path)
    assert function.__code__ is run_as_command(print).__code__


IMPORT_ALL_OF_YOLO_CORE = """
import importlib, pkgutil, yolo_core
for module in pkgutil.walk_packages(yolo_core.__path__, "yolo_core."):
    importlib.import_module(module.name)
"""


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        pytest.param("import pipelines.cli", {"torch", "ray", "mlflow", "numpy"}, id="help"),
        pytest.param("import pipelines.train, pipelines.data.ray_loader", {"torch"}, id="training driver"),
        pytest.param(IMPORT_ALL_OF_YOLO_CORE, {"ray", "mlflow", "boto3", "pipelines"}, id="yolo_core"),
    ],
)
def test_import_loads_no_forbidden_module(code, forbidden_modules):
    loaded_modules = run_python(f"{code}\nimport sys; print(*sys.modules)").stdout.split()
    assert not forbidden_modules.intersection(loaded_modules)
