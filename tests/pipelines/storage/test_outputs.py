import pytest
from pyarrow import fs

from pipelines.storage import filesystem, outputs
from yolo_core.errors import UserError

NAMES = ["drawn", "video.mp4", "table.csv"]
OLD_RESULT = {"table.csv": b"old", "video.mp4": b"old", "drawn/.yolo-ray": b"", "drawn/deep/a.jpg": b"old"}
NEW_RESULT = {"table.csv": b"new", "drawn/.yolo-ray": b"", "drawn/b.jpg": b"new"}
USER_FILES = {"photos/b.jpg": b"user"}


def write_files(directory, data_by_name):
    for name, data in data_by_name.items():
        filesystem.write_bytes(f"{directory}/{name}", data)


def read_files(directory):
    file_system, root = filesystem.resolve_uri(directory)
    entries = file_system.get_file_info(fs.FileSelector(root, recursive=True))
    names = [entry.path.removeprefix(f"{root}/") for entry in entries if entry.is_file]
    return {name: filesystem.read_bytes(f"{directory}/{name}") for name in names}


def write_new_result(directory, error=None):
    with outputs.stage_outputs(directory, NAMES, [], overwrite=True) as staging_directory:
        write_files(staging_directory, NEW_RESULT)
        if error:
            raise error


@pytest.mark.parametrize("old_files", [{}, OLD_RESULT])
def test_stage_outputs_replaces_result_only_on_success(storage_root, old_files):
    write_files(storage_root, old_files | USER_FILES)
    with pytest.raises(KeyboardInterrupt):
        write_new_result(storage_root, KeyboardInterrupt)
    assert read_files(storage_root) == old_files | USER_FILES

    write_new_result(storage_root)
    assert read_files(storage_root) == NEW_RESULT | USER_FILES


def test_stage_outputs_with_failed_move_restores_old_result(storage_root, monkeypatch):
    write_files(storage_root, OLD_RESULT)
    move_file = filesystem.move_file

    def move_all_but_new_table(source, destination):
        if source.endswith("table.csv") and filesystem.read_bytes(source) == b"new":
            raise OSError("quota exceeded")
        move_file(source, destination)

    monkeypatch.setattr(filesystem, "move_file", move_all_but_new_table)
    with pytest.raises(OSError, match="quota"):
        write_new_result(storage_root)
    assert read_files(storage_root) == OLD_RESULT


@pytest.mark.parametrize(
    ("name", "overwrite", "message"),
    [
        ("table.csv", False, "already exists; choose another --out, or add --overwrite"),
        ("drawn", True, "which is an input"),
        ("photos", True, "that yolo-ray did not create"),
    ],
)
def test_stage_outputs_with_a_protected_path_raises_and_keeps_it(tmp_path, name, overwrite, message):
    write_files(tmp_path, OLD_RESULT | USER_FILES)
    inputs = [f"{tmp_path}/drawn/deep/a.jpg"]
    with (
        pytest.raises(UserError, match=message),
        outputs.stage_outputs(str(tmp_path), [name], inputs, overwrite=overwrite),
    ):
        pass
    assert read_files(str(tmp_path)) == OLD_RESULT | USER_FILES
