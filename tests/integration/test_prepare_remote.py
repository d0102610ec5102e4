"""Dataset preparation on Ray Data, and with S3 as the source and the storage."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest

from pipelines.config.data import PrepareConfig
from pipelines.data.preparation import packing
from pipelines.data.preparation.cache import prepare_dataset, validate_sources
from pipelines.prepare import prepare
from pipelines.runtime.ray_compat import create_dashboard_home
from pipelines.storage import filesystem
from tests.support.datasets import CAT_BOX, encode_content, make_coco_document, make_jpeg, make_voc_xml, write_files
from yolo_core.errors import RunError, UserError

FILES = {f"photos/{number} é+.jpg": make_jpeg(serial=number) for number in range(24)}
FILES |= {f"xml/{number} é+.xml": make_voc_xml(CAT_BOX) for number in range(24)}
FILES["photos/3 é+.jpg"] = b"broken"


def upload_files(bucket, files):
    client, bucket_name = boto3.client("s3"), bucket.removeprefix("s3://")

    def upload_file(key):
        client.put_object(Bucket=bucket_name, Key=key, Body=encode_content(files[key]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upload_file, files))


def list_etags(bucket, prefix):
    listing = boto3.client("s3").list_objects_v2(Bucket=bucket.removeprefix("s3://"), Prefix=prefix)
    return {item["Key"]: item["ETag"] for item in listing["Contents"]}


def test_prepare_on_ray_or_s3_gives_same_dataset_as_local_threads(ray_cluster, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MAX_IMAGES_PER_PACK", 8)
    directory = write_files(tmp_path / "set", FILES)
    expected = prepare(PrepareConfig(data=directory, storage=tmp_path / "threads"))
    upload_files(bucket, {f"set/{name}": content for name, content in FILES.items()})
    initial_etags = list_etags(bucket, "set/")

    monkeypatch.setattr(packing, "MAX_LOCAL_PACKS", 0)
    monkeypatch.setattr(packing, "_pack_locally", None)
    for data, storage_root in ((directory, tmp_path / "ray"), (f"{bucket}/set", f"{bucket}/runs")):
        config = PrepareConfig(data=data, storage=storage_root)
        result = prepare(config)
        assert (result.fingerprint, result.splits) == (expected.fingerprint, expected.splits)
        assert f"{data}/photos/3 é+.jpg" in [issue.file for issue in result.findings]
        val = prepare_dataset(config.with_changes(data=result.dataset)).load_split("val")
        assert val.read_image(0) == FILES[val.image_names[0]]
        assert filesystem.read_bytes(result.report).startswith(b"<!doctype html>")
    assert list_etags(bucket, "set/") == initial_etags
    assert not [key for key in list_etags(bucket, "runs/") if "partial" in key]


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_prepare_archive_on_s3_and_ray_gives_same_dataset(ray_cluster, bucket, tmp_path, monkeypatch, archive_format):
    monkeypatch.setattr(packing, "MAX_IMAGES_PER_PACK", 16)
    directory = write_files(tmp_path / "set", FILES)
    expected = prepare(PrepareConfig(data=directory, storage=tmp_path / "runs"))
    archive_path = shutil.make_archive(tmp_path / "export", archive_format, directory)
    archive_uri = f"{bucket}/{Path(archive_path).name}"
    filesystem.upload_file(archive_path, archive_uri)

    monkeypatch.setattr(packing, "MAX_LOCAL_PACKS", 0 if archive_format == "zip" else 4)
    result = prepare(PrepareConfig(data=archive_uri, storage=f"{bucket}/runs"))
    assert result.fingerprint == expected.fingerprint
    assert f"{archive_uri}/photos/3 é+.jpg" in [issue.file for issue in result.findings]
    assert not [key for key in list_etags(bucket, "runs/") if "partial" in key]


def test_prepare_worker_os_error_raises_run_error_with_cause(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MAX_LOCAL_PACKS", 0)
    write_files(tmp_path / "runs", {"prepared": "a file, where a directory is needed"})
    with pytest.raises(RunError, match=r"dataset preparation failed: .*Not a directory"):
        prepare(PrepareConfig(data=write_files(tmp_path / "set", FILES), storage=tmp_path / "runs"))


def test_s3_listing_paginates_and_detects_changed_file(bucket, tmp_path):
    files = {f"extra/{number}.txt": "" for number in range(1005)} | {"photos/a.jpg": make_jpeg(), "photos/.b.jpg": ""}
    upload_files(bucket, files | {"val.json": make_coco_document({"a.jpg": [CAT_BOX]})})
    config = PrepareConfig(data=f"{bucket}/val.json", storage=tmp_path)

    def prepare_boxes():
        return prepare_dataset(config, split_name="val").load_split("val").get_ground_truth(0).boxes.tolist()

    assert prepare_boxes() == [[40, 15, 60, 35]]
    upload_files(bucket, {"val.json": make_coco_document({"a.jpg": [("cat", 40, 15, 61, 35)]})})
    assert prepare_boxes() == [[40, 15, 61, 35]]


def test_validate_sources_wrong_bucket_or_prefix_error_names_uri(bucket):
    for data in (f"{bucket}/nothing", f"{bucket}-not/set"):
        with pytest.raises(UserError, match=data):
            validate_sources(PrepareConfig(data=data))


TWO_NODE_SCRIPT = """
import os, sys
from pipelines.runtime.ray_compat import get_loopback_environment

os.environ.update(get_loopback_environment("test-token"))
from ray.cluster_utils import Cluster
from pipelines.config.data import PrepareConfig
from pipelines.data.preparation import packing
from pipelines.prepare import prepare

head_node_args = {"num_cpus": int(sys.argv[1]), "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head_node_args)
try:
    cluster.add_node(num_cpus=2)
    os.environ["RAY_ADDRESS"] = cluster.address
    packing.MAX_IMAGES_PER_PACK = 4
    print(sum(split.images for split in prepare(PrepareConfig(data="set")).splits.values()))
finally:
    cluster.shutdown()
"""


@pytest.mark.cluster
@pytest.mark.parametrize("driver_cpus", [0, 1])
def test_prepare_local_source_on_two_nodes_uses_only_driver_node(tmp_path, driver_cpus):
    write_files(tmp_path / "set", FILES)
    environment = os.environ | create_dashboard_home(tmp_path)
    command = [sys.executable, "-c", TWO_NODE_SCRIPT, str(driver_cpus)]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert process.stdout.split()[-1:] == ["23"], process.stderr
    assert "on this node only" in process.stderr
