"""Helpers for the tests of dataset preparation."""

from pipelines.config.data import PrepareConfig
from tests.support.datasets import CAT_BOX, make_jpeg, make_voc_xml, write_files


def make_voc_files(directory, count, start=0, boxes=(CAT_BOX,), object_tags="", **image_options):
    """Images with the same number have the same bytes."""
    files = {}
    for number in range(start, start + count):
        files[f"{directory}/{number}.jpg"] = make_jpeg(serial=number, **image_options)
        files[f"{directory}/{number}.xml"] = make_voc_xml(*boxes, object_tags=object_tags)
    return files


def write_source(parent_directory, files, directory="set", **settings):
    """Write `files`, and return the config that prepares them."""
    data = write_files(parent_directory / directory, files)
    return PrepareConfig(data=data, storage=parent_directory / "runs", **settings)


def get_issue_codes(result):
    return sorted(issue.code for issue in result.findings)
