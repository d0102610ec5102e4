import time
from pathlib import Path

import pytest

from pipelines.storage import filesystem
from yolo_core.errors import UserError


@pytest.fixture
def no_sleep(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def make_failing_function(errors):
    """Return a retried function that removes and raises the first of `errors` until none is left."""

    @filesystem.retry_transient_errors
    def read_object():
        if errors:
            raise errors.pop(0)
        return "content"

    return read_object


def test_retry_transient_errors_during_an_outage_returns_the_result(no_sleep):
    errors = [OSError("AWS Error NETWORK_CONNECTION"), OSError("AWS Error UNKNOWN (HTTP status 502)")]
    assert make_failing_function(errors)() == "content"


def test_retry_transient_errors_with_denied_access_raises_immediately(no_sleep):
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        make_failing_function([OSError("AWS Error ACCESS_DENIED")])()


def test_atomic_write_path_after_an_exception_keeps_the_previous_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("previous")
    with pytest.raises(KeyError), filesystem.atomic_write_path(str(path)) as temporary_path:
        Path(temporary_path).write_text("partial")
        raise KeyError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def test_write_bytes_with_a_failing_fsync_keeps_the_previous_file(tmp_path, monkeypatch):
    uri = f"{tmp_path}/file"
    filesystem.write_bytes(uri, b"previous")
    monkeypatch.setattr("os.fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        filesystem.write_bytes(uri, b"new")
    assert filesystem.read_bytes(uri) == b"previous"


def test_remove_path_removes_files_and_directories_and_ignores_missing_paths(storage_root):
    for name in ("file", "directory/nested/file", "kept"):
        filesystem.write_bytes(f"{storage_root}/{name}", b"x")
    for name in ("file", "directory", "missing"):
        filesystem.remove_path(f"{storage_root}/{name}")
        assert not filesystem.path_exists(f"{storage_root}/{name}")
    assert filesystem.list_files(storage_root) == ["kept"]


def test_is_input_file_with_a_missing_path_names_the_flag(tmp_path):
    with pytest.raises(UserError, match=r"--data: .*missing does not exist"):
        filesystem.is_input_file(f"{tmp_path}/missing", "--data")


def test_read_input_lines_strips_the_byte_order_mark_and_rejects_other_encodings(tmp_path):
    path = tmp_path / "names"
    path.write_text("café \r\ndog\n\n", encoding="utf-8-sig")
    assert filesystem.read_input_lines(str(path)) == ["café", "dog"]
    path.write_text("café", encoding="latin-1")
    with pytest.raises(UserError, match="is not UTF-8 text"):
        filesystem.read_input_lines(str(path))
