import pytest

from pipelines.storage import filesystem, listing


def list_images(directory):
    entries = listing.walk_files(str(directory), (".jpg",), storage_root=f"{directory}/runs")
    return {entry.path.removeprefix(f"{directory}/"): entry for entry in entries}


def test_walk_files_skips_other_suffixes_and_hidden_files(storage_root):
    for name in ("a.jpg", "nested/b.JPG", "c.txt", ".d.jpg", "__MACOSX/e.jpg", "runs/f.jpg", "runs/mlflow/g.jpg"):
        filesystem.write_bytes(f"{storage_root}/{name}", b"123")
    sizes = {name: entry.size for name, entry in list_images(storage_root).items()}
    assert sizes == {"a.jpg": 3, "nested/b.JPG": 3, "runs/f.jpg": 3}


def test_walk_files_skips_generated_directories(storage_root):
    drawn_names = ["out/drawn/.yolo-ray", "out/drawn/b.jpg", "out/drawn/(1)/c.jpg"]
    for name in (".yolo-ray", "out/a.jpg", *drawn_names, "venv/lib/d.jpg", "venv/pyvenv.cfg"):
        filesystem.write_bytes(f"{storage_root}/{name}", b"")
    assert list(list_images(storage_root)) == ["out/a.jpg"]
    assert sorted(list_images(f"{storage_root}/out/drawn")) == ["(1)/c.jpg", "b.jpg"]


@pytest.mark.parametrize("is_from_first_release", [False, True])
def test_walk_files_skips_only_own_files_in_an_earlier_storage_root(storage_root, is_from_first_release):
    directory = f"{storage_root}/images"
    user_names = ["a.jpg", "eval/b.jpg", "train/c.jpg", "train/cats/d.jpg"]
    own_names = ["train/run/run.json", "train/run/model/e.jpg", "eval/yolov3-20270101-120000-ab12/f.jpg"]
    if is_from_first_release:
        own_names += [".yolo-ray", "audits/0123456789abcdef/g.jpg"]
    else:
        filesystem.check_writable(directory)
    for name in user_names + own_names:
        filesystem.write_bytes(f"{directory}/{name}", b"")
    assert sorted(list_images(storage_root)) == [f"images/{name}" for name in user_names]


def test_walk_files_stops_at_max_files(storage_root):
    for name in ("a.jpg", "b.jpg", "c.jpg"):
        filesystem.write_bytes(f"{storage_root}/{name}", b"")
    assert len(listing.walk_files(storage_root, (".jpg",), "/runs", max_files=2)) == 2


def test_walk_files_on_disk_skips_link_cycles(tmp_path):
    filesystem.write_bytes(f"{tmp_path}/images/a.jpg", b"")
    (tmp_path / "images/cycle").symlink_to(tmp_path / "images")
    assert list(list_images(tmp_path)) == ["images/a.jpg"]


def test_walk_files_on_s3_after_a_rewrite_of_equal_size_changes_the_token(bucket):
    tokens = set()
    for content in (b"old", b"new"):
        filesystem.write_bytes(f"{bucket}/a.jpg", content)
        tokens.add(list_images(bucket)["a.jpg"].change_token)
    assert len(tokens) == 2
