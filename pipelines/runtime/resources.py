"""The nodes, CPUs and GPUs of the connected cluster, and the checks that run before any worker starts."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import joblib
import ray

from pipelines.runtime import console
from pipelines.runtime.environment import is_embedded
from pipelines.storage import filesystem
from yolo_core.errors import UserError

_RESOURCE_NAMES = ("CPU", "GPU")
_NODE_ID_LABEL = "ray.io/node-id"
_FIRST_STATUS_DELAY_SECONDS = 2.0
_STATUS_INTERVAL_SECONDS = 20
_EPSILON = 1e-9


class Node(NamedTuple):
    id: str
    address: str
    resources: dict[str, float]


class Placement(NamedTuple):
    """The nodes that a set of tasks may run on."""

    nodes: list[Node]
    label_selector: dict[str, str]
    """Ray's option that restricts a task to `nodes`. Empty if any node will do, including those that join later."""
    excludes_nodes: bool
    """Whether the cluster has live nodes other than `nodes`."""


def get_live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in ray.nodes() if node["Alive"]
    ]


def get_current_node() -> Node:
    node_id = ray.get_runtime_context().get_node_id()
    return next(node for node in get_live_nodes() if node.id == node_id)


def get_current_node_selector() -> dict[str, str]:
    """Return the `label_selector` that pins a task or actor to the caller's node."""
    return {_NODE_ID_LABEL: ray.get_runtime_context().get_node_id()}


def get_local_task_options() -> dict[str, Any]:
    """Return the options of a task that runs on the caller's node whenever that node accepts tasks."""
    return {
        "num_cpus": 0,  # a pinned task would never start if workers held all of the node's CPUs
        "label_selector": get_current_node_selector(),
        "fallback_strategy": [{"label_selector": {}}],  # a node with a preemption notice accepts no new task
    }


def select_nodes(*, current_node_only: bool) -> Placement:
    """Select all nodes, or only the caller's for tasks that need its disk."""
    live_nodes = get_live_nodes()
    if current_node_only:
        return Placement([get_current_node()], get_current_node_selector(), excludes_nodes=len(live_nodes) > 1)
    return Placement(live_nodes, {}, excludes_nodes=False)


def get_cluster_resources() -> dict[str, float]:
    """Return the total amount of each resource, in use or not. A resource that no node has is absent."""
    return dict(ray.cluster_resources())


def sum_resources(nodes: Iterable[Node]) -> dict[str, float]:
    """Return the total "CPU" and "GPU" of `nodes`."""
    node_resources = [node.resources for node in nodes]
    return {name: sum(resources.get(name, 0) for resources in node_resources) for name in _RESOURCE_NAMES}


def should_use_gpu(device: str, resources: Mapping[str, float]) -> bool:
    """Resolve --device: "auto" selects GPUs if `resources` has any."""
    return device == "gpu" or (device == "auto" and resources.get("GPU", 0) > 0)


def count_fitting_bundles(bundle: Mapping[str, float], resources: Mapping[str, float]) -> int:
    """Return how many times `bundle` fits in `resources`. All amounts in `bundle` must be positive."""
    return min(math.floor(resources.get(name, 0) / amount + _EPSILON) for name, amount in bundle.items())


def get_cpu_count(*, physical: bool = False) -> int:
    """Return the number of cores that this process may use, within its affinity mask and cgroup limit."""
    return int(joblib.cpu_count(only_physical_cores=physical))


def get_threads_per_worker(workers_per_node: int) -> int:
    """Divide this machine's physical cores among its CPU workers. Ray's default is one thread each."""
    return max(1, get_cpu_count(physical=True) // workers_per_node)


def format_resources(resources: Mapping[str, float]) -> str:
    """Return text such as "4 CPU and 0.5 GPU"."""
    amounts = [f"{resources[name]:g} {name}" for name in _RESOURCE_NAMES if name in resources]
    return " and ".join(amounts) or "nothing"


def format_workers(worker_count: int, resources_per_worker: Mapping[str, float]) -> str:
    noun = "worker" if worker_count == 1 else "workers"
    return f"{worker_count} {noun} with {format_resources(resources_per_worker)} each"


def describe_cluster_resources() -> str:
    total = format_resources(get_cluster_resources())
    available = format_resources(ray.available_resources())
    return f"the cluster has {total}, with {available} free"


def wait_for_resources(min_workers: int, resources_per_worker: dict[str, float], timeout_minutes: float) -> None:
    """Wait until `min_workers` workers fit. The temporary placement group also makes an autoscaler add nodes."""
    workers_text = format_workers(min_workers, resources_per_worker)
    gpu_count = get_cluster_resources().get("GPU", 0)
    if is_embedded() and resources_per_worker.get("GPU", 0) * min_workers > gpu_count:
        raise UserError(
            f"this run needs {workers_text}, but this machine has {gpu_count:g} GPUs; change --workers or --device"
        )

    placement_group = ray.util.placement_group([resources_per_worker] * min_workers)
    deadline = time.monotonic() + 60 * timeout_minutes
    wait_seconds = _FIRST_STATUS_DELAY_SECONDS
    try:
        while not placement_group.wait(wait_seconds):
            status = f"waiting for {workers_text}; {describe_cluster_resources()}"
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise UserError(
                    f"timed out after --wait-minutes {timeout_minutes:g} {status}. "
                    "Add nodes, lower --workers or raise --wait-minutes"
                )
            console.print_status(status)
            wait_seconds = min(_STATUS_INTERVAL_SECONDS, max(remaining_seconds, 1))
    finally:
        ray.util.remove_placement_group(placement_group)


def check_storage_from_every_node(storage_root: str) -> None:
    """Raise UserError unless every live node can write to `storage_root`."""
    nodes = get_live_nodes()
    if len(nodes) == 1:  # the driver has already written there
        return
    if not filesystem.is_remote(storage_root):
        raise UserError(
            f"--storage {storage_root} is a local directory, but the cluster has {len(nodes)} nodes, "
            "which do not share it. Use --storage s3://BUCKET/PREFIX"
        )
    check_task = ray.remote(num_cpus=0)(filesystem.check_writable)
    futures = [check_task.options(label_selector={_NODE_ID_LABEL: node.id}).remote(storage_root) for node in nodes]
    for node, future in zip(nodes, futures, strict=True):
        try:
            ray.get(future)
        except UserError as error:  # also a RayTaskError, whose `cause` is the original without the traceback
            raise UserError(f"on node {node.address}: {error.cause}") from None  # type: ignore[attr-defined]
