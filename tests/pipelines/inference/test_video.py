from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest

from pipelines.inference.video_io import open_video
from pipelines.storage import filesystem
from tests.support.inference import run_predict
from yolo_core.datasets.synthetic import generate_sample
from yolo_core.errors import UserError
from yolo_core.images import resize_image

FRAME_RATE = 30


def write_video(path, timestamps, size=(120, 90), rotation=0, hflip=False, vflip=False, **container_options):
    """Write one synthetic frame for each of `timestamps`, which are in units of 1 / `FRAME_RATE` seconds."""
    with av.open(path, "w", options=container_options) as container:
        stream = container.add_stream("libx264", FRAME_RATE)
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = "yuv444p"
        stream.set_display_rotation(rotation, hflip=hflip, vflip=vflip)
        for timestamp in timestamps:
            frame = av.VideoFrame.from_ndarray(resize_image(generate_sample(timestamp, 120)[0], *size), "rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path):
    """Return the time in seconds of each frame, and the image of each frame as it is stored."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def count_frames(path):
    return len(read_video(path)[0])


def test_predict_on_real_video_keeps_frames_and_frame_rate(model_directory, public_data_directory, tmp_path):
    result = run_predict(model_directory, public_data_directory / "video/car-detection.mp4", tmp_path)

    with av.open(result.drawn) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 768, 432)
        assert (sum(1 for _ in container.decode(stream)), stream.average_rate) == (377, 12.5)
    assert (result.images, result.failed) == (377, 0)
    assert result.model_images_per_second > result.images_per_second > 0
    assert pd.read_parquet(result.inputs).frame.tolist() == list(range(377))


@pytest.mark.parametrize(("rotation", "expected_shape"), [(0, (90, 122, 3)), (90, (122, 90, 3))])
def test_predict_on_variable_rate_video_keeps_times_and_applies_rotation(
    model_directory, fp32_detector, tmp_path, rotation, expected_shape
):
    timestamps = [0, 1, 2, 5, 6, 12, 13]
    source_path = write_video(tmp_path / "in.mp4", timestamps, (121, 90), rotation)

    result = run_predict(model_directory, source_path, tmp_path / "out", batch_size=3)

    rows = pd.read_parquet(result.detections)
    times, drawn_images = read_video(result.drawn)
    assert times == pytest.approx([timestamp / FRAME_RATE for timestamp in timestamps])
    assert len(rows) > 5
    _, stored_images = read_video(source_path)
    for frame_index, (stored_image, drawn_image) in enumerate(zip(stored_images, drawn_images, strict=True)):
        oriented_image = np.ascontiguousarray(np.rot90(stored_image, rotation // 90))
        actual, expected_boxes = rows[rows.frame == frame_index], fp32_detector.find(oriented_image)
        assert actual.x1.tolist() == pytest.approx([box.x1 for box in expected_boxes], abs=0.01)
        assert actual.seconds.tolist() == pytest.approx([times[frame_index]] * len(expected_boxes))

        assert drawn_image.shape == expected_shape
        height, width = oriented_image.shape[:2]
        difference = drawn_image[:height, :width] - oriented_image.astype(int)
        assert np.abs(np.median(difference, (0, 1))).max() <= 3  # no color shift
        drawn_pixel_count = (np.abs(difference) > 100).any(2).sum()
        assert drawn_pixel_count >= 100 or not expected_boxes


def test_predict_on_s3_video_writes_every_frame(model_directory, tmp_path, bucket):
    filesystem.write_bytes(f"{bucket}/in.mkv", write_video(tmp_path / "in.mkv", range(5)).read_bytes())
    result = run_predict(model_directory, f"{bucket}/in.mkv", f"{bucket}/out")
    (tmp_path / "drawn.mp4").write_bytes(filesystem.read_bytes(result.drawn))
    assert result.images == count_frames(tmp_path / "drawn.mp4") == 5


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_read_frames_applies_rotation_then_mirroring(tmp_path, rotation, hflip, vflip):
    path = write_video(tmp_path / "in.mp4", [0], rotation=rotation, hflip=hflip, vflip=vflip)
    (stored_image,) = read_video(path)[1]
    expected = np.rot90(stored_image, rotation // 90)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    with open_video(str(path)) as reader:
        (frame,) = reader.read_frames()
    assert np.array_equal(frame.to_oriented_image(), expected)


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [("cut-a.mkv", (55, 45)), ("cut-a.webm", (60, 40)), ("mirror.mp4", (40, 0)), ("cam.MTS", (100, 0))],
)
def test_predict_on_edge_case_video_counts_frames(
    model_directory, public_data_directory, tmp_path, name, expected_counts
):
    result = run_predict(model_directory, public_data_directory / "video/edge-cases" / name, tmp_path)
    assert (result.images, result.failed) == expected_counts


@pytest.mark.parametrize("name", ["in.mkv", "in.flv", "in.mts"])
@pytest.mark.parametrize("timestamps", [[0, 1, 2, 20, 50], [300, 301, 302]])
def test_read_frames_of_complete_video_with_irregular_times_reports_no_error(tmp_path, name, timestamps):
    with open_video(str(write_video(tmp_path / name, timestamps))) as reader:
        assert (len(list(reader.read_frames())), reader.frame_errors) == (len(timestamps), [])


def test_read_frames_of_video_with_longer_audio_reports_no_error(tmp_path):
    with av.open(tmp_path / "in.mkv", "w") as container:
        video_stream = container.add_stream("libx264", FRAME_RATE)
        audio_stream = container.add_stream("aac", 8000, layout="mono")
        audio_frame = av.AudioFrame.from_ndarray(np.zeros((1, 16_000), np.float32), "fltp", "mono")
        audio_frame.sample_rate, audio_frame.pts = 8000, 0
        container.mux(video_stream.encode(av.VideoFrame(64, 64)) + video_stream.encode())
        container.mux(audio_stream.encode(audio_frame) + audio_stream.encode())
    with open_video(f"{tmp_path}/in.mkv") as reader:
        assert (len(list(reader.read_frames())), reader.frame_errors) == (1, [])


@pytest.mark.parametrize(("name", "options"), [("in.mp4", {"movflags": "faststart"}), ("in.mkv", {})])
def test_predict_on_truncated_video_counts_missing_frames_as_failed(model_directory, tmp_path, name, options):
    source_path = write_video(tmp_path / name, range(30), **options)
    source_path.write_bytes(source_path.read_bytes()[: source_path.stat().st_size // 2])
    result = run_predict(model_directory, source_path, tmp_path / "out")
    assert 5 < result.images < 25
    assert result.images + result.failed == 30
    assert result.images == count_frames(result.drawn)


def test_predict_on_invalid_video_raises_and_writes_nothing(model_directory, tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    with pytest.raises(UserError, match="not a complete, readable video"):
        run_predict(model_directory, tmp_path / "text.mp4", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_predict_on_video_that_output_would_replace_raises(model_directory, tmp_path):
    source_path = write_video(tmp_path / "drawn.mp4", range(2))
    with pytest.raises(UserError, match="which is an input"):
        run_predict(model_directory, source_path, tmp_path, overwrite=True)


def test_predict_on_video_with_other_source_raises(model_directory, tmp_path):
    source_paths = [write_video(tmp_path / name, range(2)) for name in ("a.mp4", "b.mp4")]
    with pytest.raises(UserError, match="as the only source"):
        run_predict(model_directory, source_paths, tmp_path / "out")
