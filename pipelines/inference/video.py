"""Prediction on a video. Decoding, inference and encoding run concurrently, each on its own batch."""

import contextlib
import functools
import itertools
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pyarrow as pa

from pipelines.config.inference import PredictConfig
from pipelines.inference import tables
from pipelines.inference.tables import PredictionChunk
from pipelines.inference.video_io import DecodedFrame, VideoReader, VideoWriter, create_video_container
from yolo_core.detector import Detector
from yolo_core.errors import UserError
from yolo_core.images import Letterbox
from yolo_core.iterators import prefetch_in_thread
from yolo_core.structures import Detections
from yolo_core.visualization.boxes import draw_boxes

if TYPE_CHECKING:
    import av


class _Frame(NamedTuple):
    frame_index: int
    timestamp: int
    image: np.ndarray
    padded_image: np.ndarray
    letterbox: Letterbox


class _PredictedBatch(NamedTuple):
    frames: list[_Frame]
    detections: list[Detections]
    model_seconds: float


class VideoPredictor:
    """Detects boxes in each frame, and writes a copy of the video with the boxes drawn."""

    def __init__(self, detector: Detector, config: PredictConfig, reader: VideoReader, output_uri: str) -> None:
        self._detector = detector
        self._config = config
        self._reader = reader
        self._output_uri = output_uri

    def predict_chunks(self) -> Generator[PredictionChunk]:
        """Yield one chunk per batch as it is encoded, then one with the frames that could not be decoded."""
        with (
            ThreadPoolExecutor() as pool,
            create_video_container(self._output_uri) as container,
            _prefetch_within_block(self._load_batches(pool)) as loaded_batches,
            _prefetch_within_block(map(self._predict_batch, loaded_batches)) as predicted_batches,
        ):
            writer = None
            for batch in predicted_batches:
                if writer is None:  # the oriented size is known only from a decoded frame
                    writer = VideoWriter(container, self._reader, *batch.frames[0].letterbox.original_size)
                render_frame = functools.partial(self._render_frame, writer)
                for video_frame in pool.map(render_frame, batch.frames, batch.detections):
                    writer.write_frame(video_frame)
                yield self._build_chunk(batch)
            if writer is None:
                raise UserError(f"no frame of {self._reader.uri} could be decoded")
            writer.flush_encoder()
        yield self._build_error_chunk()

    def _load_batches(self, pool: ThreadPoolExecutor) -> Iterator[list[_Frame]]:
        futures = (pool.submit(self._load_frame, decoded_frame) for decoded_frame in self._reader.read_frames())
        for batch_futures in itertools.batched(futures, self._config.batch_size):
            yield [future.result() for future in batch_futures]

    def _load_frame(self, decoded_frame: DecodedFrame) -> _Frame:
        image = decoded_frame.to_oriented_image()
        padded_image, letterbox = self._detector.paint(image)
        return _Frame(decoded_frame.frame_index, decoded_frame.timestamp, image, padded_image, letterbox)

    def _predict_batch(self, frames: list[_Frame]) -> _PredictedBatch:
        letterboxed_images = [(frame.padded_image, frame.letterbox) for frame in frames]
        start_time = time.perf_counter()
        detections = self._detector.detect_painted(letterboxed_images, self._config.min_score, len(frames))
        return _PredictedBatch(frames, detections, time.perf_counter() - start_time)

    def _render_frame(self, writer: VideoWriter, frame: _Frame, detections: Detections) -> "av.VideoFrame":
        image = frame.image
        if len(detections.boxes):
            image = draw_boxes(image, detections, self._detector.spec.classes)
        return writer.convert_image(image, frame.timestamp)

    def _build_chunk(self, batch: _PredictedBatch) -> PredictionChunk:
        rows = []
        for frame, detections in zip(batch.frames, batch.detections, strict=True):
            frame_columns = {"frame": frame.frame_index, "seconds": float(frame.timestamp * self._reader.time_base)}
            rows.append(tables.build_input_row(self._reader.uri, frame.letterbox, detections) | frame_columns)
        inputs = pa.Table.from_pylist(rows, tables.VIDEO_INPUTS_SCHEMA)
        detections_table = tables.build_detections_table(
            inputs, batch.detections, self._detector.spec.classes, tables.VIDEO_DETECTIONS_SCHEMA
        )
        return PredictionChunk(inputs, detections_table, batch.model_seconds)

    def _build_error_chunk(self) -> PredictionChunk:
        rows = [{"image": self._reader.uri, "error": error} for error in self._reader.frame_errors]
        inputs = pa.Table.from_pylist(rows, tables.VIDEO_INPUTS_SCHEMA)
        return PredictionChunk(inputs, tables.VIDEO_DETECTIONS_SCHEMA.empty_table(), model_seconds=0)


def _prefetch_within_block[T](items: Iterable[T]) -> "contextlib.closing[Generator[T]]":
    """Join the prefetching thread at the end of the block, so that it never reads from a closed video."""
    return contextlib.closing(cast("Generator[T]", prefetch_in_thread(items)))
