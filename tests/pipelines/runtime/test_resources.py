from types import SimpleNamespace

import pytest
import ray

from pipelines.runtime import resources
from yolo_core.errors import UserError


@pytest.fixture
def mock_cluster(monkeypatch):
    """A head without CPUs, on which the caller runs, a GPU node and a dead node."""
    nodes = [
        {"NodeID": node_id, "NodeManagerAddress": node_id, "Resources": node_resources, "Alive": node_id != "dead"}
        for node_id, node_resources in {"head": {}, "gpu": {"CPU": 8, "GPU": 2}, "dead": {"CPU": 4}}.items()
    ]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "head"))


def test_select_nodes_without_restriction_selects_the_live_nodes(mock_cluster):
    placement = resources.select_nodes(current_node_only=False)
    assert [node.id for node in placement.nodes] == ["head", "gpu"]
    assert (placement.label_selector, placement.excludes_nodes) == ({}, False)
    assert resources.sum_resources(placement.nodes) == {"CPU": 8, "GPU": 2}


def test_select_nodes_with_current_node_only_pins_to_it(mock_cluster):
    placement = resources.select_nodes(current_node_only=True)
    assert [node.id for node in placement.nodes] == ["head"]
    assert (placement.label_selector, placement.excludes_nodes) == ({"ray.io/node-id": "head"}, True)


def test_check_storage_with_a_local_directory_on_several_nodes_raises(mock_cluster):
    with pytest.raises(UserError, match="is a local directory, but the cluster has 2 nodes"):
        resources.check_storage_from_every_node("/runs")


@pytest.mark.parametrize(
    ("device", "gpu_count", "expected"), [("auto", 0, False), ("auto", 1, True), ("cpu", 1, False), ("gpu", 0, True)]
)
def test_should_use_gpu_follows_the_cluster_only_for_auto(device, gpu_count, expected):
    assert resources.should_use_gpu(device, {"GPU": gpu_count}) is expected


def test_count_fitting_bundles_is_limited_by_the_scarcest_resource():
    assert resources.count_fitting_bundles({"CPU": 3, "GPU": 0.1}, {"CPU": 64, "GPU": 0.3}) == 3
    assert resources.count_fitting_bundles({"CPU": 1, "GPU": 1}, {"CPU": 64}) == 0


def test_get_threads_per_worker_divides_the_physical_cores(monkeypatch):
    monkeypatch.setattr(resources, "get_cpu_count", lambda physical: 8 if physical else 16)
    assert [resources.get_threads_per_worker(worker_count) for worker_count in (1, 3, 9)] == [8, 2, 1]


def test_wait_for_resources_with_too_few_gpus_raises_immediately(ray_cluster):
    with pytest.raises(UserError, match=r"needs 99 workers with 1 CPU and 1 GPU each, but this machine has \d+ GPUs"):
        resources.wait_for_resources(99, {"CPU": 1, "GPU": 1}, timeout_minutes=15)


def test_wait_for_resources_with_too_few_cpus_times_out(ray_cluster, monkeypatch):
    monkeypatch.setattr(resources, "_FIRST_STATUS_DELAY_SECONDS", 0.1)
    with pytest.raises(UserError, match="timed out after --wait-minutes 0 waiting for 1 worker with 9999 CPU each"):
        resources.wait_for_resources(1, {"CPU": 9999}, timeout_minutes=0)
