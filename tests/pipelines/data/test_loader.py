"""Loading batch requests locally, from the cache and with Ray Data."""

import functools
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from pipelines.config.training import TrainConfig
from pipelines.data.dataset import ByteRange
from pipelines.data.loader import BatchRequest, CachingBatchLoader, decode_batch, load_batches_locally
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.data.ray_loader import load_batches_with_ray
from tests.support import servers
from yolo_core.images import Letterbox


@pytest.fixture(scope="module")
def batch_requests(shapes_dataset, tmp_path_factory):
    """20 requests of 8 images, with two padded sizes."""
    config = TrainConfig(data=shapes_dataset, storage=tmp_path_factory.mktemp("storage"))
    split = prepare_dataset(config).load_split("train")
    rng = np.random.default_rng(0)
    requests = []
    for batch_index, image_size in enumerate([64] * 10 + [96] * 10):
        make_letterbox = functools.partial(Letterbox.fit, size=image_size, square=True)
        requests.append(BatchRequest.from_split(batch_index, split, rng.choice(len(split), 8), make_letterbox))
    return requests


def assert_batches_equal(actual_batches, expected_batches):
    for (request, images), (expected_request, expected_images) in zip(actual_batches, expected_batches, strict=True):
        assert request is expected_request
        np.testing.assert_array_equal(images, expected_images, strict=True)


def test_loader_import_does_not_import_ray():
    process = servers.run_python("import sys, pipelines.data.loader; print('ray' in sys.modules)")
    assert process.stdout.strip() == "False"


@pytest.mark.parametrize(("rule", "expected_values"), [("stretch", [0, 255]), ("high-byte", [27, 31])])
def test_decode_batch_applies_sixteen_bit_rule(tmp_path, rule, expected_values):
    path = tmp_path / "thermal.png"
    Image.fromarray(np.tile(np.repeat(np.uint16([7000, 8000]), 16), (32, 1))).save(path)
    byte_range, letterbox = ByteRange(str(path), 0, path.stat().st_size), Letterbox.fit(32, 32, 32, square=True)
    padded_images = decode_batch(BatchRequest(0, np.array([0]), [byte_range], [letterbox], rule))
    assert np.unique(padded_images).tolist() == expected_values


@pytest.mark.parametrize("on_current_node", [True, False])
def test_load_batches_with_ray_equals_local_loading(batch_requests, ray_cluster, monkeypatch, on_current_node):
    monkeypatch.setattr("pipelines.data.ray_loader._BATCHES_PER_DATASET", 9)
    monkeypatch.setattr("pipelines.data.ray_loader._BYTES_PER_TASK", 200_000)
    actual = load_batches_with_ray(batch_requests, concurrency=2, buffer_bytes=1 << 20, on_current_node=on_current_node)
    assert_batches_equal(actual, load_batches_locally(batch_requests))


@pytest.mark.parametrize(("max_cache_bytes", "expected_load_count"), [(1 << 20, 2), (1000, 3)])
def test_caching_loader_reuses_equal_requests_that_fit(
    batch_requests, monkeypatch, max_cache_bytes, expected_load_count
):
    monkeypatch.setattr("pipelines.data.loader._MAX_CACHE_BYTES", max_cache_bytes)
    load_batches = mock.Mock(wraps=load_batches_locally)
    caching_loader = CachingBatchLoader(load_batches)
    for requests in (batch_requests[:2], batch_requests[:2], batch_requests[2:4]):
        assert_batches_equal(caching_loader(requests), load_batches_locally(requests))
    assert load_batches.call_count == expected_load_count
