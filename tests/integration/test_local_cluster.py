"""The parts of the local cluster. test_submit.py tests the whole of it, with the jobs that it runs."""

import json
import subprocess

import boto3
import psutil
import pytest
from pydantic import ValidationError

from pipelines.local_cluster import STORAGE_URI, bucket, processes
from pipelines.local_cluster.processes import ProcessId
from pipelines.local_cluster.state import read_state
from pipelines.storage import filesystem
from yolo_core.errors import UserError

VERSION_1_STATE = {"variables": {}, "scratch": "/tmp/scratch", "started": {"s3": [[12, 34.5]]}, "ready": True}


def test_terminate_process_tree_with_a_reused_pid_leaves_the_process_running():
    with subprocess.Popen(["sleep", "60"]) as process:
        process_id = ProcessId.from_process(psutil.Process(process.pid))
        processes.terminate_process_tree([process_id._replace(start_time=process_id.start_time - 60)])
        assert process.poll() is None
        processes.terminate_process_tree([process_id])
        assert process.poll() is not None


def test_terminate_process_tree_kills_an_orphan_that_ignores_sigterm(monkeypatch):
    monkeypatch.setattr(processes, "_EXIT_TIMEOUT_SECONDS", 1)
    script = """sh -c 'trap "" TERM; echo $$; exec sleep 60' & wait"""
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as parent:
        child_id = ProcessId.from_process(psutil.Process(int(parent.stdout.readline())))
        processes.terminate_process_tree([ProcessId.from_process(psutil.Process(parent.pid))])
    assert child_id.find_process() is None


def test_save_bucket_writes_only_inside_its_directory_and_never_deletes(s3_server, tmp_path):
    client, directory = boto3.Session().client("s3"), tmp_path / "bucket"
    bucket_name = STORAGE_URI.removeprefix("s3://")
    bucket.restore_bucket(directory)
    for key in ("train/a run/last", "train/", "../outside"):
        client.put_object(Bucket=bucket_name, Key=key, Body=b"old")
    bucket.save_bucket(directory)
    filesystem.write_bytes(f"{STORAGE_URI}/train/a run/last", b"new")
    bucket.save_bucket(directory)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [directory / "train/a run/last"]

    client.delete_object(Bucket=bucket_name, Key="train/a run/last")
    bucket.save_bucket(directory)
    bucket.restore_bucket(directory)
    assert filesystem.read_bytes(f"{STORAGE_URI}/train/a run/last") == b"new"


def test_read_state_without_a_format_version_reads_version_1(tmp_path):
    (path := tmp_path / "state.json").write_text(json.dumps(VERSION_1_STATE))
    assert read_state(path).started == {"s3": [ProcessId(pid=12, start_time=34.5)]}


@pytest.mark.parametrize(
    ("fields", "error_type", "message"),
    [
        ({"format_version": 2, "new_key": 1}, UserError, "written by a newer yolo-ray"),
        ({"new_key": 1}, ValidationError, "new_key"),
    ],
)
def test_read_state_with_an_unknown_format_raises(tmp_path, fields, error_type, message):
    (path := tmp_path / "state.json").write_text(json.dumps(VERSION_1_STATE | fields))
    with pytest.raises(error_type, match=message):
        read_state(path)
