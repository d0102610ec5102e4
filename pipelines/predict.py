"""`predict`: detect boxes in images or a video, and record the result or the error of every input."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import BaseModel

from pipelines.config.inference import PredictConfig
from pipelines.config.result import CommandResult
from pipelines.inference import tables
from pipelines.inference.drawing import DrawingPaths
from pipelines.inference.images import ImagePredictor
from pipelines.inference.model_loading import build_detector, read_model_file
from pipelines.inference.sources import SourceFiles, is_video, list_source_files
from pipelines.inference.tables import PredictionChunk
from pipelines.runtime import console
from pipelines.runtime.command import run_as_command
from pipelines.runtime.environment import is_embedded
from pipelines.runtime.memory import format_out_of_memory_message
from pipelines.storage import outputs
from yolo_core.detector import require_detector
from yolo_core.errors import RunError, UserError
from yolo_core.model_file import ModelFile

_MAX_LOCAL_IMAGES = 1000  # this process finishes that many before Ray's workers have started
_MAX_RETURNED_FAILURES = 100
_MAX_PRINTED_PATHS = 5


class InputFailure(BaseModel):
    image: str
    error: str


class PredictResult(CommandResult):
    unit: str
    """`image`, or `frame` for a video."""
    images: int
    """The number of images or frames that were predicted. `images + failed` is the number of inputs."""
    failed: int
    failures: list[InputFailure]
    """The first failures. The `inputs` table lists all of them."""
    skipped: int
    """The number of files in the source directories and globs that are not images."""
    skipped_files: list[str]
    boxes: int
    min_score: float
    images_per_second: float
    """From the first read to the last write, excluding model loading."""
    model_images_per_second: float
    """In the detector of one worker: from padded images to boxes."""
    detections: str
    inputs: str
    drawn: str | None

    def format_summary(self) -> str:
        units = f"{self.unit}s"
        lines = [
            f"{self.boxes:,} boxes with a score of {self.min_score:g} or more in {self.images:,} {units}, at "
            f"{self.images_per_second:.1f} {units}/s ({self.model_images_per_second:.1f} in the model)"
        ]
        output_paths = {"detections": self.detections, "inputs": self.inputs, "drawn": self.drawn}
        lines += [f"  {name:12}{path}" for name, path in output_paths.items() if path]
        if self.failed:
            lines.append(f"{self.failed:,} could not be read; `inputs` lists them all:")
            lines += [f"  {failure.image}: {failure.error}" for failure in self.failures[:_MAX_PRINTED_PATHS]]
        if self.skipped:
            lines.append(f"{self.skipped:,} skipped, because they are not images; --json lists them all:")
            videos_first = sorted(self.skipped_files, key=is_video, reverse=True)
            lines += [f"  {path}" for path in videos_first[:_MAX_PRINTED_PATHS]]
        return "\n".join(lines)


@dataclass(frozen=True)
class _InputKind:
    unit: str
    inputs_schema: pa.Schema
    detections_schema: pa.Schema


_IMAGES = _InputKind("image", tables.INPUTS_SCHEMA, tables.DETECTIONS_SCHEMA)
_VIDEO_FRAMES = _InputKind("frame", tables.VIDEO_INPUTS_SCHEMA, tables.VIDEO_DETECTIONS_SCHEMA)


@dataclass
class _PredictionTotals:
    input_kind: _InputKind
    input_count: int = 0
    failure_count: int = 0
    box_count: int = 0
    model_seconds: float = 0.0
    elapsed_seconds: float = 0.0
    first_failures: list[InputFailure] = field(default_factory=list)

    def add_chunk(self, chunk: PredictionChunk) -> None:
        failed_inputs = chunk.inputs.filter(pc.field("error").is_valid()).select(["image", "error"])
        free_capacity = _MAX_RETURNED_FAILURES - len(self.first_failures)
        self.first_failures += [InputFailure(**row) for row in failed_inputs[:free_capacity].to_pylist()]
        self.input_count += len(chunk.inputs)
        self.failure_count += len(failed_inputs)
        self.box_count += len(chunk.detections)
        self.model_seconds += chunk.model_seconds


@run_as_command
def predict(config: PredictConfig) -> PredictResult:
    source_files = list_source_files(config.source, config.out, config.storage)
    model_file = read_model_file(config.model, config).without_training_state()
    require_detector(model_file.spec)
    if config.min_score is None:
        config = config.model_copy(update={"min_score": model_file.spec.score_threshold})
    input_paths = [config.model, *source_files.paths]
    predict_files = _predict_video if is_video(source_files.paths[0]) else _predict_images
    try:
        with outputs.stage_outputs(
            config.out, tables.OUTPUT_NAMES, input_paths, overwrite=config.overwrite
        ) as staging_directory:
            totals = predict_files(model_file, source_files.paths, config, staging_directory)
    except OSError as error:
        raise RunError(f"prediction stopped: {error}\nFix the cause and run the command again.") from error
    except torch.OutOfMemoryError:
        raise UserError(format_out_of_memory_message("--batch-size")) from None
    return _build_result(totals, source_files, config)


def _predict_images(
    model_file: ModelFile, image_paths: list[str], config: PredictConfig, staging_directory: str
) -> _PredictionTotals:
    drawing_paths = None
    if config.draw:
        drawn_directory = f"{staging_directory}/{tables.DRAWN_DIRECTORY_NAME}"
        outputs.write_output_marker(drawn_directory)
        drawing_paths = DrawingPaths(drawn_directory, image_paths)
    can_distribute = torch.cuda.device_count() > 1 or (config.uses_shared_storage and not is_embedded())
    if config.workers or (can_distribute and len(image_paths) > _MAX_LOCAL_IMAGES):
        from pipelines.inference.distributed import predict_with_ray  # importing Ray takes a second

        chunks = predict_with_ray(model_file, config, image_paths, drawing_paths)
    else:
        chunks = ImagePredictor(build_detector(model_file, config), config, drawing_paths).predict_chunks(image_paths)
    return _write_chunks(chunks, _IMAGES, len(image_paths), staging_directory)


def _predict_video(
    model_file: ModelFile, video_paths: list[str], config: PredictConfig, staging_directory: str
) -> _PredictionTotals:
    # PyAV is an optional dependency.
    from pipelines.inference.video import VideoPredictor
    from pipelines.inference.video_io import open_video

    (video_path,) = video_paths
    output_uri = f"{staging_directory}/{tables.DRAWN_VIDEO_FILE_NAME}"
    with open_video(video_path) as reader:
        chunks = VideoPredictor(build_detector(model_file, config), config, reader, output_uri).predict_chunks()
        return _write_chunks(chunks, _VIDEO_FRAMES, reader.expected_frame_count, staging_directory)


def _write_chunks(
    chunks: Generator[PredictionChunk], input_kind: _InputKind, expected_input_count: int, staging_directory: str
) -> _PredictionTotals:
    """Consume `chunks`, which runs the prediction, and write both tables."""
    detections_uri = f"{staging_directory}/{tables.DETECTIONS_FILE_NAME}"
    inputs_uri = f"{staging_directory}/{tables.INPUTS_FILE_NAME}"
    totals = _PredictionTotals(input_kind)
    start_time = time.perf_counter()
    with (
        contextlib.closing(chunks),
        tables.open_parquet_writer(detections_uri, input_kind.detections_schema) as append_detections,
        tables.open_parquet_writer(inputs_uri, input_kind.inputs_schema) as append_inputs,
        console.track_progress(input_kind.unit, expected_input_count) as update_progress,
    ):
        for chunk in chunks:
            append_detections(chunk.detections)
            append_inputs(chunk.inputs)
            totals.add_chunk(chunk)
            update_progress(totals.input_count, f"{totals.box_count:,} boxes")
    totals.elapsed_seconds = time.perf_counter() - start_time
    if totals.failure_count == totals.input_count:
        first_failure = totals.first_failures[0]
        raise UserError(f"no image could be read. {first_failure.image}: {first_failure.error}")
    return totals


def _build_result(totals: _PredictionTotals, source_files: SourceFiles, config: PredictConfig) -> PredictResult:
    drawn_uri = None
    if totals.input_kind is _VIDEO_FRAMES:
        drawn_uri = f"{config.out}/{tables.DRAWN_VIDEO_FILE_NAME}"
    elif config.draw:
        drawn_uri = f"{config.out}/{tables.DRAWN_DIRECTORY_NAME}"
    predicted_count = totals.input_count - totals.failure_count
    return PredictResult(
        unit=totals.input_kind.unit,
        images=predicted_count,
        failed=totals.failure_count,
        failures=totals.first_failures,
        skipped=len(source_files.skipped_paths),
        skipped_files=source_files.skipped_paths,
        boxes=totals.box_count,
        min_score=config.min_score,
        images_per_second=predicted_count / totals.elapsed_seconds,
        model_images_per_second=predicted_count / totals.model_seconds,
        detections=f"{config.out}/{tables.DETECTIONS_FILE_NAME}",
        inputs=f"{config.out}/{tables.INPUTS_FILE_NAME}",
        drawn=drawn_uri,
    )
