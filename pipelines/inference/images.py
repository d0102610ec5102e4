"""Prediction on image files. The same code runs in the driver and in each Ray Data worker."""

import itertools
import os
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipelines.config.inference import PredictConfig
from pipelines.inference import tables
from pipelines.inference.drawing import DrawingPaths
from pipelines.inference.tables import PredictionChunk
from pipelines.storage import filesystem
from yolo_core.detector import Detector
from yolo_core.images import ImageError, Letterbox, decode, encode_image
from yolo_core.iterators import prefetch_in_thread
from yolo_core.structures import Detections
from yolo_core.visualization.boxes import draw_boxes

_BATCHES_PER_CHUNK = 4  # images are grouped by padded size within a chunk
_MAX_READ_THREADS = 16


class _LoadedImage(NamedTuple):
    path: str
    padded_image: np.ndarray
    letterbox: Letterbox
    encoded_image: bytes
    """Empty without `--draw`. Drawing decodes it again, because it is far smaller than the pixels."""


class _UnreadableImage(NamedTuple):
    path: str
    error: str


class ImagePredictor:
    """With `drawing_paths`, it also writes each image with its boxes."""

    def __init__(self, detector: Detector, config: PredictConfig, drawing_paths: DrawingPaths | None) -> None:
        self._detector = detector
        self._config = config
        self._drawing_paths = drawing_paths

    def predict_chunks(self, image_paths: Sequence[str]) -> Generator[PredictionChunk]:
        """Yield results in the order of `image_paths`. The next chunk is read and decoded during inference."""
        path_chunks = itertools.batched(image_paths, _BATCHES_PER_CHUNK * self._config.batch_size)
        is_remote = filesystem.is_remote(image_paths[0])
        thread_count = _MAX_READ_THREADS if is_remote else min(os.cpu_count() or 1, _MAX_READ_THREADS)
        with ThreadPoolExecutor(thread_count) as pool:
            future_chunks = ([pool.submit(self._load_image, path) for path in paths] for paths in path_chunks)
            for futures in prefetch_in_thread(future_chunks):
                yield self._predict_chunk([future.result() for future in futures], pool)

    def _load_image(self, path: str) -> _LoadedImage | _UnreadableImage:
        try:
            encoded_image = filesystem.read_bytes(path)
            padded_image, letterbox = self._detector.paint(encoded_image)
        except (ImageError, OSError) as error:
            return _UnreadableImage(path, str(error))
        return _LoadedImage(path, padded_image, letterbox, encoded_image if self._drawing_paths else b"")

    def _predict_chunk(
        self, images: list[_LoadedImage | _UnreadableImage], pool: ThreadPoolExecutor
    ) -> PredictionChunk:
        loaded_images = [image for image in images if isinstance(image, _LoadedImage)]
        letterboxed_images = [(image.padded_image, image.letterbox) for image in loaded_images]
        start_time = time.perf_counter()
        detections = self._detector.detect_painted(letterboxed_images, self._config.min_score, self._config.batch_size)
        model_seconds = time.perf_counter() - start_time
        if self._drawing_paths:
            output_paths = [self._drawing_paths.get_output_path(image.path) for image in loaded_images]
            list(pool.map(self._write_drawing, loaded_images, detections, output_paths))  # waits, and raises any error

        inputs = _build_inputs_table(images, detections)
        classes = self._detector.spec.classes
        detections_table = tables.build_detections_table(inputs, detections, classes, tables.DETECTIONS_SCHEMA)
        return PredictionChunk(inputs, detections_table, model_seconds)

    def _write_drawing(self, image: _LoadedImage, detections: Detections, output_path: str) -> None:
        spec = self._detector.spec
        pixels = decode(image.encoded_image, sixteen_bit_rule=spec.sixteen_bit_rule)
        filesystem.write_bytes(output_path, encode_image(draw_boxes(pixels, detections, spec.classes)))


def _build_inputs_table(images: list[_LoadedImage | _UnreadableImage], detections: list[Detections]) -> pa.Table:
    """`detections` has one item for each `_LoadedImage`."""
    remaining_detections = iter(detections)
    rows = []
    for image in images:
        if isinstance(image, _LoadedImage):
            rows.append(tables.build_input_row(image.path, image.letterbox, next(remaining_detections)))
        else:
            rows.append({"image": image.path, "error": image.error})
    return pa.Table.from_pylist(rows, tables.INPUTS_SCHEMA)
