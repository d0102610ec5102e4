"""Time `yolo-ray prepare` on generated VOC datasets, and compare it with a bare decode loop on the same cores.

python -m benchmarks.prepare SCRATCH_DIRECTORY [--images 10000 100000]
"""

import argparse
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np

from benchmarks.measuring import THROUGHPUT, WALL_TIME, Measurements, measure_resources, print_table, run_cli
from yolo_core.datasets.synthetic import write_voc_dataset
from yolo_core.images import configure_image_libraries, decode, encode_image

_DISTINCT_IMAGE_COUNT = 100
_IMAGE_SIZE = 640
_MAX_DECODED_FILES = 10_000
_JPEG_COMMENT_HEADER = b"\xff\xfe\x00\x0a"  # the COM marker, and the segment length for a payload of 8 bytes


def generate_dataset(dataset_directory: Path, image_count: int) -> None:
    """Write copies of a few noisy images. A JPEG comment makes the bytes of each file unique."""
    write_voc_dataset(dataset_directory, train_count=_DISTINCT_IMAGE_COUNT, val_count=0, image_size=_IMAGE_SIZE)
    shutil.rmtree(dataset_directory / "ImageSets")
    rng = np.random.default_rng(0)
    samples = []
    for image_path in sorted(dataset_directory.glob("JPEGImages/*")):
        image = decode(image_path.read_bytes())
        noisy_image = (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)
        annotation = (dataset_directory / f"Annotations/{image_path.stem}.xml").read_bytes()
        samples.append((encode_image(noisy_image, quality=85), annotation))
    for index in range(image_count):
        jpeg, annotation = samples[index % _DISTINCT_IMAGE_COUNT]
        comment = _JPEG_COMMENT_HEADER + index.to_bytes(8)
        (dataset_directory / f"JPEGImages/{index:06}.jpg").write_bytes(jpeg[:2] + comment + jpeg[2:])
        (dataset_directory / f"Annotations/{index:06}.xml").write_bytes(annotation)


def decode_file(image_path: Path) -> None:
    decode(image_path.read_bytes())


def measure_decode_rate(dataset_directory: Path) -> float:
    """Return the images per second of a single-threaded decoding process on each core."""
    image_paths = sorted(dataset_directory.glob("JPEGImages/*"))[:_MAX_DECODED_FILES]
    with ProcessPoolExecutor(joblib.cpu_count(), initializer=configure_image_libraries) as pool:
        list(pool.map(decode_file, image_paths, chunksize=100))  # starts the processes, which is not timed
        start_time = time.perf_counter()
        list(pool.map(decode_file, image_paths, chunksize=100))
        return len(image_paths) / (time.perf_counter() - start_time)


def measure_preparation(dataset_directory: Path, storage_directory: Path, image_count: int) -> Measurements:
    decode_rate = measure_decode_rate(dataset_directory)
    with measure_resources() as first_run:
        run_cli("prepare", dataset_directory, "--storage", storage_directory)
    with measure_resources() as cached_run:
        run_cli("prepare", dataset_directory, "--storage", storage_directory)
    shutil.rmtree(storage_directory)
    prepare_rate = image_count / first_run[WALL_TIME]
    return first_run | {
        THROUGHPUT: prepare_rate,
        "bare decodes/s": decode_rate,
        "ratio": prepare_rate / decode_rate,
        "unchanged, s": cached_run[WALL_TIME],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch_directory", type=Path, help="keeps the generated images between runs")
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()

    for image_count in arguments.images:
        dataset_directory = arguments.scratch_directory / f"voc-{image_count}"
        storage_directory = arguments.scratch_directory / f"storage-{image_count}"
        if not dataset_directory.exists():
            generate_dataset(dataset_directory, image_count)
        measurements = measure_preparation(dataset_directory, storage_directory, image_count)
        print_table([{f"{image_count:,} images": measurements}])


if __name__ == "__main__":
    main()
