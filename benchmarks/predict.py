"""Time `yolo-ray predict` on the CPU: on images against the peer, and on a video against bare decoding and encoding.

python -m benchmarks.predict SCRATCH_DIRECTORY [--peer PEER_PYTHON] [--model MODEL] [--images DIRECTORY] [--video FILE]
"""

import argparse
import functools
import itertools
import time
from pathlib import Path

import av
import numpy as np

from benchmarks.measuring import (
    PEAK_MEMORY,
    THROUGHPUT,
    Measurements,
    Ratio,
    compare_cases,
    hide_gpus,
    measure_resources,
    run_cli,
    run_peer_prediction,
)
from pipelines.inference.video_io import ENCODER_OPTIONS
from yolo_core.architectures import ARCHITECTURES
from yolo_core.datasets.synthetic import CLASSES, generate_sample
from yolo_core.images import encode_image, resize_image
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network
from yolo_core.spec import ModelSpec

_GENERATED_IMAGE_COUNT = 320
_MAX_CODEC_FRAMES = 1000
_REPEAT_COUNT = 10
_RATIOS = [
    Ratio("folder", "peer-1", THROUGHPUT),
    Ratio("folder", "peer-16", THROUGHPUT),
    Ratio("video", "codecs", THROUGHPUT),
    Ratio("folder-x10", "folder", PEAK_MEMORY),
    Ratio("video-x10", "video", PEAK_MEMORY),
]


def measure_prediction(model_path: Path, source_path: Path, output_directory: Path) -> Measurements:
    """Run the command line. Its throughput excludes start-up, but includes the first batch."""
    with measure_resources() as resources:
        result, _ = run_cli("predict", model_path, source_path, "--out", output_directory, "--overwrite")
    return {THROUGHPUT: result["images_per_second"], "in the model": result["model_images_per_second"]} | resources


def measure_codecs(video_path: Path, scratch_directory: Path) -> Measurements:
    """Time decoding and encoding separately, without color conversion. The throughput is that of the slower."""
    with av.open(video_path) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        start_time = time.perf_counter()
        frames = list(itertools.islice(container.decode(video=0), _MAX_CODEC_FRAMES))
        decode_rate = len(frames) / (time.perf_counter() - start_time)
    start_time = time.perf_counter()
    write_video(scratch_directory / "bare.mp4", frames)
    encode_rate = len(frames) / (time.perf_counter() - start_time)
    return {THROUGHPUT: min(decode_rate, encode_rate), "decoding": decode_rate, "encoding": encode_rate}


def write_video(video_path: Path, frames: list[av.VideoFrame]) -> Path:
    with av.open(video_path, "w") as container:
        stream = container.add_stream("libx264", 25, ENCODER_OPTIONS)
        codec = stream.codec_context
        codec.width, codec.height, codec.thread_type = frames[0].width, frames[0].height, "AUTO"
        for frame_index, frame in enumerate(frames):
            frame.pts, frame.time_base, frame.pict_type = frame_index, 1 / codec.framerate, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return video_path


def generate_images(scratch_directory: Path) -> Path:
    """Write a directory of 640×480 images."""
    image_directory = scratch_directory / f"scenes-{_GENERATED_IMAGE_COUNT}"
    image_directory.mkdir(exist_ok=True)
    for seed in range(_GENERATED_IMAGE_COUNT):
        image, _ = generate_sample(seed, 640)
        (image_directory / f"{seed}.jpg").write_bytes(encode_image(resize_image(image, 640, 480)))
    return image_directory


def generate_video(scratch_directory: Path) -> Path:
    """Write a 768×432 video that pans across one image."""
    image, _ = generate_sample(0, 640)
    image = resize_image(image, 768, 432)
    shifted_images = (np.roll(image, 4 * frame_index, axis=1) for frame_index in range(_GENERATED_IMAGE_COUNT))
    frames = [av.VideoFrame.from_ndarray(shifted).reformat(format="yuv420p") for shifted in shifted_images]
    return write_video(scratch_directory / f"scenes-{_GENERATED_IMAGE_COUNT}.mp4", frames)


def repeat_images(image_directory: Path, scratch_directory: Path) -> Path:
    """Create a directory with `_REPEAT_COUNT` symbolic links to each image."""
    output_directory = scratch_directory / f"repeated-{time.time_ns()}"
    output_directory.mkdir()
    for copy_index, image_path in itertools.product(range(_REPEAT_COUNT), image_directory.iterdir()):
        (output_directory / f"{copy_index}-{image_path.name}").symlink_to(image_path)
    return output_directory


def repeat_video(video_path: Path, scratch_directory: Path) -> Path:
    with av.open(video_path) as container:
        frames = list(container.decode(video=0))
    return write_video(scratch_directory / f"repeated-{time.time_ns()}.mp4", frames * _REPEAT_COUNT)


def write_untrained_model(scratch_directory: Path, arch: str = "yolov3-tiny") -> Path:
    spec = ModelSpec(arch=arch, classes=CLASSES, image_size=416, anchors=ARCHITECTURES[arch].default_anchors)
    model_path = scratch_directory / f"{arch}.safetensors"
    model_path.write_bytes(ModelFile(spec, build_network(spec).state_dict()).to_bytes())
    return model_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch_directory", type=Path)
    parser.add_argument("--peer", help="the Python interpreter of an environment that has ultralytics")
    parser.add_argument("--model", type=Path, help="default: an untrained yolov3-tiny")
    parser.add_argument("--images", type=Path, help="a directory; default: generated images")
    parser.add_argument("--video", type=Path, help="default: a generated video")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="any of: folder peer-1 peer-16 video codecs folder-x10 video-x10")
    arguments = parser.parse_args()

    hide_gpus()
    scratch_directory = arguments.scratch_directory.absolute()
    scratch_directory.mkdir(parents=True, exist_ok=True)
    model_path = arguments.model or write_untrained_model(scratch_directory)
    image_directory = (arguments.images or generate_images(scratch_directory)).absolute()
    video_path = arguments.video or generate_video(scratch_directory)

    measure_source = functools.partial(measure_prediction, model_path, output_directory=scratch_directory / "out")
    get_repeated_images = functools.cache(lambda: repeat_images(image_directory, scratch_directory))
    get_repeated_video = functools.cache(lambda: repeat_video(video_path, scratch_directory))
    cases = {"folder": lambda: measure_source(image_directory)}
    if arguments.peer:
        spec = ModelFile.from_path(model_path).spec
        cases["peer-1"] = lambda: run_peer_prediction(arguments.peer, spec, image_directory, batch_size=1)
        cases["peer-16"] = lambda: run_peer_prediction(arguments.peer, spec, image_directory, batch_size=16)
    cases |= {
        "video": lambda: measure_source(video_path),
        "codecs": lambda: measure_codecs(video_path, scratch_directory),
        "folder-x10": lambda: measure_source(get_repeated_images()),
        "video-x10": lambda: measure_source(get_repeated_video()),
    }
    compare_cases(cases, arguments.only, arguments.rounds, _RATIOS)


if __name__ == "__main__":
    main()
