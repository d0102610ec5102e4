import pytest


@pytest.fixture(params=["disk", "s3"])
def storage_root(request, tmp_path):
    """The URI of an empty directory, on each file system."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")
