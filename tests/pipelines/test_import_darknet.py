import pytest

from pipelines.config.training import ImportConfig
from pipelines.import_darknet import import_darknet
from tests.support.model_files import make_untrained_model
from yolo_core.darknet.cfg_writer import export_darknet
from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile


def test_import_darknet_with_overwrite_replaces_model_only_on_success(tmp_path):
    files, _ = export_darknet(make_untrained_model("yolov3-tiny", classes=["old"]))
    paths = {suffix.lstrip("."): tmp_path / f"net{suffix}" for suffix in files}
    for path in paths.values():
        path.write_bytes(files[path.suffix])
    settings = paths | {"out": tmp_path / "model", "storage": tmp_path}
    import_darknet(ImportConfig(**settings))

    with pytest.raises(UserError, match="--overwrite"):
        import_darknet(ImportConfig(**settings))
    paths["names"].write_text("too\nmany")
    with pytest.raises(UserError, match="names file has 2"):
        import_darknet(ImportConfig(**settings, overwrite=True))
    assert ModelFile.from_path(tmp_path / "model").spec.classes == ["old"]

    paths["names"].write_text("new")
    import_darknet(ImportConfig(**settings, overwrite=True))
    assert ModelFile.from_path(tmp_path / "model").spec.classes == ["new"]
