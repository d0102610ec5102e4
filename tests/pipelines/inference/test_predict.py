import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.inference import tables
from pipelines.inference.sources import list_source_files
from pipelines.storage import filesystem
from tests.support.inference import run_predict
from tests.support.servers import run_cli, run_cli_json
from yolo_core.datasets.synthetic import generate_sample
from yolo_core.errors import UserError
from yolo_core.images import decode, encode_image

CORNER_COLUMNS = ["x1", "y1", "x2", "y2"]
NUMERIC_COLUMNS = ["score", *CORNER_COLUMNS]


def write_images(parent_directory):
    """Write six images with objects, a blank image, two unreadable images, ignored files and a symlink loop."""
    files = {}
    for index in range(5):
        name = f"deep/{index}.jpg" if index % 2 else f"{index}.jpg"
        files[name] = encode_image(generate_sample(1000 + index, 100 + 20 * index)[0])
    files["0.png"] = encode_image(generate_sample(7, 120)[0], "PNG")
    files["blank [1].png"] = encode_image(np.zeros((90, 120, 3), np.uint8), "PNG")
    files |= {"truncated.jpg": files["0.jpg"][:900], "text.JPG": b"text", "notes.txt": b"", ".hidden/a.jpg": b""}
    directory = parent_directory / "images"
    for name, data in files.items():
        filesystem.write_bytes(f"{directory}/{name}", data)
    (directory / "deep/loop").symlink_to(".")
    return directory


def read_table(uri):
    file_system, path = filesystem.resolve_uri(uri)
    return pd.read_parquet(path, filesystem=file_system)


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path)


@pytest.fixture(scope="module")
def cli_result(model_directory, tmp_path_factory):
    """The JSON result of `yolo-ray predict --draw` on the files of `write_images`."""
    directory = tmp_path_factory.mktemp("predict")
    flags = "--out", directory / "out", "--draw", "--precision", "fp32"
    return run_cli_json("predict", model_directory, write_images(directory), *flags, cwd=directory)


def test_predict_with_unreadable_images_reports_each_input(cli_result):
    assert (cli_result["images"], cli_result["failed"]) == (7, 2)
    assert (cli_result["skipped"], [Path(path).name for path in cli_result["skipped_files"]]) == (1, ["notes.txt"])
    assert [Path(failure["image"]).name for failure in cli_result["failures"]] == ["text.JPG", "truncated.jpg"]
    inputs = read_table(cli_result["inputs"])
    assert len(inputs) == 9
    blank_row = inputs[inputs.image.str.endswith("blank [1].png")].iloc[0]
    assert blank_row[["width", "height", "boxes"]].tolist() == [120, 90, 0]


def test_predict_in_batches_matches_single_image_detection(cli_result, fp32_detector):
    inputs, rows = read_table(cli_result["inputs"]), read_table(cli_result["detections"])
    assert list(rows.columns) == ["image", "label", *NUMERIC_COLUMNS]
    assert len(rows) == cli_result["boxes"] == inputs.boxes.sum() > 5
    for path in inputs[inputs.error.isna()].image:
        actual, expected_boxes = rows[rows.image == path], fp32_detector.find(path)
        assert actual.label.tolist() == [box.label for box in expected_boxes]
        expected_values = np.reshape([box[1:] for box in expected_boxes], (-1, 5))
        assert actual[NUMERIC_COLUMNS].to_numpy() == pytest.approx(expected_values, abs=0.01)


def test_predict_with_draw_keeps_relative_paths(cli_result):
    drawn_directory = Path(cli_result["drawn"])
    actual = sorted(str(path.relative_to(drawn_directory)) for path in drawn_directory.rglob("*.jpg"))
    assert actual == ["0.jpg", "0.png.jpg", "2.jpg", "4.jpg", "blank [1].png.jpg", "deep/1.jpg", "deep/3.jpg"]


def test_predict_with_draw_outlines_the_detected_box(model_directory, image_directory, tmp_path):
    result = run_predict(model_directory, image_directory / "4.jpg", tmp_path / "out", draw=True)

    x1, y1, x2, y2 = read_table(result.detections).loc[0, CORNER_COLUMNS].astype(float).round().astype(int)
    original_image = decode((image_directory / "4.jpg").read_bytes())
    drawn_image = decode((tmp_path / "out/drawn/4.jpg").read_bytes())
    difference = np.abs(drawn_image.astype(int) - original_image).max(2)
    assert difference[y1:y2, x1].mean() > 30
    assert difference[(y1 + y2) // 2, (x1 + x2) // 2] < 30


def test_predict_with_min_score_overrides_model_threshold(model_directory, model_spec, image_directory, tmp_path):
    default_result, low_result, high_result = (
        run_predict(model_directory, image_directory, tmp_path / str(min_score), min_score=min_score)
        for min_score in (None, 0.01, 1)
    )
    assert default_result.min_score == model_spec.score_threshold <= read_table(default_result.detections).score.min()
    assert low_result.boxes > default_result.boxes
    assert (high_result.images, len(read_table(high_result.detections))) == (7, 0)


@pytest.mark.parametrize(
    ("sources", "expected_names"),
    [
        (["*.jpg"], ["0.jpg", "2.jpg", "4.jpg", "truncated.jpg"]),
        (["**/[13].jpg"], ["deep/1.jpg", "deep/3.jpg"]),
        (["blank [1].png"], ["blank [1].png"]),
        (["deep/3.jpg", "deep"], ["deep/3.jpg", "deep/1.jpg"]),
    ],
)
def test_list_source_files_expands_sources_in_order_without_duplicates(image_directory, sources, expected_names):
    actual = list_source_files([f"{image_directory}/{source}" for source in sources], "/out", "/runs")
    assert actual.paths == [f"{image_directory}/{name}" for name in expected_names]


@pytest.mark.parametrize("pattern", ["shots [2024]/*.jpg", "*/a [1]*", "shots [2024]*/**", "shots [2024]/[ab]*"])
def test_list_source_files_with_brackets_in_names_matches_them(tmp_path, pattern):
    path = f"{tmp_path}/[x]/shots [2024]/a [1].jpg"
    filesystem.write_bytes(path, b"")
    assert list_source_files([f"{tmp_path}/[x]/{pattern}"], "/out", "/runs").paths == [path]


def test_predict_with_other_file_types_reports_each_by_name(model_directory, tmp_path):
    image = generate_sample(0, 64)[0]
    files = {"a.avif": encode_image(image, "AVIF"), "b.jfif": encode_image(image), "c.HEIC": b"\0\0\0\x18ftypheic"}
    for name, data in (files | {"a.txt": b"", "clip.MTS": b""}).items():
        filesystem.write_bytes(f"{tmp_path}/in/{name}", data)

    result = run_predict(model_directory, tmp_path / "in", tmp_path / "out")

    assert (result.images, result.failed, result.skipped) == (2, 1, 2)
    assert "c.HEIC: HEIC images are not supported" in result.format_summary()
    assert result.format_summary().endswith(f"{tmp_path}/in/clip.MTS\n  {tmp_path}/in/a.txt")


def test_predict_with_draw_gives_colliding_and_long_names_separate_files(model_directory, tmp_path):
    names = ["x.png", "x.png.jpg", "é" * 124 + "_1.png", "é" * 124 + "_2.png", "a" * 250 + ".jpg"]
    for index, name in enumerate(names):
        filesystem.write_bytes(f"{tmp_path}/in/{name}", encode_image(np.zeros((32, 32 + index, 3), np.uint8)))

    result = run_predict(model_directory, tmp_path / "in", tmp_path / "out", draw=True)

    widths = {path.name: decode(path.read_bytes()).shape[1] for path in Path(result.drawn).glob("*.jpg")}
    assert sorted(widths.values()) == [32, 33, 34, 35, 36]
    assert (widths["x.png.jpg"], widths[names[-1]]) == (33, 36)


def test_predict_with_overwrite_and_failure_keeps_previous_result(model_directory, image_directory, tmp_path):
    def read_output_files():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    run_predict(model_directory, image_directory, tmp_path / "out", draw=True)
    expected_files = read_output_files()
    (tmp_path / "corrupt.mp4").write_text("text")
    for source in (tmp_path / "corrupt.mp4", image_directory / "text.JPG"):
        with pytest.raises(UserError, match="read"):
            run_predict(model_directory, source, tmp_path / "out", draw=True, overwrite=True)
        assert read_output_files() == expected_files


def test_predict_with_draw_on_s3_ignores_previous_drawings(model_directory, image_directory, bucket):
    filesystem.upload_file(f"{image_directory}/0.jpg", f"{bucket}/images/0.jpg")
    for name in ("first", "second", "second"):
        result = run_predict(model_directory, f"{bucket}/images", f"{bucket}/images/{name}", draw=True, overwrite=True)
        assert read_table(result.inputs).image.tolist() == [f"{bucket}/images/0.jpg"]
        assert filesystem.is_file(f"{result.drawn}/0.jpg")


@pytest.mark.parametrize(("table_count", "expected_row_group_count"), [(1, 1), (100, 1), (201, 3)])
def test_parquet_writer_with_many_tables_keeps_every_row(tmp_path, table_count, expected_row_group_count):
    path = f"{tmp_path}/rows.parquet"
    with tables.open_parquet_writer(path, pa.schema({"index": pa.int64()})) as append_rows:
        for index in range(table_count):
            append_rows(pa.table({"index": [index]}))
    assert read_table(path)["index"].tolist() == list(range(table_count))
    assert pq.read_metadata(path).num_row_groups == expected_row_group_count


def test_predict_with_ray_on_s3_matches_local_run(model_directory, image_directory, tmp_path, bucket, ray_cluster):
    for path in image_directory.rglob("*.*[gG]"):
        filesystem.upload_file(str(path), f"{bucket}/{path.relative_to(tmp_path)}")
    filesystem.upload_file(f"{model_directory}/model.safetensors", f"{bucket}/model.safetensors")
    baseline = run_predict(model_directory, image_directory, tmp_path / "out")

    result = run_predict(f"{bucket}/model.safetensors", f"{bucket}/images", f"{bucket}/out", workers=2, draw=True)

    assert (result.images, result.failed) == (7, 2)
    for actual_uri, expected_uri in [(result.detections, baseline.detections), (result.inputs, baseline.inputs)]:
        actual, expected = read_table(actual_uri), read_table(expected_uri)
        actual["image"] = actual.image.str.replace(bucket, str(tmp_path))
        pd.testing.assert_frame_equal(actual, expected, check_exact=False, atol=0.01)
    assert filesystem.is_file(f"{bucket}/out/drawn/deep/1.jpg")


def test_predict_on_s3_with_overwrite_removes_previous_outputs(model_directory, image_directory, bucket):
    for name in ("0.jpg", "deep/1.jpg", "deep/3.jpg"):
        filesystem.upload_file(f"{image_directory}/{name}", f"{bucket}/images/{name}")
    run_predict(model_directory, f"{bucket}/images", f"{bucket}/out", draw=True)

    result = run_predict(model_directory, f"{bucket}/images/*/?.jpg", f"{bucket}/out", overwrite=True)

    assert result.images == 2
    assert filesystem.list_files(f"{bucket}/out") == ["detections.parquet", "inputs.parquet"]
    assert not filesystem.path_exists(f"{bucket}/out/drawn")


def test_predict_with_too_many_workers_raises(model_directory, image_directory, tmp_path, ray_cluster):
    with pytest.raises(UserError, match=r"999 CPU workers do not fit.*--workers"):
        run_predict(model_directory, image_directory, tmp_path / "out", workers=999, device="cpu")


def test_predict_with_output_inside_source_replaces_only_its_own_files(model_directory, image_directory):
    output_directory = image_directory / "out"
    run_predict(model_directory, image_directory, output_directory, draw=True)
    (output_directory / "user.txt").write_text("kept")
    with pytest.raises(UserError, match="--overwrite"):
        run_predict(model_directory, image_directory, output_directory)
    with pytest.raises(UserError, match="which is an input"):
        run_predict(model_directory, output_directory / "drawn/0.jpg", output_directory, overwrite=True)

    result = run_predict(model_directory, image_directory, output_directory, overwrite=True)

    assert result.images == 7
    actual_names = sorted(path.name for path in output_directory.iterdir())
    assert actual_names == ["detections.parquet", "inputs.parquet", "user.txt"]


def test_predict_with_overwrite_keeps_user_directory(model_directory, image_directory, tmp_path):
    shutil.copytree(image_directory, tmp_path / "out/drawn", symlinks=True)
    with pytest.raises(UserError, match="did not create"):
        run_predict(model_directory, image_directory, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/drawn/0.jpg").exists()


@pytest.mark.parametrize(
    ("setting", "path", "expected_message"),
    [
        ("source", "images/absent", "does not exist"),
        ("source", "images/*.webp", "no images in"),
        ("source", "images/text.JPG", "no image could be read"),
        ("model", "images", "no model at"),
        ("model", "images/0.jpg", "not a yolo-ray model"),
        ("out", "images/0.jpg", "is a file"),
        ("out", "images/0.jpg/out", "cannot write"),
    ],
)
def test_predict_with_invalid_path_raises_and_writes_no_table(
    model_directory, image_directory, tmp_path, setting, path, expected_message
):
    valid_paths = {"model": model_directory, "source": image_directory, "out": tmp_path / "out"}
    with pytest.raises(UserError, match=expected_message):
        run_predict(**valid_paths | {setting: tmp_path / path})
    assert not list(tmp_path.rglob("*.parquet"))


def test_predict_cli_with_invalid_flag_exits_with_2(model_directory, image_directory):
    process = run_cli("predict", model_directory, image_directory, "--out", "out", "--min-score", "25", cwd=Path.cwd())
    assert (process.returncode, process.stderr) == (2, "error: --min-score: Input should be less than or equal to 1\n")


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [None, 1])
def test_predict_on_gpu_matches_cpu(model_directory, image_directory, tmp_path, workers):
    source = image_directory / "4.jpg"
    cpu_result = run_predict(model_directory, source, tmp_path / "cpu", device="cpu")
    gpu_result = run_predict(model_directory, source, tmp_path / "gpu", "auto", device="gpu", workers=workers)
    expected = read_table(cpu_result.detections).sort_values("x1").iloc[0]
    actual = read_table(gpu_result.detections).sort_values("x1").iloc[0]
    assert actual[NUMERIC_COLUMNS].tolist() == pytest.approx(expected[NUMERIC_COLUMNS].tolist(), abs=2)
