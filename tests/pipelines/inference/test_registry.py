import ast
import os
import sys
from importlib import metadata
from pathlib import Path

import mlflow
import pytest
from packaging.utils import canonicalize_name

from pipelines import load_detector
from pipelines.config.base import Config
from pipelines.inference.model_loading import read_model_file
from pipelines.tracking import registry
from tests.support.inference import run_mlflow_server
from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile

OPTIONAL_MODULES = {
    "timm",  # imported, and pinned, only for a model with a timm backbone
    "triton",  # imported only where `supports_triton` finds it
}


def find_imported_modules(path):
    """Yield the name of every module that the file may import, in functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_third_party_modules(pyfunc_directory):
    """Return the top-level modules that the stored pyfunc imports, directly or through the stored `yolo_core`."""
    pending_paths, visited_paths, top_level_modules = [pyfunc_directory / "pyfunc_model.py"], set(), set()
    while pending_paths:
        path = pending_paths.pop()
        if path in visited_paths or not path.is_file():
            continue
        visited_paths.add(path)
        for module in find_imported_modules(path):
            parts = module.split(".")
            top_level_modules.add(parts[0])
            for part_count in range(1, len(parts) + 1):
                base_path = pyfunc_directory.joinpath("code", *parts[:part_count])
                pending_paths += [base_path / "__init__.py", base_path.with_suffix(".py")]
    return top_level_modules - sys.stdlib_module_names - {"yolo_core"}


def read_requirements(version):
    """Return the pinned version of each package, by name."""
    lines = Path(version.source, "requirements.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines)


@pytest.fixture(scope="module")
def latest_version(model_directory, worse_model_path, register_model, mlflow_client):
    """Version 2 of the registered model `named`, with the alias `best`."""
    register_model(worse_model_path, "named")
    version = registry.find_version(mlflow_client, register_model(model_directory, "named"))
    mlflow_client.set_registered_model_alias("named", "best", version.version)
    return version


def test_publish_model_called_twice_is_silent_and_idempotent(
    model_directory, register_model, mlflow_client, recwarn, capfd
):
    uri = register_model(model_directory, "repeated")
    run_id = registry.find_version(mlflow_client, uri).run_id

    assert registry.publish_model(mlflow_client, run_id, f"{model_directory}/model.safetensors", "repeated") == uri

    assert not [warning for warning in recwarn if warning.category is UserWarning]
    assert capfd.readouterr() == ("", "")


def test_publish_model_stores_spec_as_tags_and_metadata(latest_version, model_spec):
    assert float(latest_version.tags["ap50"]) == model_spec.metrics["ap50"]
    assert latest_version.tags["dataset_fingerprint"] == model_spec.dataset_fingerprint
    stored_model = mlflow.models.Model.load(latest_version.source)
    assert stored_model.metadata == model_spec.model_dump(mode="json")
    assert stored_model.signature.inputs.input_names() == ["image"]


def test_publish_model_stores_no_bytecode(latest_version):
    assert not list(Path(latest_version.source).rglob("__pycache__"))


def test_publish_model_pins_every_package_that_the_stored_code_imports(latest_version):
    requirements = read_requirements(latest_version)
    distributions_by_module = metadata.packages_distributions()
    modules = find_third_party_modules(Path(latest_version.source)) - OPTIONAL_MODULES

    assert modules >= {"cv2", "safetensors", "torchvision"}  # reached only through yolo_core
    for module in modules:
        distributions = {canonicalize_name(name) for name in distributions_by_module[module]}
        assert distributions & requirements.keys(), f"no requirement provides {module}"
    assert not {"ray", "timm"} & requirements.keys()


def test_publish_model_with_timm_backbone_pins_timm(model_spec, register_model, mlflow_client, tmp_path):
    model_path = tmp_path / "model.safetensors"
    model_path.write_bytes(ModelFile(model_spec.model_copy(update={"backbone": "resnet10t"}), {}).to_bytes())
    version = registry.find_version(mlflow_client, register_model(model_path, "timm-backbone"))
    assert read_requirements(version)["timm"] == metadata.version("timm")


def test_load_detector_with_each_kind_of_uri_loads_the_model(
    latest_version, model_directory, model_spec, register_model, storage_directory
):
    run_directory = model_directory.parent
    uris = [
        "models:/named/2",
        "models:/named/latest",
        "models:/named@best",
        register_model(model_directory, None),
        f"runs:/{latest_version.run_id}/detector",
        latest_version.source,
        model_directory,
        run_directory,
        run_directory / "checkpoints/last.safetensors",
    ]
    for uri in uris:
        assert load_detector(uri, storage=storage_directory).spec == model_spec, uri


@pytest.mark.parametrize(
    "uri", ["models:/named/3", "models:/named@other", "models:/named", "models:/m-0", "runs:/0/detector"]
)
def test_load_detector_with_unknown_uri_raises(latest_version, storage_directory, uri):
    with pytest.raises(UserError, match=uri):
        load_detector(uri, storage=storage_directory)


def test_read_model_file_through_server_with_s3_artifacts_loads_the_model(
    model_directory, model_spec, register_model, bucket, tmp_path
):
    flags = ["--backend-store-uri", f"sqlite:///{tmp_path}/mlflow.db", "--artifacts-destination", bucket]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with run_mlflow_server("server", *flags, "--workers", "1", cwd=tmp_path, env=environment) as url:
        version_uri = register_model(model_directory, "remote", mlflow.MlflowClient(url, url))
        for uri in (version_uri, "models:/remote/latest"):
            assert read_model_file(uri, Config(tracking_uri=url)).spec == model_spec
