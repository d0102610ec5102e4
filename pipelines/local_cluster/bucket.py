"""The local cluster's bucket. moto keeps objects in memory, so they are saved to disk between starts."""

import contextlib
from pathlib import Path

import boto3

from pipelines.storage import filesystem

_BUCKET_NAME = "yolo-ray"
STORAGE_URI = f"s3://{_BUCKET_NAME}"


def restore_bucket(directory: Path) -> None:
    """Create the bucket, and upload every file under `directory` to it."""
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket=_BUCKET_NAME)
    for path in directory.rglob("*"):
        if path.is_file():
            client.upload_file(str(path), _BUCKET_NAME, path.relative_to(directory).as_posix())


def save_bucket(directory: Path) -> None:
    """Download every object to `directory`. Writes are atomic and nothing is deleted, so a failure loses no data."""
    client = boto3.Session().client("s3")
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=_BUCKET_NAME):
        for item in page.get("Contents", []):
            key = item["Key"]
            path = (directory / key).resolve()
            if key.endswith("/") or not path.is_relative_to(directory.resolve()):
                continue
            with contextlib.suppress(client.exceptions.NoSuchKey):  # a running job moved it after the listing
                response = client.get_object(Bucket=_BUCKET_NAME, Key=key)
                filesystem.write_bytes(str(path), response["Body"].read())
