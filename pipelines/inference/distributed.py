"""Prediction on image files with Ray Data, with one detector in each worker."""

import math
from collections.abc import Generator, Iterator, Sequence

import pyarrow as pa
import ray
import ray.data
import torch

from pipelines.config.inference import PredictConfig
from pipelines.inference import tables
from pipelines.inference.drawing import DrawingPaths
from pipelines.inference.images import ImagePredictor
from pipelines.inference.model_loading import build_detector
from pipelines.inference.tables import PredictionChunk
from pipelines.runtime import cluster, console, resources
from pipelines.runtime.environment import is_embedded
from pipelines.runtime.memory import GLIBC_MALLOC_ENV
from yolo_core.errors import RunError, UserError
from yolo_core.images import configure_image_libraries
from yolo_core.model_file import ModelFile

_MAX_IMAGES_PER_TASK = 1024
_MIN_TASKS_PER_WORKER = 4


def predict_with_ray(
    model_file: ModelFile, config: PredictConfig, image_paths: Sequence[str], drawing_paths: DrawingPaths | None
) -> Generator[PredictionChunk]:
    """Yield what `ImagePredictor.predict_chunks` does: each image once and in order, even if a worker is lost."""
    with cluster.connect(reserved_cpus=config.workers or 1):
        cluster.disable_ray_data_output()
        placement = resources.select_nodes(current_node_only=not config.uses_shared_storage)
        if placement.excludes_nodes:
            console.print_status("Predicting on this node only. To use all nodes, put the images and --out on S3.")
        use_gpu = resources.should_use_gpu(config.device, resources.sum_resources(placement.nodes))
        worker_count = _select_worker_count(config, placement.nodes, use_gpu=use_gpu)
        console.print_status(f"predicting with {worker_count} × {'GPU' if use_gpu else 'CPU'} on Ray Data")

        workers_per_node = math.ceil(worker_count / len(placement.nodes))
        dataset = _build_path_dataset(image_paths, worker_count).map_batches(
            _PredictionWorker,
            batch_size=None,
            batch_format="pyarrow",
            fn_constructor_args=(ray.put(model_file.to_bytes()), config, drawing_paths, workers_per_node),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=worker_count, max_size=worker_count),
            num_cpus=1,
            num_gpus=int(use_gpu),
            label_selector=placement.label_selector,
            runtime_env={"env_vars": {} if use_gpu else GLIBC_MALLOC_ENV},
        )
        dataset.context.execution_options.preserve_order = True
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                yield from _unpack_chunks(block)
        except ray.exceptions.RayError as error:
            raise RunError(f"a prediction worker failed: {getattr(error, 'cause', error)}") from None


def _select_worker_count(config: PredictConfig, nodes: list[resources.Node], *, use_gpu: bool) -> int:
    """Return `config.workers`, which defaults to one per GPU, or to one per node without GPUs."""
    total_resources = resources.sum_resources(nodes)
    default_count = int(total_resources["GPU"]) if use_gpu else sum("CPU" in node.resources for node in nodes)
    worker_count = config.workers or max(1, default_count)
    resources_per_worker = {"CPU": 1.0, "GPU": 1.0} if use_gpu else {"CPU": 1.0}
    if worker_count > resources.count_fitting_bundles(resources_per_worker, total_resources):
        device_name = "GPU" if use_gpu else "CPU"
        shortage = f"{worker_count} {device_name} workers do not fit in {resources.format_resources(total_resources)}"
        if is_embedded() or not config.uses_shared_storage:  # a new node would not help
            raise UserError(f"{shortage}; change --workers or --device, or put the images on S3 for other nodes")
        console.print_status(f"{shortage}; more will start as the cluster scales up")
    return worker_count


def _build_path_dataset(image_paths: Sequence[str], worker_count: int) -> ray.data.Dataset:
    """Return a dataset with a `path` column and one block per task."""
    images_per_task = min(_MAX_IMAGES_PER_TASK, math.ceil(len(image_paths) / (worker_count * _MIN_TASKS_PER_WORKER)))
    task_count = math.ceil(len(image_paths) / images_per_task)
    return ray.data.from_items([{"path": path} for path in image_paths], override_num_blocks=task_count)


class _PredictionWorker:
    def __init__(
        self,
        model_ref: "ray.ObjectRef[bytes]",
        config: PredictConfig,
        drawing_paths: DrawingPaths | None,
        workers_per_node: int,
    ) -> None:
        configure_image_libraries()
        torch.set_num_threads(resources.get_threads_per_worker(workers_per_node))  # Ray's default is one
        model_file = ModelFile.from_bytes(ray.get(model_ref), config.model)
        detector_settings = config.model_copy(update={"device": "gpu" if ray.get_gpu_ids() else "cpu"})
        self._predictor = ImagePredictor(build_detector(model_file, detector_settings), config, drawing_paths)

    def __call__(self, block: pa.Table) -> pa.Table:
        chunks = self._predictor.predict_chunks(block["path"].to_pylist())
        return pa.concat_tables([_pack_chunk(chunk) for chunk in chunks])


def _pack_chunk(chunk: PredictionChunk) -> pa.Table:
    """Return `chunk` as one row, because a dataset has one schema and a chunk has two tables."""
    return pa.table(
        {
            "inputs": _nest_table(chunk.inputs),
            "detections": _nest_table(chunk.detections),
            "model_seconds": [chunk.model_seconds],
        }
    )


def _nest_table(table: pa.Table) -> pa.ListArray:
    """Return an array with one element: the rows of `table`, as a list of structs."""
    rows = pa.StructArray.from_arrays([column.combine_chunks() for column in table.columns], fields=table.schema)
    return pa.ListArray.from_arrays([0, len(rows)], rows)


def _unpack_chunks(block: pa.Table) -> Iterator[PredictionChunk]:
    for inputs, detections, seconds in zip(block["inputs"], block["detections"], block["model_seconds"], strict=True):
        yield PredictionChunk(
            inputs=pa.Table.from_arrays(inputs.values.flatten(), schema=tables.INPUTS_SCHEMA),
            detections=pa.Table.from_arrays(detections.values.flatten(), schema=tables.DETECTIONS_SCHEMA),
            model_seconds=seconds.as_py(),
        )
