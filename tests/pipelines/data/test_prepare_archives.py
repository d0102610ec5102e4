import io
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipelines.config.data import PrepareConfig
from pipelines.data.preparation import archives, source_reader, sources
from pipelines.data.preparation.cache import validate_sources
from pipelines.prepare import prepare
from tests.support.datasets import CAT_BOX, CAT_YOLO_ROW, encode_content, make_coco_document, make_jpeg, write_files
from tests.support.preparation import get_issue_codes, make_voc_files, write_source
from yolo_core.errors import UserError

VOC_FILES = make_voc_files("train", 3) | make_voc_files("val", 2, start=3)
YOLO_FILES = {f"images/train/é{number}.jpg": make_jpeg() for number in range(4)}
YOLO_FILES |= {f"labels/train/é{number}.txt": CAT_YOLO_ROW if number else "" for number in range(4)}
YOLO_FILES["data.yaml"] = "train: images/train\nnames: [cat]"
COCO_FILES = {"a.jpg": make_jpeg(), "b.jpg": make_jpeg()}
COCO_FILES["labels.json"] = make_coco_document({"a.jpg": [CAT_BOX], "b.jpg": [CAT_BOX]})


def write_archive(path, files, links=None):
    """Write `files` under their literal names, and symbolic `links` from name to target."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zip_file:
            for name, content in files.items():
                zip_file.writestr(name, encode_content(content))
            for name, target in (links or {}).items():
                info = zipfile.ZipInfo(name)
                info.external_attr = stat.S_IFLNK << 16
                zip_file.writestr(info, target)
    else:
        compression = {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])
        with tarfile.open(path, f"w:{compression}") as tar_file:
            for name, content in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(encode_content(content))
                tar_file.addfile(info, io.BytesIO(encode_content(content)))
            for name, target in (links or {}).items():
                info = tarfile.TarInfo(name)
                info.type, info.linkname = tarfile.SYMTYPE, target
                tar_file.addfile(info)
    return PrepareConfig(data=path, storage=path.parent / "runs")


@pytest.mark.parametrize(
    ("files", "archive_name", "prefix"),
    [
        (VOC_FILES, "set.zip", ""),
        (VOC_FILES, "set.tar", "./"),
        (YOLO_FILES, "set.zip", "downloads\\test\u00a0run\\"),
        (YOLO_FILES, "set.tar.xz", "export/"),
        (COCO_FILES, "set.tgz", "my-test-set/"),
        (COCO_FILES, "set.tar.bz2", ""),
    ],
)
def test_archive_gives_the_same_dataset_as_its_directory(tmp_path, monkeypatch, files, archive_name, prefix):
    monkeypatch.setattr(source_reader, "STAGING_FILE_BYTES", 1000)
    expected = prepare(write_source(tmp_path, files))
    archived_files = {prefix + name: content for name, content in files.items()} | {"__MACOSX/._a.jpg": "", "a.pdf": ""}
    config = write_archive(tmp_path / archive_name, archived_files)
    validate_sources(config)
    result = prepare(config)
    assert (result.fingerprint, get_issue_codes(result)) == (expected.fingerprint, get_issue_codes(expected))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["runs", "set", archive_name]
    assert not list(tmp_path.glob("runs/**/.partial-*"))


def test_archive_is_read_again_only_after_it_changes(tmp_path, monkeypatch):
    config = write_archive(tmp_path / "set.zip", VOC_FILES)
    first = prepare(config)
    with monkeypatch.context() as patch:
        patch.setattr(sources, "open_archive", None)
        assert prepare(config) == first
    write_archive(tmp_path / "set.zip", VOC_FILES | {"train/new.jpg": make_jpeg()})
    (issue,) = prepare(config).findings
    assert (issue.code, issue.file) == ("missing-label", f"{tmp_path}/set.zip/train/new.jpg")


def test_archives_of_single_splits_and_of_images_are_combined(tmp_path):
    write_archive(tmp_path / "a.zip", make_voc_files("train", 3))
    config = write_archive(tmp_path / "b.zip", make_voc_files("val", 2, start=3))
    result = prepare(config.with_changes(data=[tmp_path / "a.zip", tmp_path / "b.zip"]))
    assert result.fingerprint == prepare(write_source(tmp_path, VOC_FILES)).fingerprint

    write_archive(tmp_path / "images.tar", {f"photos/{name}": COCO_FILES[name] for name in ("a.jpg", "b.jpg")})
    config = write_archive(tmp_path / "labels.zip", {"annotations/labels.json": COCO_FILES["labels.json"]})
    result = prepare(config.with_changes(images=tmp_path / "images.tar"))
    assert result.fingerprint == prepare(write_source(tmp_path, COCO_FILES, "coco")).fingerprint


def test_archive_with_empty_val_directory_gets_a_holdout(tmp_path):
    files = YOLO_FILES | {"data.yaml": "train: images/train\nval: images/val\nnames: [cat]"}
    directory = write_files(tmp_path / "set", files)
    (directory / "images/val").mkdir()
    archive_path = shutil.make_archive(directory, "zip", directory)
    result = prepare(PrepareConfig(data=archive_path, storage=tmp_path / "runs"))
    assert "no-validation-split" in get_issue_codes(result)


@pytest.mark.parametrize("archive_name", ["set.zip", "set.tar"])
def test_links_within_an_archive_are_followed(tmp_path, archive_name):
    files = {name.replace("val/", ".store/"): content for name, content in VOC_FILES.items() if name != "train/1.xml"}
    links = {"train/1.xml": "../val/3.xml", "val": ".store", "train/cycle": "..", "broken": "missing"}
    result = prepare(write_archive(tmp_path / archive_name, files, links))
    assert (result.fingerprint, result.findings) == (prepare(write_source(tmp_path, VOC_FILES)).fingerprint, [])


@pytest.mark.parametrize("archive_name", ["set.zip", "set.tar"])
@pytest.mark.parametrize("path", ["../a.jpg", "b/../../a.jpg", "..\\a.jpg", "{directory}/a.jpg", "C:\\a.jpg"])
def test_archive_with_path_outside_it_is_refused(tmp_path, archive_name, path):
    path = path.format(directory=tmp_path)
    with pytest.raises(UserError, match=r"a\.jpg', a path outside the archive"):
        prepare(write_archive(tmp_path / archive_name, VOC_FILES | {path: make_jpeg()}))
    assert not list(tmp_path.rglob("*.jpg"))


@pytest.mark.parametrize("archive_name", ["set.zip", "set.tar"])
@pytest.mark.parametrize("target", ["../../a.jpg", "{directory}/a.jpg"])
def test_archive_with_link_outside_it_is_refused(tmp_path, archive_name, target):
    links = {"train/9.jpg": target.format(directory=tmp_path)}
    with pytest.raises(UserError, match=r"'train/9\.jpg', a link outside the archive"):
        prepare(write_archive(tmp_path / archive_name, VOC_FILES, links))


@pytest.mark.parametrize("archive_name", ["set.zip", "set.tgz"])
def test_archive_that_expands_too_far_is_refused(tmp_path, monkeypatch, archive_name):
    monkeypatch.setattr(archives, "MIN_SIZE_LIMIT_BYTES", 2**20)
    with pytest.raises(UserError, match=f"{archive_name} expands to over 1 MiB"):
        prepare(write_archive(tmp_path / archive_name, VOC_FILES | {"zeros.txt": bytes(2**21)}))


def test_archive_larger_than_the_free_space_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(UserError, match=r"--storage: .*set\.zip expands to"):
        prepare(write_archive(tmp_path / "set.zip", VOC_FILES))


@pytest.mark.parametrize(
    ("archive_name", "size"), [("set.zip", 0), ("set.zip", 900), ("set.tgz", 400), ("set.tar", 900), ("set.tar", 1536)]
)
def test_truncated_archive_is_refused_by_name(tmp_path, archive_name, size):
    config = write_archive(tmp_path / archive_name, VOC_FILES)
    archive_path = Path(config.data[0])
    archive_path.write_bytes(archive_path.read_bytes()[:size])
    with pytest.raises(UserError, match=f"cannot read the archive .*{archive_name}"):
        prepare(config)
